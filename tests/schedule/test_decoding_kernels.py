"""The kernels of language models on each kind of device: packed weights, one row, few queries, sampling."""

import ml_dtypes
import numpy as np
import pytest

from clinfer.errors import InputError
from clinfer.ir.builder import Builder
from clinfer.ir.layers import Network
from clinfer.ir.reference import evaluate_network
from clinfer.ir.tensor import allocate, constant
from clinfer.ops.generation import sample
from tests.ops.test_group_query_attention import add_gqa
from tests.support import kernels
from tests.support.graphs import Const, Net
from tests.support.kernels import LIMITS, STORAGES, assert_close, engine_for, normal, softmax, stored
from tests.support.low_bit import bnb4, dequantized, n_bits

PROFILES = ["cpu", "narrow cpu", "desktop", "mobile", "nvidia"]
FORMATS = {
    "4 bits": lambda *operands: n_bits(*operands),
    "4 bits, zeros": lambda *operands: n_bits(*operands, block=128, zeros="packed"),
    "2 bits": lambda *operands: n_bits(*operands, bits=2, block=16, zeros="floats"),
    "8 bits": lambda *operands: n_bits(*operands, bits=8, block=64, zeros="packed"),
    "table": lambda net, rng, a, depth, cols: bnb4(net, rng, a, depth, cols),
    "odd blocks": lambda net, rng, a, *shape: net.op(
        "MatMul", a, dequantized(net, rng, shape, ml_dtypes.int4, 0, 12)
    ),
    "channels": lambda net, rng, a, *shape: net.op("MatMul", a, dequantized(net, rng, shape, np.int8, 1)),
    "floats": lambda net, rng, a, *shape: net.op("MatMul", a, Const(normal(rng, *shape) / 16)),
}


def with_a_quick_few(cases, is_quick):
    """Every case runs on NVIDIA's own kernels, which are otherwise skipped."""
    marks = [
        () if is_quick(index, *case) or "nvidia" in case else pytest.mark.slow
        for index, case in enumerate(cases)
    ]
    return [pytest.param(*case, marks=mark) for case, mark in zip(cases, marks)]


def check(engine, net, outputs):
    results, plan = kernels.run(engine, net, *outputs)
    assert_close(results, net.run_onnxruntime(*outputs), LIMITS[engine.options.precision])
    return plan


PRODUCTS = [(form, profile, *storage) for form in FORMATS for profile in PROFILES for storage in STORAGES]


@pytest.mark.parametrize(
    ("form", "profile", "mem", "precision"),
    with_a_quick_few(PRODUCTS, lambda index, *_: index in (0, 31, 48, 72, 84, 105, 133, 148)),
)
def test_products_of_one_row_and_of_many(form, profile, mem, precision):
    net, rng, depth = Net(), np.random.default_rng(0), 272 if form == "table" else 277
    row = net.op("LayerNormalization", normal(rng, 1, depth), Const(normal(rng, depth)))
    siblings = [net.op("Tanh", FORMATS[form](net, rng, row, depth, cols)) for cols in (75, 130)]
    many = FORMATS[form](net, rng, stored(net, normal(rng, 21, depth)), depth, 75)
    plan = check(engine_for(profile, mem=mem, precision=precision), net, [*siblings, many])
    kinds = [layer.kind for layer in plan.layers]
    assert (kinds.count("MatVec"), "Normalize" in kinds) == (
        (0, True) if form == "odd blocks" else (1, False)
    )


def test_only_a_scale_that_cannot_show_is_left_uncorrected():
    def run(finish):
        net, rng = Net(), np.random.default_rng(0)
        row = net.op("SimplifiedLayerNormalization", normal(rng, 1, 70), Const(normal(rng, 70)))
        plan = check(
            engine_for("mobile", {"exact_division": False}), net, [n_bits(net, rng, finish(net, row), 70, 75)]
        )
        return any("8388607" in source for source in plan.kernels.values())  # the mask of a correction

    assert not run(lambda _, row: row)
    assert run(lambda net, row: net.op("Floor", row))


def test_one_row_where_its_kernels_failed_the_self_test():
    net, rng = Net(), np.random.default_rng(0)
    row = net.op("LayerNormalization", normal(rng, 1, 70), Const(normal(rng, 70)))
    outputs = [net.op("Tanh", n_bits(net, rng, row, 70, cols)) for cols in (21, 30)]
    plan = check(engine_for("desktop", {"failed_kernels": ("matvec_tiled",)}), net, outputs)
    assert not any(name.startswith("matvec") for name in plan.kernels)


@pytest.mark.parametrize("profile", ["cpu", "desktop", "nvidia"])
def test_half_weights_and_a_row_longer_than_local_memory(profile):
    net, rng = Net(), np.random.default_rng(0)
    rows = [net.op("Sigmoid", normal(rng, count, 13001).astype(np.float16)) for count in (1, 5)]
    outputs = [n_bits(net, rng, row, 13001, 12, dtype=np.float16) for row in rows]
    outputs.append(net.op("MatMul", rows[0], Const(normal(rng, 13001, 9) / 64, np.float16)))
    assert_close(
        kernels.run(engine_for(profile), net, *outputs)[0],
        [x.astype(float) for x in net.run_numpy(*outputs)],
        2e-3,
    )


