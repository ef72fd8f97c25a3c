"""Runs a model with chosen kernel variants, as planned for a described device, on poisoned memory."""

import functools
from dataclasses import asdict, replace

import numpy as np
import pyopencl as cl
import pytest

from clinfer.engine.device.executor import Engine
from clinfer.loader import load_graph
from clinfer.ops.lowering import lower
from clinfer.plan.options import Options, SessionConfig
from clinfer.runtime.devices import choose_device
from clinfer.schedule.matmul_choice import candidates
from tests.support.emulation import EmulatingPrograms, PosedPrograms
from tests.support.graphs import Const

# What the scheduler is told of the device. The plans run on whichever device is the default.
_GPU = {"kind": "gpu", "compute_capability": 0, "max_work_group": 256, "local_memory": 32768}
PROFILES = {
    "cpu": {"kind": "cpu", "vector_width": 16},
    "narrow cpu": {"kind": "cpu", "vector_width": 8},
    "desktop": {**_GPU, "vendor": "any", "name": "desktop", "compute_units": 24},  # which gets every tile
    "vega": {**_GPU, "vendor": "AMD", "name": "gfx900", "compute_units": 24},
    "mobile": {**_GPU, "vendor": "ARM", "name": "Mali", "compute_units": 1},
    "nvidia": {},
}
# With arithmetic in halves and in bytes, emulated where the device lacks it.
_NARROW = {"has_fp16": True, "winners": (("halves", "half_sums"), ("bytes", "khr_dot"))}
PROFILES |= {f"fast {name}": PROFILES[name] | _NARROW for name in ("desktop", "mobile")}
STORAGES = [("buffer", "fp32"), ("buffer", "fp16"), ("image", "fp32"), ("image", "fp16")]
LIMITS = {"fp32": 1e-5, "fp16": 3e-3}  # relative L2 error of a few layers
DISABLED = SessionConfig.of().disable  # by CLINFER_DISABLE, as `make test-disabled` sets it
_NEEDS = {"tiled": "local", "tensor": "matrix", "warpgroup": "matrix", "half": "half", "byte": "dot4"}


def is_disabled(variant):
    return any(_NEEDS.get(word) in DISABLED for word in variant.removeprefix("attention_").split())


def skip_if_disabled(variant):
    """For a test of one variant. The others run on whatever takes its place."""
    if is_disabled(variant):
        pytest.skip("its capability is disabled")


@functools.cache
def programs_of(device, emulates=False, is_posed=False):
    if emulates:
        return EmulatingPrograms(device)
    return PosedPrograms(device, shares_work=False) if is_posed else Engine(device, Options()).programs


def in_every_storage(*case, halves="buffer"):
    """Reads and writes are generated alike for all kernels, so the default run keeps `halves` in one way."""
    for storage in STORAGES:
        is_quick = storage in (("buffer", "fp32"), (halves, "fp16"))
        yield pytest.param(*case, *storage, marks=() if is_quick else pytest.mark.slow)


def is_simulated(device):
    return device.info.platform == "Oclgrind"


def engine_for(profile, changes=None, device=None, **options):
    device = device or choose_device()
    if profile == "hopper":
        if not device.info.capabilities.warpgroups:
            pytest.skip("needs an H100 or H200")
        skip_if_disabled("warpgroup")
        profile = "nvidia"
    if profile == "nvidia" and not device.info.capabilities.tensor_cores:
        pytest.skip("needs an NVIDIA GPU")
    if profile == "nvidia" and options.get("mem") == "image":
        pytest.skip("tensor cores read buffers")
    if "cpu" in profile and not (device.info.is_cpu or is_simulated(device)):
        pytest.skip("the CPU variants need more private memory than a GPU has")
    if options.get("mem") == "image" and not device.info.has_images:
        pytest.skip("needs images")
    engine = Engine(device, Options(**{"disable": DISABLED, **options}))
    is_posed = device.info.is_cpu and "cpu" not in profile
    engine.programs = programs_of(device, profile.startswith("fast"), is_posed)
    engine.info = replace(device.info, **{**PROFILES[profile], **(changes or {})}).without(DISABLED)
    return engine


def network_of(net, outputs):
    graph = load_graph(net.model(*outputs))
    specs = {name: (array.shape, array.dtype) for name, array in net.feeds.items()}
    return lower(graph, specs, [port.name for port in graph.outputs])


def poison_image(queue, image, allocation):
    ones, region = np.full(allocation.nbytes, 0xFF, np.uint8), (allocation.width, allocation.height)
    cl.enqueue_copy(queue, image, ones, origin=(0, 0), region=region)


def poison(executable):
    """Fill every activation with NaN, whether read as half or float."""
    for allocation, memory in zip(executable.plan.allocations, executable.memories):
        if allocation.role in ("activations", "input", "output", "part"):
            cl.enqueue_copy(executable.queue, memory, np.full(memory.size, 0xFF, np.uint8))
        elif allocation.role == "image":
            poison_image(executable.queue, memory, allocation)


def tuned_network(engine, net, outputs, pick=None):
    """`pick` chooses among each product's candidates, and the engine remembers that as its tuning."""
    network = network_of(net, outputs)
    if pick:
        for key, problem in engine.schedule(network).problems.items():
            engine.tuning[key] = asdict(pick(candidates(problem, engine.info)))
    return network


def run(engine, net, *outputs, pick=None):
    """The outputs and the plan."""
    engine.weights.clear()  # those of an earlier model, whose names this one may share
    executable = engine.replay(engine.compile(tuned_network(engine, net, outputs, pick)))
    poison(executable)
    first = executable.run(net.feeds)
    for name, again in executable.run(net.feeds).items():
        np.testing.assert_array_equal(again, first[name], "a second run differs")
    return list(first.values()), executable.plan


def assert_close(actual, expected, limit):
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert got.shape == wanted.shape
        error = np.linalg.norm(got - wanted) / np.linalg.norm(wanted)
        assert error <= limit, f"output {index} of shape {got.shape} has relative error {error:.2g}"


def normal(rng, *shape):
    return rng.standard_normal(shape).astype(np.float32)


def stored(net, array):
    """`array` as an activation, which unlike an input may lie in an image and be made of halves."""
    # A product with the identity is fused into nothing that follows.
    return net.op("MatMul", array, Const(np.eye(array.shape[-1], dtype=np.float32)))


def windows(x, size, strides, dilations, pads, fill):
    """[batch, channel, y, x, tap y, tap x] of an NCHW array."""
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), pads[::2], pads[1::2]], constant_values=fill)
    reach = [(taps - 1) * step + 1 for taps, step in zip(size, dilations)]
    every = np.lib.stride_tricks.sliding_window_view(padded, reach, axis=(2, 3))
    return every[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]]


def convolve(x, weight, strides=(1, 1), dilations=(1, 1), pads=(0, 0, 0, 0), group=1):
    patches = windows(x, weight.shape[2:], strides, dilations, pads, 0)
    parts = zip(np.split(patches, group, axis=1), np.split(weight, group))
    return np.concatenate([np.einsum("ncyxij,fcij->nfyx", p, w, optimize=True) for p, w in parts], axis=1)


def softmax(x, axis=-1):
    weights = np.exp(x - x.max(axis, keepdims=True))
    return weights / weights.sum(axis, keepdims=True)
