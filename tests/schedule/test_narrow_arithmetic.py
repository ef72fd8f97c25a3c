"""Sums in halves under fp16, and in bytes under --round-activations."""

import numpy as np
import pytest

from clinfer.schedule.matmul_choice import Problem, candidates
from tests.schedule.test_decoding_kernels import FORMATS
from tests.schedule.test_matmul_kernels import add_conv, first_of
from tests.support import kernels
from tests.support.graphs import Const, Net
from tests.support.kernels import LIMITS, assert_close, engine_for, normal, softmax
from tests.support.low_bit import n_bits

SLOW = pytest.mark.slow
FORMS = [("fast desktop", "tiled"), ("fast mobile", "register")]


def halves(array):
    return array.astype(np.float16).astype(np.float32)


def in_halves(net, array):
    """An activation that is stored in halves, and that no product made."""
    twice = net.op("Relu", array), net.op("Relu", -array)
    return net.op("Sub", *twice)


def last_with(variant):
    """With the most splits and slices."""
    return lambda choices: max(
        (x for x in choices if x.variant == variant), key=lambda x: (x.splits, x.slices), default=choices[0]
    )


def kernels_of(plan):
    return [
        layer.kernel for layer in plan.layers if layer.kind in ("Conv", "MatMul", "PackedMatMul", "MatVec")
    ]


@pytest.mark.parametrize(
    ("profile", "form", "mem"),
    [(*FORMS[0], "buffer"), (*FORMS[1], "image")]
    + [pytest.param(*FORMS[0], "image", marks=SLOW), pytest.param(*FORMS[1], "buffer", marks=SLOW)],
)
def test_products_in_halves(profile, form, mem):
    net, rng = Net(), np.random.default_rng(0)
    outputs = [add_conv(net, rng, (9, 7), 11, 37, (3, 2), pads=[1, 0, 2, 1])[0]]
    outputs.append(n_bits(net, rng, in_halves(net, normal(rng, 21, 272)), 272, 75, zeros="packed"))
    engine = engine_for(profile, mem=mem, precision="fp16")
    results, plan = kernels.run(engine, net, *outputs, pick=first_of(f"{form} half"))
    assert_close(results, net.run_onnxruntime(*outputs), LIMITS["fp16"])
    assert [f"{form} half" in kernel for kernel in kernels_of(plan)] == [True, True]


def tiles_of(arithmetic):
    problem = Problem(1, 150, 77, 700, 0, False, True, False, False, arithmetic=arithmetic)
    choices = candidates(problem, engine_for("fast desktop", {"local_memory": 48 << 10}).info)
    return [x for x in choices if x.variant.endswith(arithmetic) and x.splits in (1, 3)]


@SLOW
@pytest.mark.parametrize("arithmetic", ["half", "byte"])
def test_every_tile(arithmetic):
    net, rng = Net(), np.random.default_rng(1)
    outputs = [n_bits(net, rng, in_halves(net, normal(rng, 150, 700)), 700, 77)]
    if arithmetic == "half":
        outputs.append(net.op("MatMul", in_halves(net, normal(rng, 150, 696)), Const(normal(rng, 696, 77))))
    expected, rounds = net.run_onnxruntime(*outputs), arithmetic == "byte"
    kernels.skip_if_disabled(arithmetic)
    for tile in (x for x in tiles_of(arithmetic) if not kernels.is_disabled(x.variant)):
        engine = engine_for(
            "fast desktop", {"local_memory": 48 << 10}, precision="fp16", round_activations=rounds
        )
        results, plan = kernels.run(engine, net, *outputs, pick=lambda _, tile=tile: tile)
        assert kernels_of(plan)[0] == str(tile)
        assert_close(results, expected, 7e-3 if rounds else LIMITS["fp16"])


@SLOW
@pytest.mark.parametrize("weights", FORMATS)
@pytest.mark.parametrize(("profile", "form"), FORMS)
def test_every_format_in_halves(profile, form, weights):
    net, rng = Net(), np.random.default_rng(2)
    output = FORMATS[weights](net, rng, in_halves(net, normal(rng, 37, 272)), 272, 75)
    engine = engine_for(profile, precision="fp16", mem="buffer")
    results, _ = kernels.run(engine, net, output, pick=last_with(f"{form} half"))
    assert_close(results, net.run_onnxruntime(output), LIMITS["fp16"])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("profile", "form"), [FORMS[0], pytest.param(*FORMS[1], marks=SLOW)])
def test_a_part_that_overflows_changes_no_result(profile, form):
    net, rng = Net(), np.random.default_rng(3)
    a, b = halves(normal(rng, 40, 200)), halves(normal(rng, 200, 21))
    b[[10, 12]] = 8
    a[3, 10], a[3, 12], a[17, 5], a[30, 199] = 30000, -30000, np.inf, np.nan
    output = net.op("MatMul", in_halves(net, a), Const(b))
    engine = engine_for(profile, precision="fp16", mem="buffer")
    (result,), plan = kernels.run(engine, net, output, pick=last_with(f"{form} half"))
    np.testing.assert_allclose(result, a.astype(float) @ b, rtol=0, atol=0.1)
    assert ("half" in kernels_of(plan)[0]) != kernels.is_disabled(f"{form} half")


