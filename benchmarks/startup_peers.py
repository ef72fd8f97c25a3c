"""The scripts that `benchmarks.startup` times as whole processes. Each prints one JSON object last."""

DRIVER = """
import json, os, sys, time
import pyopencl as cl
from clinfer.runtime.devices import choose_device
start = time.perf_counter()
device = choose_device(sys.argv[1])
cl.CommandQueue(device.context).finish()
seconds = time.perf_counter() - start
mapped = open("/proc/self/maps").read().split() if sys.platform == "linux" else []
print(json.dumps({
    "device": device.info.name,
    "index": device.index,
    "driver": device.info.driver,
    "embedded": device.info.quirks.is_embedded,
    "version": device.info.version,
    "seconds": seconds,
    "loader": next((word for word in mapped if "/libOpenCL" in word), ""),
    "home": os.environ.get("PYOPENCL_HOME", ""),
}))
"""

ONNXRUNTIME = """
import json, sys
import numpy, onnxruntime
model, source, result = sys.argv[1:]
session = onnxruntime.InferenceSession(model, providers=["CPUExecutionProvider"])
numpy.save(result, session.run(None, {"input": numpy.load(source)})[0])
print(json.dumps({"device": session.get_providers()[0]}))
"""

# tinygrad looks only at the first platform, so it is handed the device that clinfer chose.
TINYGRAD = """
import ctypes, json, sys
import numpy
from tinygrad import Device, Tensor
from tinygrad.nn.onnx import OnnxRunner
from tinygrad.runtime.ops_cl import CLDevice, cl
model, source, result = sys.argv[1:4]
wanted = json.loads(sys.argv[4])

def listed(call, kind, *arguments):
    found, count = (kind * 64)(), ctypes.c_uint32()
    return found[: count.value] if call(*arguments, 64, found, count) == 0 else []

handles = [
    handle
    for platform in listed(cl.clGetPlatformIDs, cl.cl_platform_id)
    for handle in listed(cl.clGetDeviceIDs, cl.cl_device_id, platform, cl.CL_DEVICE_TYPE_ALL)
]
handle = handles[wanted["index"]]
if wanted["embedded"]:  # without this it fails on a processor newer than its LLVM
    from clinfer.runtime.drivers.embedded_pocl import name_the_processor
    name_the_processor(ctypes.cast(handle, ctypes.c_void_p).value, wanted["version"])
CLDevice.device_ids = (cl.cl_device_id * 1)(handle)
(output,) = OnnxRunner(model)({"input": Tensor(numpy.load(source))}).values()
numpy.save(result, output.numpy())
print(json.dumps({"device": Device[output.device].device_name.strip()}))
"""
