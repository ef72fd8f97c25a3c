"""The GPU kernels with the halves, shuffles and dot products that the driver at hand really has."""

import re
from dataclasses import replace

import numpy as np
import pytest

from clinfer.plan.capabilities import INSTRUCTIONS
from clinfer.runtime.devices import choose_device
from tests.ops.test_group_query_attention import add_gqa
from tests.schedule.test_matmul_kernels import add_conv, first_of
from tests.support import kernels
from tests.support.graphs import Const, Net
from tests.support.kernels import LIMITS, assert_close, engine_for, normal
from tests.support.low_bit import n_bits


def engine_with(instruction, profile="desktop", **options):
    device, (calibration, pattern) = choose_device(), INSTRUCTIONS[instruction]
    if not re.search(pattern, " ".join(sorted(device.handle.extensions.split(), reverse=True))):
        pytest.skip(f"needs a driver with {instruction}")
    if kernels.DISABLED:
        pytest.skip("a capability is disabled")
    device = replace(device, info=replace(device.info, instructions=(instruction,)))
    changes = {"winners": ((calibration, instruction),), "has_fp16": instruction == "half_sums"}
    return engine_for(profile, changes, device, **options)


def users_of(plan, text):
    return {name.rpartition("_")[0] for name, source in plan.kernels.items() if text in source}


@pytest.mark.parametrize("instruction", ["intel_shuffle", "khr_shuffle", "qcom_shuffle"])
def test_shuffles(instruction):
    net, rng = Net(), np.random.default_rng(0)
    row = net.op("LayerNormalization", normal(rng, 1, 277), Const(normal(rng, 277)))
    outputs = [n_bits(net, rng, row, 277, 75), net.op("Softmax", normal(rng, 9, 500))]
    outputs += [add_gqa(net, rng, 1, [900], heads=(4, 1), size=size)[0] for size in (48, 256)]
    results, plan = kernels.run(engine_with(instruction), net, *outputs)
    assert_close(results, net.run_onnxruntime(*outputs), LIMITS["fp32"])
    assert users_of(plan, f"SHUFFLE_{instruction} 1") == {"matvec_tiled", "reduce_rows", "attention_split"}


@pytest.mark.parametrize(("profile", "form"), [("desktop", "tiled"), ("mobile", "register")])
def test_halves(profile, form):
    net, rng = Net(), np.random.default_rng(1)
    outputs = [add_conv(net, rng, (9, 7), 24, 37, (3, 3), pads=[1] * 4)[0]]
    outputs.append(n_bits(net, rng, net.op("Tanh", normal(rng, 21, 272)), 272, 75))
    engine = engine_with("half_sums", profile, precision="fp16", mem="buffer")
    results, plan = kernels.run(engine, net, *outputs, pick=first_of(f"{form} half"))
    assert_close(results, net.run_onnxruntime(*outputs), LIMITS["fp16"])
    assert users_of(plan, "HALF_SUMS_CL") == {f"gemm_{form}"}


@pytest.mark.parametrize("instruction", ["khr_dot", "arm_dot"])
def test_dot_products(instruction):
    net, rng = Net(), np.random.default_rng(2)
    outputs = [n_bits(net, rng, normal(rng, rows, 277), 277, 75, zeros="packed") for rows in (1, 40)]
    engine = engine_with(instruction, round_activations=True)
    results, plan = kernels.run(engine, net, *outputs, pick=first_of("tiled byte"))
    assert_close(results, net.run_onnxruntime(*outputs), 7e-3)
    assert users_of(plan, f"DOT_{instruction} 1") == {"matvec_tiled", "gemm_tiled"}
