"""Every variant of MatMul and Conv against NumPy, over odd sizes."""

import numpy as np
import pytest

from clinfer.ir.tensor import ceil_div
from clinfer.schedule.codegen import kernel_builder
from clinfer.schedule.layers import matmul as product
from clinfer.schedule.matmul_choice import Problem, candidates
from tests.support import kernels
from tests.support.graphs import Const, Net
from tests.support.kernels import (
    LIMITS,
    STORAGES,
    assert_close,
    convolve,
    engine_for,
    in_every_storage,
    normal,
)
from tests.support.low_bit import n_bits

VARIANTS = [
    ("cpu", "panel"),
    ("desktop", "tiled"),
    ("desktop", "vector"),
    ("mobile", "register"),
    ("nvidia", "tensor"),
    ("hopper", "warpgroup"),
]


def first_of(variant):
    kernels.skip_if_disabled(variant)
    return lambda choices: next(choice for choice in choices if choice.variant == variant)


def add_conv(net, rng, size, channels, filters, window, batch=1, **attributes):
    """Conv, bias, residual and ReLU. The transpose keeps the result from being a model output."""
    x = normal(rng, batch, channels, *size)
    weight = normal(rng, filters, channels // attributes.get("group", 1), *window)
    weight /= np.sqrt(weight[0].size)
    bias = normal(rng, filters)
    expected = convolve(x, weight, **attributes) + bias[:, None, None]
    residual = normal(rng, *expected.shape)
    y = net.op("Conv", x, Const(weight), Const(bias), **attributes)
    return net.op("Relu", net.op("Add", y, residual)), np.maximum(expected + residual, 0)


def random_convs(net, rng, count, largest, window=(3, 2)):
    """Extents are arguments, so that these share a few kernels."""

    def some(low, high, size=None):
        return rng.integers(low, high + 1, size).tolist()

    cases = []
    for _ in range(count):
        group = int(rng.choice([1, 1, 3]))
        sides = [some(5, 9), some(4, 11)] if largest > 2 else [5, 4]
        geometry = {"strides": some(1, 2, 2), "dilations": some(1, 2, 2), "pads": some(0, 2, 4)}
        if largest <= 2:
            geometry = {"strides": [3, 2], "dilations": some(1, 2, 2), "pads": some(0, 1, 4)}
        channels, filters = (4 * group * some(1, 3) if group > 1 else 2 * some(1, 20) + 1 for _ in range(2))
        cases.append(
            add_conv(
                net,
                rng,
                sides,
                channels,
                filters,
                window,
                some(1, min(largest, 3) - 1),
                group=group,
                **geometry,
            )
        )
    return cases


def check(engine, net, cases, precision, pick=None):
    results, plan = kernels.run(engine, net, *(name for name, _ in cases), pick=pick)
    assert_close(results, [expected for _, expected in cases], LIMITS[precision])
    return plan


def stored_variants(variants, *settings):
    for profile, variant in variants:
        yield from in_every_storage(
            profile, variant, *settings, halves="image" if profile == "mobile" else "buffer"
        )


def convolution_cases():
    """The products after im2col are test_matmul's, so the default run gives each variant one storage."""
    yield from stored_variants(VARIANTS, "direct")
    quick = {"panel": ("buffer", "fp16"), "register": ("image", "fp16")}
    for profile, variant in VARIANTS:
        for storage in STORAGES:
            marks = () if storage == quick.get(variant, ("buffer", "fp32")) else pytest.mark.slow
            yield pytest.param(profile, variant, "im2col", *storage, marks=marks)


@pytest.mark.parametrize(("profile", "variant", "conv", "mem", "precision"), list(convolution_cases()))
def test_convolution(profile, variant, conv, mem, precision):
    net, rng = Net(), np.random.default_rng(1)
    cases = random_convs(net, rng, 5, 2 if variant == "vector" else 9)
    engine = engine_for(profile, mem=mem, precision=precision, conv=conv)
    plan = check(engine, net, cases, precision, first_of(variant))
    layers = [layer for layer in plan.layers if layer.kind == "Conv"]
    assert all(
        variant in layer.kernel and ("im2col" in layer.kernel) == (conv == "im2col") for layer in layers
    )
    assert {(layer.storage, layer.place.dtype) for layer in layers} == {(mem, f"float{precision[2:]}")}


@pytest.mark.parametrize(
    ("profile", "variant", "mem", "precision"), list(stored_variants([*VARIANTS, ("narrow cpu", "panel")]))
)
def test_matmul(profile, variant, mem, precision):
    net, rng, cases = Net(), np.random.default_rng(2), []
    for batch_a, batch_b, is_constant in [
        ((), (), True),
        ((2, 1), (3,), False),
        ((3,), (), False),
        ((2,), (2,), True),
    ]:
        rows = int(rng.integers(1, 5 if variant == "vector" else 140))
        depth, cols = 2 * int(rng.integers(1, 200)) + 1, 2 * int(rng.integers(1, 70)) + 1
        a, b = normal(rng, *batch_a, rows, depth), normal(rng, *batch_b, depth, cols)
        cases.append((net.op("MatMul", a, Const(b) if is_constant else b), a.astype(np.float64) @ b))
    engine = engine_for(profile, mem=mem, precision=precision)
    plan = check(
        engine,
        net,
        cases,
        precision,
        lambda choices: next((c for c in choices if c.variant == variant), choices[0]),
    )
    assert any(variant in layer.kernel for layer in plan.layers) != kernels.is_disabled(variant)


@pytest.mark.parametrize("precision", ["fp32", pytest.param("fp16", marks=pytest.mark.slow)])
@pytest.mark.parametrize("profile", ["cpu", "narrow cpu", "desktop", "nvidia"])
@pytest.mark.parametrize("share", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 8))])
def test_every_tile(profile, precision, share):
    """The default run takes an eighth of the tiles, each whole and with its depth split."""
    engine = engine_for(profile, precision=precision)
    problem = Problem(1, 143, 72, 9 * 56, 9, True, precision == "fp16", False, profile == "nvidia")
    choices = sorted((c for c in candidates(problem, engine.info) if c.splits in (1, 3)), key=str)
    net = Net()
    cases = [add_conv(net, np.random.default_rng(3), (11, 13), 56, 72, (3, 3), pads=[1] * 4)]
    for choice in choices[share::8]:
        plan = check(engine, net, cases, precision, lambda _, choice=choice: choice)
        assert str(choice) in [layer.kernel for layer in plan.layers]


