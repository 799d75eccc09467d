"""The registry of engine adapters. Each module defines `ENGINE`."""

from dataclasses import replace
from importlib import import_module

from corepin.engines.base import Backend, Engine, LoadOptions, Network
from corepin.errors import BackendUnavailableError, LoadError
from corepin.model import ModelFile
from corepin.schedule import EngineName, ForwardType
from corepin.signature import Runner

__all__ = ["Backend", "Engine", "LoadOptions", "Network", "Runner", "engine_names", "get_engine", "is_exact", "load_on"]

_ADAPTERS = {
    EngineName.ONNXRUNTIME: "corepin.engines.onnxruntime",
    EngineName.OPENVINO: "corepin.engines.openvino",
    EngineName.MNN: "corepin.engines.mnn",
    EngineName.MINDSPORE_LITE: "corepin.engines.mindspore",
    EngineName.PYTHON: "corepin.engines.python",
}


def engine_names() -> list[EngineName]:
    return list(_ADAPTERS)


def is_exact(backend: Backend) -> bool:
    return get_engine(backend.engine).exact and backend.type is ForwardType.CPU


def get_engine(name: EngineName) -> Engine:
    engine: Engine = import_module(_ADAPTERS[name]).ENGINE
    return engine


def load_on(backend: Backend, model: ModelFile, options: LoadOptions) -> Network:
    """The whole file, with no check of what the backend may be given."""
    engine = get_engine(backend.engine)
    if reason := engine.why_unavailable(backend.type):
        raise BackendUnavailableError(f"{backend} is unavailable: {reason}")
    network = engine.load(model, replace(options, type=backend.type))
    if network.ran_on is not backend.type:
        raise LoadError(f"{backend} moved the model to {network.ran_on}")
    return network
