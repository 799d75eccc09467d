"""Run neural-network models in this process, on the fastest backend that gives the right answer."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# The engines report usage to their makers unless these are set before their first import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")

if TYPE_CHECKING:
    from corepin.datatype import DataType as DataType
    from corepin.delegates.kernels import EngineKernel as EngineKernel
    from corepin.delegates.kernels import PythonKernel as PythonKernel
    from corepin.delegates.model import DelegateModel as DelegateModel
    from corepin.errors import CorepinError as CorepinError
    from corepin.errors import InvalidInputError as InvalidInputError
    from corepin.schedule import BackendConfig as BackendConfig
    from corepin.schedule import CpuBindMode as CpuBindMode
    from corepin.schedule import DeviceType as DeviceType
    from corepin.schedule import ForwardType as ForwardType
    from corepin.schedule import MSConfig as MSConfig
    from corepin.schedule import ScheduleConfig as ScheduleConfig
    from corepin.session import Session as Session
    from corepin.signature import TensorSpec as TensorSpec
    from corepin.tensor import Layout as Layout
    from corepin.tensor import Tensor as Tensor

# Imported on first use, so that the command line and each worker pay only for what they need.
_HOMES = {
    "BackendConfig": "schedule",
    "CorepinError": "errors",
    "CpuBindMode": "schedule",
    "DataType": "datatype",
    "DelegateModel": "delegates.model",
    "DeviceType": "schedule",
    "EngineKernel": "delegates.kernels",
    "ForwardType": "schedule",
    "InvalidInputError": "errors",
    "Layout": "tensor",
    "MSConfig": "schedule",
    "PythonKernel": "delegates.kernels",
    "ScheduleConfig": "schedule",
    "Session": "session",
    "Tensor": "tensor",
    "TensorSpec": "signature",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'corepin' has no attribute {name!r}")
    return getattr(import_module(f"corepin.{_HOMES[name]}"), name)
