"""Large products stay on tensor cores, whichever tiles a device or a weight format rules out."""

from dataclasses import replace

import numpy as np
import pytest

from clinfer.passes import optimise
from clinfer.plan.capabilities import LARGE_LOCAL_MEMORY, WARPGROUPS
from clinfer.plan.options import Options
from clinfer.schedule.scheduler import schedule
from tests.support import kernels
from tests.support.graphs import Const, Net
from tests.support.low_bit import n_bits
from tests.support.vendors import DEVICES

HOPPER = replace(
    DEVICES["gfx900"],
    name="H100",
    vendor="NVIDIA",
    platform="NVIDIA CUDA",
    compute_units=132,
    compute_capability=90,
    max_work_group=1024,
    local_memory=48 << 10,
    instructions=(),
)
CHANGES = {
    "hopper": {},
    "no warpgroups": {"failed_kernels": (WARPGROUPS,)},
    "little local memory": {"failed_kernels": (WARPGROUPS, LARGE_LOCAL_MEMORY)},
    "ampere": {"compute_capability": 80},
    "ada": {"compute_capability": 89},
}


def large_products(rows=2048, depth=2048, cols=2048):
    """Of floats, of packed weights and of bytes."""
    net, rng = Net(), np.random.default_rng(0)
    a = kernels.normal(rng, rows, depth)
    codes = (
        rng.integers(0, 128, (rows, depth), np.uint8),
        Const(rng.integers(-99, 99, (depth, cols)), np.int8),
    )
    floats = net.op("MatMul", a, Const(kernels.normal(rng, depth, cols) / depth**0.5))
    return net, [floats, n_bits(net, rng, a + 1, depth, cols), net.op("MatMulInteger", *codes)]


def variants_of(plan):
    return [
        layer.kernel.split()[0] for layer in plan.layers if "MatMul" in layer.kind or "Conv" in layer.kind
    ]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("device", CHANGES)
def test_the_plan(device, precision):
    network = optimise(kernels.network_of(*large_products()))
    plan = schedule(network, replace(HOPPER, **CHANGES[device]), Options(precision=precision), {}, None).plan
    widest = "warpgroup" if device == "hopper" else "tensor"
    assert variants_of(plan) == [widest, "tensor", widest]


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("device", ["hopper", "no warpgroups", "little local memory"])
def test_the_results(device, precision):
    kernels.skip_if_disabled("tensor")
    net, outputs = large_products()
    results, plan = kernels.run(
        kernels.engine_for("nvidia", CHANGES[device], precision=precision), net, *outputs
    )
    *floats, integers = net.run_onnxruntime(*outputs)
    assert set(variants_of(plan)) <= {"tensor", "warpgroup"}
    kernels.assert_close(results[:2], floats, kernels.LIMITS[precision])
    np.testing.assert_array_equal(results[2], integers)
