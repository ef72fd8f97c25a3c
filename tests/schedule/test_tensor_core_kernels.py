"""What only NVIDIA's GPUs run: a row of nibbles, warpgroups' attention, groups that persist."""

import numpy as np
import pytest

from clinfer.schedule import matmul_choice
from tests.schedule import test_fp32_standard as standard
from tests.schedule.test_matmul_kernels import add_conv
from tests.schedule.test_row_kernels import add_attention
from tests.support import kernels
from tests.support.graphs import Const, Net
from tests.support.kernels import engine_for, normal
from tests.support.low_bit import n_bits

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def assert_each_close(actual, expected, tolerance=6e-3):
    np.testing.assert_allclose(actual, expected, tolerance, tolerance * np.nanstd(expected))


@pytest.mark.parametrize(
    ("depth", "cols", "form"),
    [(32, 133, {}), (576, 9001, {}), (2560, 75, {"block": 128, "zeros": "packed"}), (8224, 37, {})],
)
def test_a_row_of_nibbles_meets_the_standard(depth, cols, form):
    def product(a):
        net = Net()
        n_bits(net, np.random.default_rng(5), a, depth, cols, **form)
        return net

    engine = engine_for("hopper")
    (weights,) = product(np.eye(depth, dtype=np.float32)).run_onnxruntime()
    net = product(normal(np.random.default_rng(6), 1, depth))
    standard.check(engine, net, "nibbles", standard.bilinear(np.matmul, weights), 4)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("fp16", 6e-3)])
def test_siblings_share_a_normalised_row_of_nibbles(precision, tolerance):
    net, rng = Net(), np.random.default_rng(0)
    row = net.op("LayerNormalization", normal(rng, 1, 1120), Const(normal(rng, 1120)))
    outputs = [net.op("Neg", n_bits(net, rng, row, 1120, cols)) for cols in (2100, 5, 131)]
    results, plan = kernels.run(engine_for("hopper", precision=precision), net, *outputs)
    for actual, expected in zip(results, net.run_onnxruntime(*outputs)):
        assert_each_close(actual, expected, tolerance)
    assert sum("nibbles" in layer.kernel for layer in plan.layers) == 1


@pytest.mark.parametrize("changes", [{}, {"compute_units": 2}, {"failed_kernels": ("warpgroups",)}], ids=str)
@pytest.mark.parametrize("size", [16, 40, 64, 80, 128, 160])
def test_attention_in_halves(size, changes):
    net, rng = Net(), np.random.default_rng(size)
    late = np.where(np.arange(517) < 200, np.finfo(np.float32).min, 0).astype(np.float32)
    rising = np.arange(517, dtype=np.float32) / 14  # so that the maximum moves in some blocks only
    cases = [
        add_attention(net, rng, 2, 3, 267, 517, size, late + rising),
        add_attention(net, rng, 1, 2, 70, 77, size, normal(rng, 70, 77)),
        add_attention(net, rng, 1, 2, 150, 2100, size, normal(rng, 150, 2100)),
    ]
    engine = engine_for("nvidia", changes, precision="fp16")
    for actual, (_, expected) in zip(kernels.run(engine, net, *(name for name, _ in cases))[0], cases):
        assert_each_close(actual, expected)


@pytest.mark.parametrize("share", range(4))
def test_a_few_groups_take_many_tiles(share):
    engine, net = engine_for("hopper", {"compute_units": 2}, precision="fp16"), Net()
    rng = np.random.default_rng(3)
    cases = [
        add_conv(net, rng, (31, 33), 56, 264, (3, 3), pads=[1] * 4),
        add_conv(net, rng, (31, 33), 136, 72, (1, 1)),
    ]
    problem, _ = engine.schedule(kernels.network_of(net, [name for name, _ in cases])).problems.values()
    choices = [
        x for x in kernels.candidates(problem, engine.info) if x.variant == "warpgroup" and x.splits == 1
    ]
    for choice in sorted(choices, key=str)[share::4]:
        results, _ = kernels.run(engine, net, *(name for name, _ in cases), pick=lambda _, x=choice: x)
        for actual, (_, expected) in zip(results, cases):
            assert_each_close(actual, expected)


@pytest.mark.parametrize("approximate", ["none", "tanh"])
def test_gelu_is_as_accurate_as_a_half(approximate):
    x = np.concatenate([np.linspace(-12, 12, 4092), [-6e4, -300, 300, 6e4]]).astype(np.float16)
    net, ones = Net(), Const(np.eye(8, dtype=np.float32))
    y = net.op("MatMul", net.op("Gelu", x.astype(np.float32).reshape(-1, 8), approximate=approximate), ones)
    (actual,), _ = kernels.run(engine_for("nvidia", precision="fp16"), net, y)
    np.testing.assert_allclose(actual, net.run_onnxruntime(y)[0], 6e-4, 1e-5)


def stack_of_products(form):
    net, rng = Net(), np.random.default_rng(0)
    x = normal(rng, 150, 200)
    for _ in range(7):
        if form == "bytes":
            codes = net.op("QuantizeLinear", x, Const(1 / 16, np.float32), Const(120, np.uint8))
            weights = Const(rng.integers(-8, 8, (200, 200)), np.int8)
            sums = net.op("MatMulInteger", codes, weights, Const(120, np.uint8))
            x = net.op("Mul", net.op("Cast", sums, to=1), Const(1 / 1024, np.float32))
        else:
            x = net.op("Tanh", net.op("MatMul", x, Const(normal(rng, 200, 200) / 14)))
    return net, x


@pytest.mark.parametrize(("form", "tolerance"), [("fp32", 1e-5), ("fp16", 1e-2), ("bytes", 0)])
def test_warpgroups_in_a_megakernel(form, tolerance, monkeypatch):
    monkeypatch.setattr(matmul_choice, "_WARPGROUP_STAGE", -100)
    engine, (net, y) = engine_for("hopper", precision=form.replace("bytes", "fp32")), stack_of_products(form)
    if "megakernel" in kernels.DISABLED:
        pytest.skip("its capability is disabled")
    replay = engine.replay(engine.compile(kernels.network_of(net, [y])), joined=True)
    (actual,) = replay.run(net.feeds).values()
    assert_each_close(actual, net.run_numpy(y)[0], tolerance)
    assert len(replay.plan.launches) == 1 and sum("warpgroup" in x.kernel for x in replay.plan.layers) >= 6
