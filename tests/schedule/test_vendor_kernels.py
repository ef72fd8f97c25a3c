"""Plans for Intel's and AMD's GPUs, run here with their instructions emulated."""

from dataclasses import replace

import numpy as np
import pytest

from clinfer.plan.capabilities import INSTRUCTIONS
from tests.ops.test_group_query_attention import add_gqa
from tests.schedule.test_matmul_kernels import check, random_convs
from tests.support import kernels
from tests.support.emulation import EmulatingPrograms
from tests.support.graphs import Const, Net, assert_matches, random_array
from tests.support.kernels import assert_close, engine_for, normal, stored
from tests.support.low_bit import n_bits
from tests.support.vendors import DEVICES

SLOW = pytest.mark.slow


def on_matrix_units(*quick):
    units = [
        ("gfx1100", "wmma", 32),
        ("gfx1201", "wmma12", 32),
        ("gfx90a", "mfma", 64),
        ("dg2", "dpas8", 32),
        ("bmg", "dpas16", 32),
    ]
    cases = [pytest.param(*unit, marks=() if unit[1] in quick else SLOW) for unit in units]
    return pytest.mark.parametrize(("device", "instruction", "wave"), cases)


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
@on_matrix_units("wmma", "mfma", "dpas8")
def test_matrix_units(device, instruction, wave, rank, mem):
    def pick(choices):
        return sorted((x for x in choices if x.variant == "matrix"), key=lambda x: x.tile_rows)[rank]

    net, rng = Net(), np.random.default_rng(rank)
    cases = random_convs(net, rng, 2, 9)
    a, b = normal(rng, 2, 150, 75), normal(rng, 2, 75, 83)
    if rank != 1:
        packed = n_bits(net, rng, net.op("Tanh", normal(rng, 40, 100)), 100, 83, zeros="packed")
        cases += zip([packed], net.run_onnxruntime(packed))
    cases += [(net.op("Relu", net.op("MatMul", a, Const(b))), np.maximum(a @ b, 0))] * (rank != 1)
    plan = check(emulating(device, instruction, wave, mem=mem, precision="fp16"), net, cases, "fp16", pick)
    assert all(
        "matrix" in layer.kernel for layer in plan.layers if layer.kind in ("Conv", "MatMul", "PackedMatMul")
    )


@pytest.mark.parametrize("mem", ["buffer", pytest.param("image", marks=SLOW)])
@on_matrix_units("wmma")
def test_attention_on_matrix_units(device, instruction, wave, mem):
    net, rng = Net(), np.random.default_rng(0)
    q, k, v = (normal(rng, 1, 2, *shape) for shape in ((70, 32), (75, 32), (75, 48)))
    mask = np.where(np.arange(75) > np.arange(70)[:, None] + 5, -np.inf, 0).astype(np.float32)
    scores = net.op("MatMul", net.op("Tanh", q), net.op("Transpose", net.op("Tanh", k), perm=[0, 1, 3, 2]))
    output = net.op("MatMul", net.op("Softmax", net.op("Add", scores, mask)), net.op("Tanh", v))
    (result,), plan = kernels.run(
        emulating(device, instruction, wave, mem=mem, precision="fp16"), net, output
    )
    np.testing.assert_allclose(result, *net.run_onnxruntime(output), rtol=0, atol=5e-3)
    assert "attention_matrix" in [layer.kernel for layer in plan.layers]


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
    ("device", "instruction", "wave"),
    [("gfx1100", "amd_shuffle", 32), ("gfx900", "amd_shuffle", 64), ("tgllp", "intel_shuffle", 8)],
)
def test_sub_group_reductions(device, instruction, wave):
    net, rng = Net(), np.random.default_rng(2)
    outputs = [
        net.op("Softmax", stored(net, normal(rng, 9, 50))),
        net.op("ReduceMax", normal(rng, 3, 2001), [1]),
    ]
    results, plan = kernels.run(emulating(device, instruction, wave), net, *outputs)
    assert_close(results, net.run_onnxruntime(*outputs), 1e-5)
    assert sum(f"SHUFFLE_{instruction} 1" in source for source in plan.kernels.values()) == 2


@pytest.mark.parametrize(
    ("device", "instruction", "wave"),
    [
        ("tgllp", "intel_shuffle", 8),
        pytest.param("gfx1100", "amd_shuffle", 32, marks=SLOW),
        pytest.param("tgllp", "khr_shuffle", 8, marks=SLOW),
        pytest.param("gfx900", "qcom_shuffle", 64, marks=SLOW),
    ],
)
def test_sub_groups_in_decoding(device, instruction, wave):
    net, rng = Net(), np.random.default_rng(2)
    row = net.op("LayerNormalization", normal(rng, 1, 277), Const(normal(rng, 277)))
    outputs = [n_bits(net, rng, row, 277, 75), add_gqa(net, rng, 1, [900], heads=(4, 1), size=80)[0]]
    results, plan = kernels.run(emulating(device, instruction, wave), net, *outputs)
    assert_close(results, net.run_onnxruntime(*outputs), 1e-5)
    users = {
        name.rpartition("_")[0] for name, text in plan.kernels.items() if f"SHUFFLE_{instruction} 1" in text
    }
    assert users == {"matvec_tiled", "attention_split"}


def test_without_a_win_no_instruction_is_used():
    net, rng = Net(), np.random.default_rng(3)
    cases = random_convs(net, rng, 1, 9)
    engine = engine_for("desktop", precision="fp16")
    engine.info = DEVICES["gfx1100"]
    plan = engine.schedule(kernels.network_of(net, [net.op("Softmax", cases[0][0])])).plan
    assert not any("__builtin_amdgcn" in source for source in plan.kernels.values())
