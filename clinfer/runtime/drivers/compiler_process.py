"""A helper that turns sources into binaries. It imports no library, so as to start at once."""

import ctypes
import sys
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p

from clinfer.runtime.drivers.embedded_pocl import name_the_processor
from clinfer.runtime.helpers import requests

_EVERY_TYPE, _DEVICE_NAME, _BINARY_SIZES, _BINARIES = 0xFFFFFFFF, 0x102B, 0x1165, 0x1166
_MOST_HANDLES = 64


def _check(status: int) -> None:
    if status:
        sys.exit(f"the OpenCL driver gave status {status}")


def _find_device(driver: ctypes.CDLL, platform: int, position: int, name: str) -> c_void_p:
    platforms, devices = (c_void_p * _MOST_HANDLES)(), (c_void_p * _MOST_HANDLES)()
    _check(driver.clGetPlatformIDs(_MOST_HANDLES, platforms, None))
    owner = c_void_p(platforms[platform])
    _check(driver.clGetDeviceIDs(owner, c_uint64(_EVERY_TYPE), _MOST_HANDLES, devices, byref(c_uint32())))
    device, found = c_void_p(devices[position]), ctypes.create_string_buffer(1024)
    _check(driver.clGetDeviceInfo(device, _DEVICE_NAME, c_size_t(len(found)), found, None))
    if found.value.decode().strip() != name:
        sys.exit(f"the device there is not {name}")
    return device


def _build(driver: ctypes.CDLL, context: c_void_p, source: bytes, options: bytes) -> bytes:
    program = c_void_p(driver.clCreateProgramWithSource(context, 1, byref(c_char_p(source)), None, None))
    _check(driver.clBuildProgram(program, 0, None, options, None, None))
    size, word = c_size_t(), c_size_t(ctypes.sizeof(c_size_t))
    _check(driver.clGetProgramInfo(program, _BINARY_SIZES, word, byref(size), None))
    binary = ctypes.create_string_buffer(size.value)
    _check(driver.clGetProgramInfo(program, _BINARIES, word, byref(c_void_p(ctypes.addressof(binary))), None))
    _check(driver.clReleaseProgram(program))
    return binary.raw


def compile_sources(
    library: str, platform: int, position: int, name: str, options: bytes, embedded: str
) -> Iterator[bytes]:
    """Empty when it is ready, then a binary for each request. `embedded` is that PoCL's version, if any."""
    driver = ctypes.CDLL(library)
    driver.clCreateContext.restype = driver.clCreateProgramWithSource.restype = c_void_p
    device = _find_device(driver, platform, position, name)
    if embedded and device.value:
        name_the_processor(device.value, embedded)
    if not (context := driver.clCreateContext(None, 1, byref(device), None, None, None)):
        sys.exit(f"{name} cannot be opened")
    if embedded:  # its first program also loads the built-in functions
        _build(driver, c_void_p(context), b"__kernel void nothing() {}", options)
    yield b""
    for source in requests():
        yield _build(driver, c_void_p(context), source.encode(), options)
