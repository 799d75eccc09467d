"""A lane's work on a batch: raw bytes to arrays, one run, and each caller's outputs back to raw bytes."""

from __future__ import annotations

from collections.abc import Sequence

from corepin.datatype import Array, DataType
from corepin.engines import Runner
from corepin.errors import CorepinError, OutOfMemoryError
from corepin.running.batch import Job, run_jobs
from corepin_server.ipc.contract import JobResult, RawTensor, WireJob, WorkerSpec
from corepin_server.protocol.raw import from_raw, to_raw
from corepin_server.worker.classification import top_classes


class Inference:
    def __init__(self, spec: WorkerSpec, runner: Runner) -> None:
        self._runner, self._padding = runner, spec.plan.batching.padding
        self._retry_safe = spec.plan.retry_safe
        self._inputs = [(each.name, each.datatype) for each in spec.plan.signature.inputs]
        self._view = spec.view if spec.view and spec.view.reshapes else None
        self._triton = spec.triton
        self._max_response_bytes = spec.max_response_bytes
        tensors = (*spec.plan.signature.inputs, *spec.plan.signature.outputs)
        self._may_join = (
            self._retry_safe and not self._view and all(each.datatype is not DataType.BYTES for each in tensors)
        )

    def __call__(self, batch: list[WireJob], withdrawn: Sequence[int]) -> list[JobResult]:
        if self._may_join and len(batch) > 2 and (joined := self._run_joined(batch, withdrawn)):
            return joined
        results: list[JobResult] = [None] * len(batch)
        jobs: list[Job] = []
        places: list[int] = []
        for place, ((shapes, outputs, _), datas) in enumerate(batch):
            if withdrawn[place]:
                continue
            try:
                inputs = {
                    name: from_raw(name, datatype, shape, data)
                    for (name, datatype), shape, data in zip(self._inputs, shapes, datas, strict=True)
                }
            except CorepinError as error:
                results[place] = error
            else:
                jobs.append((inputs, outputs))
                places.append(place)
        answers = run_jobs(self._runner, jobs, self._padding, self._retry_safe) if jobs else []
        for place, answer in zip(places, answers, strict=True):
            _, outputs, classes = batch[place][0]
            results[place] = answer if isinstance(answer, CorepinError) else self._encode(outputs, classes, answer)
        return results

    def _run_joined(self, batch: list[WireJob], withdrawn: Sequence[int]) -> list[JobResult] | None:
        """Small requests of one form, run as one and parted as bytes, since an array for each costs more than its run.

        Whatever is unusual, a failure included, is left to the general way.
        """
        form, first = batch[0]
        shapes, outputs, classes = form
        count = len(batch)
        # Pickle keeps the identity of a form that the front end used again.
        if (
            classes
            or any(withdrawn[:count])
            or {id(job[0]) for job in batch} != {id(form)}
            or {*map(type, first)} != {bytes}
        ):
            return None
        whole = (tuple((count * shape[0], *shape[1:]) for shape in shapes), outputs, ())
        (result,) = self([(whole, list(map(b"".join, zip(*(job[1] for job in batch), strict=True))))], [0])
        if not isinstance(result, list) or any(shape[:1] != whole[0][0][:1] for shape, _ in result):
            return None
        columns = []
        for shape, data in result:
            content, part = bytes(data), (shapes[0][0], *shape[1:])
            size = len(content) // count
            columns.append([(part, content[size * place : size * place + size]) for place in range(count)])
        return list(map(list, zip(*columns, strict=True)))

    def _encode(self, names: Sequence[str], classes: Sequence[int], arrays: list[Array]) -> JobResult:
        size = 0
        for array in arrays:
            size += array.nbytes
        if size > self._max_response_bytes:
            return OutOfMemoryError(f"the outputs take {size} bytes; the limit is {self._max_response_bytes}")
        try:
            if classes or self._view:
                arrays = [self._present(*each) for each in zip(names, classes or [0] * len(names), arrays, strict=True)]
            tensors: list[RawTensor] = [(array.shape, to_raw(array)) for array in arrays]
        except MemoryError:
            return OutOfMemoryError("the outputs need more memory than the worker may have")
        return tensors

    def _present(self, name: str, classes: int, array: Array) -> Array:
        if self._view:
            array = array.reshape(self._view.wire_shape(name, array.shape))
        if not classes:
            return array
        triton = self._triton
        batched = array.ndim > 1
        if triton and (triton.max_batch_size or triton.unbatched):
            batched = not triton.unbatched
        return top_classes(array, classes, triton.labels.get(name, ()) if triton else (), batched)