@pytest.mark.parametrize("profile", ["cpu", "desktop", "nvidia"])
def test_im2col_works_in_slices(profile, monkeypatch):
    monkeypatch.setattr(product, "_MOST_PATCH_BYTES", 20_000)
    net, rng = Net(), np.random.default_rng(4)
    cases = [
        add_conv(net, rng, (17, 19), 8, 12, (3, 3), 2, pads=[1, 0, 2, 1], group=2),
        add_conv(net, rng, (23, 19), 20, 12, (1, 1), 2),
    ]
    plan = check(engine_for(profile, conv="im2col"), net, cases, "fp32")
    gathers = [launch for launch in plan.launches if launch.kernel.startswith("im2col")]
    assert len(gathers) >= ceil_div(2 * 18 * 18 * 72 * 4, 20_000) + ceil_div(2 * 23 * 19 * 20 * 4, 20_000)


@pytest.mark.parametrize("profile", ["cpu", "desktop", "nvidia"])
@pytest.mark.parametrize("conv", ["direct", "im2col"])
def test_odd_groups_take_no_launch_each(profile, conv):
    net = Net()
    cases = [add_conv(net, np.random.default_rng(5), (6, 7), 33 * 3, 33 * 5, (3, 3), group=33)]
    plan = check(engine_for(profile, conv=conv), net, cases, "fp32")
    assert len(plan.launches) <= 7
    assert sum(allocation.role == "activations" for allocation in plan.allocations) <= 2


@pytest.mark.parametrize(("profile", "variant"), [x for x in VARIANTS if x[1] not in ("vector", "register")])
def test_long_sums_keep_fp32_accuracy(profile, variant):
    """Plain TF32 errs by 3e-4 here, and sums left to the tensor cores drift with the depth."""
    rng = np.random.default_rng(6)
    a, b = np.abs(normal(rng, 70, 16384)), np.abs(normal(rng, 16384, 40))
    net = Net()
    net.op("MatMul", a, Const(b))
    pick = first_of(variant)
    results, _ = kernels.run(engine_for(profile), net, pick=lambda cs: pick(c for c in cs if c.splits == 1))
    assert_close(results, [a.astype(np.float64) @ b], 5e-6)


@pytest.mark.parametrize("profile", ["cpu", "desktop", "nvidia"])
@pytest.mark.parametrize(("x_scale", "weight_scale"), [(1e-3, 1e5), (1e4, 1e-7)])
def test_weights_beyond_half_stay_fp32(profile, x_scale, weight_scale):
    net, rng = Net(), np.random.default_rng(7)
    x, weight = normal(rng, 1, 8, 5, 5) * x_scale, normal(rng, 8, 8, 3, 3) * weight_scale
    check(
        engine_for(profile, precision="fp16"),
        net,
        [(net.op("Conv", x, Const(weight)), convolve(x, weight))],
        "fp16",
    )


@pytest.mark.parametrize(("profile", "mem"), [("cpu", "buffer"), ("cpu", "image"), ("narrow cpu", "buffer")])
def test_winograd(profile, mem):
    net, rng = Net(), np.random.default_rng(8)
    cases = [
        add_conv(net, rng, (27, 30), 27, 61, (3, 3), pads=[1, 0, 2, 1]),
        add_conv(net, rng, (13, 9), 141, 125, (3, 3), batch=7),
        add_conv(net, rng, (14, 14), 256, 123, (3, 3), pads=[1] * 4),
        add_conv(net, rng, (22, 21), 509, 19, (3, 3)),
    ]
    plan = check(engine_for(profile, mem=mem), net, cases, "fp32")
    assert [layer.kernel.split()[0] for layer in plan.layers if layer.kind == "Conv"] == ["winograd"] * 4


