"""ONNX Runtime's execution providers, as forward types."""

from __future__ import annotations

import ctypes
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

from corepin.engines.base import LoadOptions
from corepin.errors import summarize
from corepin.schedule import ForwardType, Level

PROVIDERS = {
    ForwardType.CPU: "CPUExecutionProvider",
    ForwardType.CUDA: "CUDAExecutionProvider",
    ForwardType.COREML: "CoreMLExecutionProvider",
    ForwardType.VULKAN: "WebGpuExecutionProvider",
}


def why_unavailable(forward_type: ForwardType) -> str | None:
    if forward_type not in PROVIDERS:
        return f"ONNX Runtime has no {forward_type} provider"
    if forward_type is ForwardType.CPU:
        return None
    if forward_type is ForwardType.VULKAN:
        return _why_no_vulkan()
    import onnxruntime

    built_in = PROVIDERS[forward_type] in onnxruntime.get_available_providers()
    if forward_type is ForwardType.COREML:
        return None if built_in else "only the macOS build of ONNX Runtime has CoreML"
    return _why_no_cuda_device() if built_in else "this ONNX Runtime has no CUDA; install onnxruntime-gpu in its place"


def provider_options(options: LoadOptions) -> dict[str, str]:
    config = options.backend_config
    low_precision = config.precision is Level.LOW
    match options.type:
        case ForwardType.CUDA:
            return {
                "device_id": str(config.device_id),
                # TF32 keeps ten bits of mantissa, like FP16, and is on unless refused.
                "use_tf32": str(int(low_precision)),
                "arena_extend_strategy": "kSameAsRequested" if config.memory is Level.LOW else "kNextPowerOfTwo",
                "cudnn_conv_use_max_workspace": str(int(config.memory is not Level.LOW)),
                "cudnn_conv_algo_search": "EXHAUSTIVE" if config.power is Level.HIGH else "HEURISTIC",
            }
        case ForwardType.COREML:
            return {
                "ModelFormat": "MLProgram",
                # The Neural Engine computes only in 16 bits.
                "MLComputeUnits": "ALL" if low_precision else "CPUAndGPU",
                "AllowLowPrecisionAccumulationOnGPU": str(int(low_precision)),
            }
        case ForwardType.VULKAN:
            return {
                "dawnBackendType": "Vulkan",
                "adapterIndex": str(config.device_id),
                "powerPreference": "low-power" if config.power is Level.LOW else "high-performance",
                "storageBufferCacheMode": "lazyRelease" if config.memory is Level.LOW else "bucket",
            }
    return {}


def attach(settings: Any, options: LoadOptions) -> list[tuple[str, dict[str, str]]] | None:
    """The `providers` argument of a session, or None for a plug-in, which goes into `settings` instead."""
    if options.type is not ForwardType.CPU:
        settings.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    if options.type is not ForwardType.VULKAN:
        return [(PROVIDERS[options.type], provider_options(options))]
    settings.add_provider_for_devices(_vulkan_devices()[:1], provider_options(options))
    return None


def device_used(session: Any, asked: ForwardType) -> ForwardType:
    """A provider may fail to start, or start and take no node; either way the session quietly uses the CPU."""
    provider = PROVIDERS[asked]
    if asked is ForwardType.CPU or provider not in session.get_providers():
        return ForwardType.CPU
    took_nodes = any(part.ep_name == provider for part in session.get_provider_graph_assignment_info())
    return asked if took_nodes else ForwardType.CPU


def _why_no_cuda_device() -> str | None:
    try:
        status = ctypes.CDLL("libcuda.so.1").cuInit(0)
    except OSError:
        return "the NVIDIA driver is not installed"
    return f"the NVIDIA driver finds no usable GPU (CUDA error {status})" if status else None


def _why_no_vulkan() -> str | None:
    if find_spec("onnxruntime_ep_webgpu") is None:
        return "the WebGPU plug-in is missing; pip install onnxruntime-ep-webgpu"
    if sys.platform == "darwin":
        return "the WebGPU plug-in has no Vulkan on macOS; use coreml"
    if sys.platform == "linux" and (reason := _why_no_vulkan_driver()):
        return reason
    try:
        devices = _vulkan_devices()
    except Exception as error:
        return f"the WebGPU plug-in does not load: {summarize(error)}"
    return None if devices else "the WebGPU plug-in finds no GPU"


@cache
def _why_no_vulkan_driver() -> str | None:
    """Asked of Vulkan itself: the plug-in lists hardware whether or not it has a driver."""
    try:
        loader = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return "the Vulkan loader is missing; install libvulkan1 and the GPU's Vulkan driver"
    # A VkInstanceCreateInfo that asks for nothing: its type tag, then zeros.
    request, instance, count = (ctypes.c_uint32 * 16)(1), ctypes.c_void_p(), ctypes.c_uint32()
    if loader.vkCreateInstance(request, None, ctypes.byref(instance)) == 0:
        loader.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), None)
        loader.vkDestroyInstance(instance, None)
    return None if count.value else "Vulkan finds no device; install the GPU's Vulkan driver"


@cache
def _vulkan_devices() -> list[Any]:
    import onnxruntime
    import onnxruntime_ep_webgpu

    onnxruntime.register_execution_provider_library("corepin_webgpu", onnxruntime_ep_webgpu.get_library_path())
    return [device for device in onnxruntime.get_ep_devices() if device.ep_name == PROVIDERS[ForwardType.VULKAN]]