def test_small_weights_and_kept_layers_add_floats():
    def planned(deviation, **options):
        net, rng = Net(), np.random.default_rng(4)
        output = net.op(
            "MatMul", in_halves(net, normal(rng, 900, 600)), Const(normal(rng, 600, 900) * deviation)
        )
        engine = engine_for("fast desktop", precision="fp16", disable=(), **options)
        return "half" in kernels_of(engine.schedule(kernels.network_of(net, [output])).plan)[0]

    kernels.skip_if_disabled("half")
    assert (planned(0.1), planned(0.001), planned(0.1, keep_fp32=("MatMul",))) == (True, False, False)


@pytest.mark.parametrize("size", [20, pytest.param(128, marks=SLOW)])
def test_attention_in_halves(size):
    """One query's scores overflow in halves, and another has a key that outweighs the rest by far."""
    kernels.skip_if_disabled("tiled half")
    net, rng = Net(), np.random.default_rng(5)
    q, k, v = (halves(normal(rng, 1, 2, tokens, size)) for tokens in (37, 150, 150))
    k[..., 0], q[..., 0], k[..., 1] = 300, 0, 0
    q[0, 0, 3, 0], q[0, 1, 5, 1], k[0, 1, 0, 1] = -300, 12, 4
    scores = net.op("MatMul", in_halves(net, q), net.op("Transpose", in_halves(net, k), perm=[0, 1, 3, 2]))
    output = net.op(
        "MatMul", net.op("Softmax", net.op("Mul", scores, Const(0.25, np.float32))), in_halves(net, v)
    )
    (result,), plan = kernels.run(
        engine_for("fast desktop", {"local_memory": 48 << 10}, precision="fp16"), net, output
    )
    np.testing.assert_allclose(result, softmax(q.astype(float) @ k.swapaxes(2, 3) / 4) @ v, rtol=0, atol=0.02)
    assert "attention_tiled half" in [layer.kernel for layer in plan.layers]


ROUNDED = {"4 bits": {}, "zeros": {"block": 64, "zeros": "packed"}, "8 bits": {"bits": 8}}


@pytest.mark.parametrize(
    ("profile", "form", "weights"),
    [
        pytest.param(*form, weights, marks=() if index % 2 == place else SLOW)
        for index, form in enumerate([*FORMS[:2], ("cpu", "vnni"), ("narrow cpu", "pairs"), *FORMS[2:]])
        for place, weights in enumerate(ROUNDED)
    ],
)
def test_rounding_errs_no_more_than_onnx_runtimes(profile, form, weights):
    def build(level):
        net, rng = Net(), np.random.default_rng(6)
        rows = [
            normal(rng, count, 277) * np.where(rng.random(277) < 0.02, 30, 1).astype("f4")
            for count in (1, 45, 3, 170)
        ]
        return net, [n_bits(net, rng, a, 277, 75, accuracy_level=level, **ROUNDED[weights]) for a in rows]

    (net, outputs), (rounding, _) = build(0), build(4)
    exact, theirs = net.run_onnxruntime(*outputs), rounding.run_onnxruntime(*outputs)
    engine = engine_for(profile, {"has_vnni": False} if form == "pairs" else {}, round_activations=True)
    if engine.info.is_cpu and not (engine.info.has_vnni if form == "vnni" else engine.info.has_avx2):
        pytest.skip("the processor lacks the instruction")
    results, plan = kernels.run(
        engine, net, *outputs, pick=None if "cpu" in profile else first_of(f"{form} byte")
    )
    one, many, *_ = ("byte" in kernel for kernel in kernels_of(plan))
    assert (one, many) == (
        (False, False) if (form, weights) == ("pairs", "8 bits") else (form != "register", True)
    )
    for ours, rounded, wanted in zip(results, theirs, exact):
        assert np.linalg.norm(ours - wanted) <= 1.001 * np.linalg.norm(rounded - wanted)


@pytest.mark.parametrize("profile", ["fast desktop", "cpu"])
def test_rounding_is_never_the_default_and_hides_no_nan(profile):
    net, rng = Net(), np.random.default_rng(7)
    rows = [normal(rng, count, 277) for count in (1, 45)]
    rows[0][0, 9], rows[1][2, 270], rows[1][3, 0], rows[1][4] = np.nan, np.nan, np.inf, 0
    outputs = [n_bits(net, rng, a, 277, 75) for a in rows]
    plan = engine_for(profile).schedule(kernels.network_of(net, outputs)).plan
    assert not any("byte" in kernel for kernel in kernels_of(plan))
    engine = engine_for(profile, round_activations=True)
    (one, many), _ = kernels.run(
        engine, net, *outputs, pick=None if profile == "cpu" else first_of("tiled byte")
    )
    assert np.isnan(one).all() and not many[4].any()
    assert (
        np.flatnonzero(~np.isfinite(many).all(axis=1)).tolist() == [2, 3] and not np.isfinite(many[2:4]).any()
    )