ATTENTIONS = [(profile, *storage) for profile in PROFILES for storage in STORAGES]


@pytest.mark.parametrize(
    ("profile", "mem", "precision"), with_a_quick_few(ATTENTIONS, lambda index, *_: index in (0, 11))
)
def test_shared_heads_windows_and_split_keys(profile, mem, precision):
    net, rng = Net(), np.random.default_rng(0)
    outputs = [
        add_gqa(net, rng, 1, [701, 40], room=720, heads=(6, 2), size=48, local_window_size=650)[0],
        add_gqa(net, rng, 75, [200], heads=(6, 2), size=48, local_window_size=90, turned=32)[0],
    ]
    plan = check(engine_for(profile, mem=mem, precision=precision), net, outputs)
    first = next(layer.kernel for layer in plan.layers if layer.kind == "Attention")
    assert first == ("attention_row" if "cpu" in profile else "attention_split")


@pytest.mark.slow
@pytest.mark.parametrize("size", [8, 80, 128, 256])
@pytest.mark.parametrize("profile", PROFILES)
def test_other_head_sizes(profile, size):
    net, rng = Net(), np.random.default_rng(0)
    outputs = [
        add_gqa(net, rng, tokens, [2500], heads=(12, 1), size=size, softcap=9.0)[0] for tokens in (1, 3, 9)
    ]
    check(engine_for(profile), net, outputs)


def sampling_network(count):
    g = Builder()
    inputs = {
        "logits": allocate((1, count), "f4"),
        "settings": allocate((1, 4), "f4"),
        "seed": allocate((1, 2), "i4"),
    }
    token = sample(g, *inputs.values(), constant(7, np.int64), dtype="int32")
    return Network(tuple(g.layers), inputs, {"token": token})


def sampling_feeds(logits, settings, seed):
    rows = {
        "logits": logits,
        "settings": np.array([*settings, 0][:4], "f4"),
        "seed": np.array([seed, -1], "i4"),
    }
    return {name: row[None] for name, row in rows.items()}


def shares_by_sorting(logits, temperature, top_k, top_p):
    order = np.argsort(-logits)[: top_k or None]
    shares = softmax(logits[order].astype(float) / temperature)
    kept = order[np.cumsum(shares) - shares < top_p]
    return np.bincount(kept, softmax(logits[kept].astype(float) / temperature), len(logits))


@pytest.mark.parametrize("settings", [(1, 0, 1), (0.6, 5, 1), (1.5, 0, 0.7), (2, 9, 0.6)])
def test_draws_follow_the_distribution_that_sorting_gives(settings):
    logits, network, draws = normal(np.random.default_rng(0), 23), sampling_network(23), 1500
    tokens = [
        evaluate_network(network, sampling_feeds(logits, settings, seed))["token"].item()
        for seed in range(draws)
    ]
    seen, expected = np.bincount(tokens, minlength=23) / draws, shares_by_sorting(logits, *settings)
    assert (abs(seen - expected) <= 4 * np.sqrt(expected / draws)).all()


@pytest.mark.parametrize("profile", ["cpu", "desktop", "nvidia"])
def test_the_device_draws_the_same_tokens(profile):
    rng, network, engine = np.random.default_rng(0), sampling_network(5003), engine_for(profile)
    executable = engine.replay(engine.compile(network))
    for seed, settings in enumerate(
        [(0, 0, 1), (1, 0, 1), (0.7, 40, 1), (1, 0, 0.3), (2, 300, 0.8), (1, 1, 1), (1, 0, 0)] * 6
    ):
        logits = normal(rng, 5003) * 4
        logits = logits.round() if seed % 2 else np.where(rng.random(5003) < 0.5, logits, -np.inf)
        feeds = sampling_feeds(logits, settings, seed)
        assert executable.run(feeds)["token"] == evaluate_network(network, feeds)["token"], settings
    for fault in (np.nan, np.inf):
        logits[77] = fault
        with pytest.raises(InputError, match="logits hold NaN"):
            executable.run(sampling_feeds(logits, (1, 5, 0.5), 0))


@pytest.mark.parametrize("form", [{}, {"block": 128, "zeros": "packed"}, {"dtype": np.float16}])
def test_a_few_rows_on_tensor_cores(form):
    kernels.skip_if_disabled("tensor")
    engine = engine_for("nvidia", precision="fp16")
    net, rng, outputs = Net(), np.random.default_rng(0), []
    for rows, depth, cols in ((2, 32, 5), (8, 2048, 64), (13, 1120, 77), (32, 4352, 130), (27, 64, 500)):
        a = rng.integers(-8, 8, (rows, depth)) * np.where(rng.random(depth) < 0.01, 64, 1 / 8)
        a = net.op("Abs", a.astype(form.get("dtype", np.float32)))
        outputs.append(n_bits(net, rng, a, depth, cols, **form))
    results, plan = kernels.run(engine, net, *outputs)
    assert_close(
        results, [x.astype(float) for x in net.run_numpy(*outputs)], 1e-3 if "dtype" in form else 1e-5
    )
    assert [layer.kernel for layer in plan.layers].count("matvec_tensor") == len(outputs)
