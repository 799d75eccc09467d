"""The tensors that a `config.pbtxt` declares, laid over those that the model really has, and its warm-up samples."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from corepin.datatype import Array, DataType
from corepin.errors import ConfigError, InvalidInputError, quote
from corepin.signature import Shape, Signature, TensorSpec
from corepin_server.proto import pb
from corepin_server.repository.files import inside

WARMUP_FOLDER = "warmup"
_MAX_REPEATS = 16
_MAX_ELEMENTS = 1 << 28


@dataclass(frozen=True)
class Reshape:
    """Two shapes of the same data, whose free dimensions correspond in order."""

    source: Shape
    target: Shape

    def apply(self, shape: Sequence[int]) -> Shape:
        free = iter([size for size, declared in zip(shape, self.source, strict=True) if declared == -1])
        return tuple(next(free) if size == -1 else size for size in self.target)


@dataclass(frozen=True)
class View:
    """`View(signature)` changes nothing, which suits a model without a config.pbtxt."""

    signature: Signature
    """As clients see it."""
    input_reshapes: Mapping[str, Reshape] = field(default_factory=dict)
    output_reshapes: Mapping[str, Reshape] = field(default_factory=dict)

    @property
    def reshapes(self) -> bool:
        return bool(self.input_reshapes or self.output_reshapes)

    def engine_shape(self, name: str, shape: Sequence[int]) -> Shape:
        """For an input that has passed `signature.check_inputs`."""
        reshape = self.input_reshapes.get(name)
        return reshape.apply(shape) if reshape else tuple(shape)

    def wire_shape(self, name: str, shape: Sequence[int]) -> Shape:
        """An output that does not have the declared shape keeps its own, so that shape and data always agree."""
        reshape = self.output_reshapes.get(name)
        return reshape.apply(shape) if reshape and _merge(reshape.source, tuple(shape)) is not None else tuple(shape)


def config_type(datatype: DataType) -> pb.DataType.ValueType:
    return pb.DataType.Value("TYPE_STRING" if datatype is DataType.BYTES else f"TYPE_{datatype}")


def make_view(config: pb.ModelConfig, model: Signature, keep: Collection[str]) -> View:
    batch = (-1,) if config.max_batch_size else ()
    inputs, input_reshapes = _overlay("input", config.input, model.inputs, batch)
    outputs, output_reshapes = _overlay("output", config.output, model.outputs, batch)
    unlisted = [spec for spec in model.outputs if spec.name not in outputs and (spec.name in keep or not outputs)]
    return View(
        Signature(
            (*inputs.values(), *(spec for spec in model.inputs if spec.name not in inputs)),
            (*outputs.values(), *unlisted),
        ),
        {name: Reshape(reshape.target, reshape.source) for name, reshape in input_reshapes.items()},
        output_reshapes,
    )


def _overlay(
    kind: str, declared: Iterable[pb.ModelInput | pb.ModelOutput], actual: Sequence[TensorSpec], batch: Shape
) -> tuple[dict[str, TensorSpec], dict[str, Reshape]]:
    """The declared tensors as clients see them, and their reshapes from engine to wire."""
    specs = {spec.name: spec for spec in actual}
    seen: dict[str, TensorSpec] = {}
    reshapes = {}
    for tensor in declared:
        what = f"{kind} {quote(tensor.name)}"
        if tensor.name not in specs:
            raise ConfigError(f"the model has no {what}; it has {', '.join(map(quote, specs)) or 'none'}")
        if tensor.name in seen:
            raise ConfigError(f"{what} is listed twice")
        spec = specs[tensor.name]
        if tensor.data_type not in (pb.TYPE_INVALID, config_type(spec.datatype)):
            expected = pb.DataType.Name(config_type(spec.datatype))
            raise ConfigError(f"{what} has the wrong data_type; the model's is {expected}")
        if tensor.dims:
            to_wire = _declared_shapes(what, tensor, spec, batch)
            spec = replace(spec, shape=to_wire.apply(_checked_shape(what, to_wire.source, spec, batch)))
            if to_wire.source != to_wire.target:
                reshapes[spec.name] = to_wire
        seen[spec.name] = spec
    return seen, reshapes


def _declared_shapes(what: str, tensor: pb.ModelInput | pb.ModelOutput, spec: TensorSpec, batch: Shape) -> Reshape:
    dims = inner = tuple(tensor.dims)
    if tensor.HasField("reshape"):
        inner = tuple(tensor.reshape.shape)
    elif dims == (1,) and spec.shape == ():
        inner = ()  # `dims` cannot be empty in Triton, so [1] stands for a scalar.
    if wrong := [size for size in (*dims, *inner) if size < 1 and size != -1]:
        raise ConfigError(f"{what} has a dimension of {wrong[0]}; expected -1, or 1 or more")
    if dims.count(-1) != inner.count(-1) or math.prod(dims) != math.prod(inner):
        raise ConfigError(f"{what} has dims {list(dims)} and reshape {list(inner)}, which differ in size")
    return Reshape((*batch, *inner), (*batch, *dims))


def _checked_shape(what: str, declared: Shape, spec: TensorSpec, batch: Shape) -> Shape:
    if spec.shape is None:
        return declared
    if (merged := _merge(declared, spec.shape)) is None:
        rule = "above 0, so dims leave out" if batch else "0, so dims include"
        raise ConfigError(
            f"{what} is declared as {list(declared)}, but the model's is {list(spec.shape)} "
            f"(max_batch_size is {rule} the batch dimension)"
        )
    return merged


def _merge(first: Shape, second: Shape) -> Shape | None:
    """The shapes that both allow, if there are any."""
    if len(first) != len(second) or any(a != b and -1 not in (a, b) for a, b in zip(first, second, strict=True)):
        return None
    return tuple(map(max, first, second))


_DATATYPES = {config_type(datatype): datatype for datatype in DataType}


def warmup_inputs(config: pb.ModelConfig, view: View, home: Path) -> list[dict[str, Array]]:
    runs = []
    for sample in config.model_warmup:
        batch = (sample.batch_size or 1,) if config.max_batch_size else ()
        try:
            runs += [_sample(sample, batch, view, home)] * min(sample.count or 1, _MAX_REPEATS)
        except (ConfigError, InvalidInputError) as error:
            raise ConfigError(f"model_warmup {quote(sample.name)}: {error}") from None
    return runs


def _sample(sample: pb.ModelWarmup, batch: Shape, view: View, home: Path) -> dict[str, Array]:
    shapes = {name: (*batch, *tensor.dims) for name, tensor in sample.inputs.items()}
    given = [(name, _DATATYPES.get(tensor.data_type, ""), shapes[name]) for name, tensor in sample.inputs.items()]
    view.signature.check_inputs(home.name, given)
    arrays = {}
    for name, tensor in sample.inputs.items():
        if min(shapes[name], default=1) < 1 or math.prod(shapes[name]) > _MAX_ELEMENTS:
            raise ConfigError(
                f"input {quote(name)} has shape {list(shapes[name])}; "
                f"expected fixed sizes and at most {_MAX_ELEMENTS} elements"
            )
        row = _row(tensor, home).reshape(tuple(tensor.dims))
        arrays[name] = np.broadcast_to(row, shapes[name]).copy().reshape(view.engine_shape(name, shapes[name]))
    return arrays


def _row(tensor: pb.ModelWarmup.Input, home: Path) -> Array:
    datatype, count = _DATATYPES[tensor.data_type], math.prod(tensor.dims)
    if tensor.HasField("input_data_file"):
        return _from_file(home / WARMUP_FOLDER / str(inside(tensor.input_data_file)), datatype, count)
    if datatype is DataType.BYTES:
        return np.full(count, b"", dtype=object)
    if not tensor.random_data:
        return np.zeros(count, datatype.dtype)
    # Integers are often indices, and only 0 and 1 are sure to be in range.
    values = np.random.default_rng(0).random(count, dtype=np.float32)
    return (values if datatype.is_float else values.round()).astype(datatype.dtype)


def _from_file(file: Path, datatype: DataType, count: int) -> Array:
    if not file.is_file():
        raise ConfigError(f"{file} is not a file")
    try:
        content = file.read_bytes()
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from None
    too_short = ConfigError(f"{file} has {len(content)} bytes, too few for {count} elements of {datatype}")
    if datatype is not DataType.BYTES:
        if len(content) < count * datatype.dtype.itemsize:
            raise too_short
        return np.frombuffer(content, datatype.dtype, count)
    items, end = [], 0
    for _ in range(count):
        start = end + 4
        end = start + int.from_bytes(content[end:start], "little")
        if end > len(content):
            raise too_short
        items.append(content[start:end])
    return np.array(items, dtype=object)
