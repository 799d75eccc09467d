"""The registry of engine adapters. Each module defines `ENGINE`."""

from importlib import import_module

from corepin.engines.base import Backend, Engine, LoadOptions, Network, Runner
from corepin.schedule import EngineName, ForwardType

__all__ = ["Backend", "Engine", "LoadOptions", "Network", "Runner", "engine_names", "get_engine", "is_exact"]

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