@pytest.mark.parametrize(
    ("profile", "widths"),
    [
        ("cpu", [(4, 4), (12, 4), (8, 8), (4, 12), (16, 16), (20, 32), (3, 2), (5, 12)]),
        ("narrow cpu", [(24, 24), (7, 24)]),
    ],
)
def test_narrow_groups(profile, widths):
    net, rng, cases = Net(), np.random.default_rng(10), []
    for channels, filters in widths:
        group, batch = rng.integers(2, 8), rng.integers(1, 4)
        geometry = {name: rng.integers(1, 3, 2).tolist() for name in ("strides", "dilations")}
        geometry |= {"pads": rng.integers(0, 3, 4).tolist(), "group": int(group)}
        size, window = rng.integers(9, 15, 2), rng.integers([1, 2], 6)
        cases.append(add_conv(net, rng, size, group * channels, group * filters, window, batch, **geometry))
    plan = check(engine_for(profile, mem="buffer"), net, cases, "fp32")
    assert [x.kernel.split()[0] for x in plan.layers if x.kind == "Conv"] == ["grouped"] * len(widths)


@pytest.mark.parametrize(("profile", "precision"), [("cpu", "fp32"), ("cpu", "fp16"), ("narrow cpu", "fp32")])
def test_few_channels(profile, precision):
    net, rng = Net(), np.random.default_rng(12)
    cases = [
        add_conv(net, rng, (9, 107), 3, 56, (3, 3), batch=2, strides=[2, 2], pads=[1, 1, 0, 1]),
        add_conv(net, rng, (11, 45), 1, 7, (4, 7), dilations=[2, 1], pads=[8, 9, 9, 60]),
        add_conv(net, rng, (7, 199), 4, 41, (2, 3), strides=[3, 4]),
    ]
    plan = check(engine_for(profile, mem="buffer", precision=precision), net, cases, precision)
    assert [layer.kernel.split()[0] for layer in plan.layers if layer.kind == "Conv"] == ["stem"] * 3


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_tensors_too_large_for_a_cpus_cache(precision, monkeypatch):
    monkeypatch.setattr(kernel_builder, "_MOST_CACHED_BYTES", 0)
    net, rng = Net(), np.random.default_rng(12)
    cases = [
        add_conv(net, rng, (9, 31), 20, 20, (3, 3), 2, group=20, strides=[2, 2], pads=[1] * 4),
        add_conv(net, rng, (7, 9), 12, 37, (1, 1), 2),
    ]
    plan = check(engine_for("cpu", mem="buffer", precision=precision), net, cases, precision)
    for hint in ("#define PREFETCH_X", "#define PREFETCH_OUTPUT"):
        assert any(hint in source for source in plan.kernels.values())


def test_a_nan_stays_in_its_group():
    net, rng = Net(), np.random.default_rng(11)
    x, weight = normal(rng, 1, 16, 6, 6), normal(rng, 16, 4, 3, 3)
    x[0, 5, 2, 2] = np.nan
    (actual,), _ = kernels.run(engine_for("cpu"), net, net.op("Conv", x, Const(weight), group=4))
    np.testing.assert_allclose(actual, convolve(x, weight, group=4), atol=1e-5)


@pytest.mark.parametrize("profile", ["cpu", "desktop", "nvidia"])
def test_every_window_shape_shares_one_kernel(profile):
    net, rng = Net(), np.random.default_rng(9)
    windows = [(1, 7), (7, 1), (2, 2), (5, 3), (3, 11), (13, 13)]
    cases = [add_conv(net, rng, (15, 16), 7, 9, window, pads=[1, 2, 0, 1]) for window in windows]
    engine = engine_for(profile, conv="direct")
    plan = check(engine, net, cases, "fp32", lambda cs: min(cs, key=lambda c: (c.tile_cols <= 32, str(c))))
    assert len([name for name in plan.kernels if name.startswith("gemm")]) == 1


@pytest.mark.parametrize("precision", [pytest.param("fp32", marks=pytest.mark.slow), "fp16"])
def test_weights_in_images(precision):
    engine = engine_for("mobile", {"winners": (("weights", "image"),)}, precision=precision, mem="buffer")
    if not engine.info.may_view_weights:
        pytest.skip("needs large images of buffers")
    net, rng = Net(), np.random.default_rng(1)
    cases = random_convs(net, rng, 2, 9)
    packed = n_bits(net, rng, normal(rng, 21, 277), 277, 75, zeros="packed")
    plan = check(
        engine, net, [*cases, *zip([packed], net.run_onnxruntime(packed))], precision, first_of("register")
    )
    types = [dtype for launch in plan.launches for _, dtype in launch.texels]
    assert sorted(types) == [f"float{precision[2:]}"] * 2 + ["uint32"]
