"""Builds .cl files on Rusticl's first device. It needs no package, so that a bare aarch64 Python runs it.

    python rusticl_build.py OPTIONS FILE...

What the driver prints for each goes to FILE.log, which ends in "built", or in its errors.
"""

import ctypes
import os
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

ALL_DEVICES, BUILD_LOG, WORK_GROUP_SIZE = 0xFFFFFFFF, 0x1183, 0x11B0
cl, libc = ctypes.CDLL("libOpenCL.so.1"), ctypes.CDLL(None)
cl.clCreateContext.restype = cl.clCreateProgramWithSource.restype = c_void_p


def build(context: c_void_p, device: c_void_p, source: bytes, options: bytes) -> str:
    program = c_void_p(cl.clCreateProgramWithSource(context, 1, byref(c_char_p(source)), None, None))
    if cl.clBuildProgram(program, 0, None, options, None, None):
        log = ctypes.create_string_buffer(1 << 20)
        cl.clGetProgramBuildInfo(program, device, BUILD_LOG, c_size_t(len(log)), log, None)
        return log.value.decode()
    kernel = c_void_p()
    if cl.clCreateKernelsInProgram(program, 1, byref(kernel), None) or not kernel:
        return "the source must hold one kernel"
    # The answer waits for a driver that compiles on another thread.
    cl.clGetKernelWorkGroupInfo(kernel, device, WORK_GROUP_SIZE, c_size_t(8), byref(c_size_t()), None)
    cl.clReleaseKernel(kernel)
    cl.clReleaseProgram(program)
    return "built"


def main(options: str, *paths: str) -> None:
    platform, device = c_void_p(), c_void_p()
    cl.clGetPlatformIDs(1, byref(platform), None)
    if cl.clGetDeviceIDs(platform, c_uint64(ALL_DEVICES), 1, byref(device), None):
        sys.exit("Rusticl lists no device")
    context = c_void_p(cl.clCreateContext(None, 1, byref(device), None, None, byref(c_int())))
    for path in paths:
        with open(path, "rb") as source, open(f"{path}.log", "w") as log:
            for stream in 1, 2:
                os.dup2(log.fileno(), stream)
            ending = build(context, device, source.read(), options.encode())
            libc.fflush(None)
            print(f"\n{ending}", file=log)


if __name__ == "__main__":
    main(*sys.argv[1:])
