"""Everything but inference that the protocol offers, as plain values for REST and gRPC to translate."""

from __future__ import annotations

import json
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import numpy as np

import corepin
from corepin.datatype import DataType
from corepin.errors import CorepinError, InvalidInputError
from corepin.planning.samples import Recipe, generate
from corepin.schedule import EngineName
from corepin.signature import TensorSpec
from corepin_server.errors import NotFoundError
from corepin_server.front.router import Router
from corepin_server.ipc.contract import SessionInfo
from corepin_server.options import DEMO
from corepin_server.proto import pb
from corepin_server.repository import model_config
from corepin_server.telemetry.statistics import triton_statistics
from corepin_server.telemetry.stats import ModelStats

EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "schedule_policy",
    "statistics",
)


def server_metadata() -> dict[str, Any]:
    return {"name": "corepin", "version": corepin.__version__, "extensions": list(EXTENSIONS)}


def is_model_ready(router: Router, name: str, version: str) -> bool:
    try:
        router.find(name, version)
    except CorepinError:
        return False
    return True


async def model_metadata(router: Router, name: str, version: str) -> dict[str, Any]:
    session = await router.session(name, version)
    known = router.models[name].versions if name in router.models else {}
    return {
        "name": name,
        "versions": [version] if version else [str(each) for each in sorted(known)],
        "platform": _platform(session),
        "inputs": [_tensor_metadata(spec) for spec in session.signature.inputs],
        "outputs": [_tensor_metadata(spec) for spec in session.signature.outputs],
    }


async def configuration(router: Router, name: str, version: str) -> pb.ModelConfig:
    source = router.find(name, version).generation.source
    session = await router.session(name, version)
    batching = session.plan.batching
    # Without a config.pbtxt no request is too large, and clients read this number as a limit.
    rows = max(batching.max_rows, 128) if batching.enabled else 0
    config = model_config(name, _platform(session), session.signature, source.triton, rows, session.lanes)
    config.default_model_filename = config.default_model_filename or source.path.name
    return config


async def statistics(router: Router, name: str, version: str) -> dict[str, Any]:
    """Of every model when `name` is empty, and of every version when `version` is."""
    if name:
        try:
            router.find(name, version)
        except NotFoundError as error:
            raise InvalidInputError(str(error)) from None
    totals = await router.control.total_stats()
    wanted = [
        (generation.labels, bool(generation.source.triton and generation.source.triton.unbatched))
        for model, info in sorted(router.models.items())
        for number, generation in sorted(info.versions.items())
        if name in ("", model) and version in ("", str(number))
    ]
    rows = [triton_statistics(labels, totals.get(labels) or ModelStats(), unbatched) for labels, unbatched in wanted]
    return {"model_stats": rows}


async def index(router: Router, ready_only: bool) -> list[dict[str, str]]:
    rows = [row for row in await router.control.index() if row.state == "READY" or not ready_only]
    return [{key: value for key, value in asdict(row).items() if value} for row in rows]


async def load(router: Router, name: str, parameters: Collection[str]) -> None:
    if any(key == "config" or key.startswith("file:") for key in parameters):
        raise InvalidInputError("a load request cannot carry a config or files; put them in the repository instead")
    await router.control.load(name)


async def example_request(router: Router, name: str) -> dict[str, Any]:
    """The demo's own request, or else one generated like the input that the model answered as it loaded."""
    if router.find(name).generation.source.path.parent == DEMO:
        shipped: dict[str, Any] = json.loads((DEMO / "request.json").read_bytes())
        return shipped
    session = await router.session(name, "")
    plan = session.plan
    arrays = generate(session.signature, plan.index_bounds, plan.recipe or Recipe())
    inputs = []
    for spec in session.signature.inputs:
        flat = arrays[spec.name].ravel()
        if spec.datatype is DataType.BYTES:
            data = [item.decode() for item in flat]
        else:
            data = (flat.astype(np.float64).round(1) if spec.datatype.is_float else flat).tolist()
        shape = list(arrays[spec.name].shape)
        inputs.append({"name": spec.name, "shape": shape, "datatype": str(spec.datatype), "data": data})
    return {"inputs": inputs}


def _platform(session: SessionInfo) -> str:
    engine = session.plan.reference.backend.engine
    return "onnxruntime_onnx" if engine is EngineName.ONNXRUNTIME else str(engine)


def _tensor_metadata(spec: TensorSpec) -> dict[str, Any]:
    return {
        "name": spec.name,
        "datatype": str(spec.datatype),
        "shape": [-1] if spec.shape is None else list(spec.shape),
    }
