"""Plans for Intel's and AMD's GPUs, run here with their instructions emulated."""

from dataclasses import replace

import numpy as np
import pytest

from clinfer.plan.capabilities import INSTRUCTIONS
from tests.schedule.test_matmul_kernels import check, random_convs
from tests.support import kernels
from tests.support.emulation import EmulatingPrograms
from tests.support.graphs import Const, Net, assert_matches, random_array
from tests.support.kernels import assert_close, engine_for, normal, stored
from tests.support.vendors import DEVICES

SLOW = pytest.mark.slow


def emulating(device, instruction, wave, **options):
    engine = engine_for("desktop", **options)
    engine.info = replace(DEVICES[device], winners=((INSTRUCTIONS[instruction][0], instruction),))
    if engine.device.info.max_work_group < engine.info.max_work_group:
        pytest.skip("needs groups as large as that GPU's")
    engine.programs = EmulatingPrograms(engine.device, instruction, wave)
    return engine


@pytest.mark.parametrize(
    ("rank", "mem"),
    [pytest.param(0, "buffer", marks=SLOW), (1, "buffer"), pytest.param(2, "image", marks=SLOW)],
)
@pytest.mark.parametrize(
    ("device", "instruction", "wave"),
    [
        ("gfx1100", "wmma", 32),
        pytest.param("gfx1201", "wmma12", 32, marks=SLOW),
        ("gfx90a", "mfma", 64),
        ("dg2", "dpas8", 32),
        pytest.param("bmg", "dpas16", 32, marks=SLOW),
    ],
)
def test_matrix_units(device, instruction, wave, rank, mem):
    def pick(choices):
        return sorted((x for x in choices if x.variant == "matrix"), key=lambda x: x.tile_rows)[rank]

    net, rng = Net(), np.random.default_rng(rank)
    cases = random_convs(net, rng, 2, 9)
    a, b = normal(rng, 2, 150, 75), normal(rng, 2, 75, 83)
    cases += [(net.op("Relu", net.op("MatMul", a, Const(b))), np.maximum(a @ b, 0))] * (rank != 1)
    plan = check(emulating(device, instruction, wave, mem=mem, precision="fp16"), net, cases, "fp16", pick)
    assert all("matrix" in layer.kernel for layer in plan.layers if layer.kind in ("Conv", "MatMul"))


@pytest.mark.parametrize(
    ("device", "instruction", "dtype"),
    [("gfx1030", "sdot4", np.uint8), ("gfx1100", "sudot4", np.int8), ("tgllp", "khr_dot", np.uint8)],
)
def test_dot_products(device, instruction, dtype):
    net, rng = Net(), np.random.default_rng(1)
    x, filters = random_array(rng, (2, 40, 7, 9), dtype), random_array(rng, (37, 40, 3, 3), np.int8)
    net.op("ConvInteger", x, Const(filters), Const(11, dtype), pads=[1, 2, 0, 1])
    results, plan = kernels.run(emulating(device, instruction, 32), net)
    assert_matches(results, net.run_onnx_reference())
    assert any(instruction in layer.kernel for layer in plan.layers)


@pytest.mark.parametrize(
    ("device", "instruction", "wave", "call"),
    [
        ("gfx1100", "amd_shuffle", 32, "ds_bpermute"),
        ("gfx900", "amd_shuffle", 64, "ds_bpermute"),
        ("tgllp", "intel_shuffle", 8, "shuffle_xor"),
    ],
)
def test_sub_group_reductions(device, instruction, wave, call):
    net, rng = Net(), np.random.default_rng(2)
    outputs = [
        net.op("Softmax", stored(net, normal(rng, 9, 50))),
        net.op("ReduceMax", normal(rng, 3, 2001), [1]),
    ]
    results, plan = kernels.run(emulating(device, instruction, wave), net, *outputs)
    assert_close(results, net.run_onnxruntime(*outputs), 1e-5)
    assert sum(call in source for source in plan.kernels.values()) == 2


def test_without_a_win_no_instruction_is_used():
    net, rng = Net(), np.random.default_rng(3)
    cases = random_convs(net, rng, 1, 9)
    engine = engine_for("desktop", precision="fp16")
    engine.info = DEVICES["gfx1100"]
    plan = engine.schedule(kernels.network_of(net, [net.op("Softmax", cases[0][0])])).plan
    assert not any("__builtin_amdgcn" in source for source in plan.kernels.values())
