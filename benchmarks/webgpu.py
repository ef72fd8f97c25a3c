"""ONNX Runtime's WebGPU provider, from the package onnxruntime-ep-webgpu, on Vulkan."""

import ctypes
import os
from functools import cache
from pathlib import Path

import numpy as np

_INSTANCE_INFO, _NAME_OFFSET = 1, 20  # Vulkan's structure type, and where a device's properties name it


def vulkan_device() -> str:
    """The provider does not say which adapter it took, so there must be only one."""
    vulkan, instance = ctypes.CDLL("libvulkan.so.1"), ctypes.c_void_p()
    if status := vulkan.vkCreateInstance(
        (ctypes.c_uint32 * 16)(_INSTANCE_INFO), None, ctypes.byref(instance)
    ):
        raise RuntimeError(f"Vulkan did not start: error {status}")
    devices, properties, names = (ctypes.c_void_p * 16)(), ctypes.create_string_buffer(4096), set()
    vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count := ctypes.c_uint32(16)), devices)
    for device in devices[: count.value]:
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(device), properties)
        names.add(properties.raw[_NAME_OFFSET:].partition(b"\0")[0].decode())
    if len(names) != 1:
        raise RuntimeError(f"Vulkan lists {sorted(names)}: set VK_DRIVER_FILES so that it lists one device")
    return names.pop()


@cache
def _provider_device():
    import onnxruntime
    import onnxruntime_ep_webgpu as plugin

    os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"  # or it is not listed where sysfs shows no GPU
    onnxruntime.register_execution_provider_library("webgpu", plugin.get_library_path())
    return next(x for x in onnxruntime.get_ep_devices() if x.ep_name == plugin.get_ep_name())


def _session(path: Path, batch: int, captures: bool):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.enable_mem_pattern, options.intra_op_num_threads = False, 1
    options.add_free_dimension_override_by_name("batch", batch)
    settings = {"enableGraphCapture": str(int(captures)), "validationMode": "disabled"}
    options.add_provider_for_devices([_provider_device()], settings)
    return onnxruntime.InferenceSession(path, options, enable_fallback=False)


class Captured:
    """A picture model in the provider's fastest mode, graph capture, unless it leaves a node to the CPU."""

    def __init__(self, path: Path, picture: np.ndarray) -> None:
        from onnxruntime.capi.onnxruntime_pybind11_state import Fail

        try:
            session, self.is_captured = _session(path, len(picture), captures=True), True
        except Fail:
            session, self.is_captured = _session(path, len(picture), captures=False), False
        self._session = session
        (source,), (result,) = session.get_inputs(), session.get_outputs()
        self._input, output = (
            session.create_ortvalue_from_shape_and_type(port.shape, np.float32, "webgpu")
            for port in (source, result)
        )
        self._picture, self._binding = picture, session.io_binding()
        self._binding.bind_ortvalue_input(source.name, self._input)
        self._binding.bind_ortvalue_output(result.name, output)

    def host(self) -> np.ndarray:
        self._input.update_inplace(self._picture)
        return self.device()

    def device(self) -> np.ndarray:
        """Only reading the logits waits for them."""
        self._session.run_with_iobinding(self._binding)
        return self._binding.copy_outputs_to_cpu()[0]
