"""GroupQueryAttention beside ONNX Runtime's, over its attributes and optional inputs."""

import itertools

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

from clinfer.errors import InputError, ModelError
from tests.support.graphs import Const, Net, assert_matches, check, microsoft
from tests.support.kernels import engine_for, normal, run
from tests.support.tiers import held_back

OPTIONAL = (
    "position_ids",
    "attention_bias",
    "head_sink",
    "k_scale",
    "v_scale",
    "q_norm",
    "k_norm",
    "query_seqlens",
)


def add_gqa(net, rng, tokens, totals, room=None, heads=(4, 2), size=16, packed=False, turned=0, **attributes):
    """`totals` has each sequence's length after the new tokens, and `room` is the length of the past."""
    batch, longest, dtype = len(totals), max(*totals, tokens), attributes.pop("dtype", np.float32)
    parts = [normal(rng, batch, tokens, count * size).astype(dtype) for count in (*heads, heads[1])]
    room = longest - tokens if room is None else room
    pasts = [normal(rng, batch, heads[1], room, size).astype(dtype) if room else None for _ in range(2)]
    angles = rng.uniform(0, 6, (longest + tokens + 9, turned // 2))
    tables = [Const(table(angles), dtype) if turned else None for table in (np.cos, np.sin)]
    inputs = [np.concatenate(parts, 2), None, None] if packed else parts
    inputs += [*pasts, np.array(totals, np.int32) - 1, Const(longest, np.int32), *tables]
    inputs += [attributes.pop(name, None) for name in OPTIONAL]
    while inputs[-1] is None:  # an older ONNX Runtime knows fewer
        inputs.pop()
    counts = {"num_heads": heads[0], "kv_num_heads": heads[1], "outputs": 3 + ("qk_output" in attributes)}
    return net.op(
        "GroupQueryAttention",
        *inputs,
        domain="com.microsoft",
        do_rotary=int(turned > 0),
        **counts,
        **attributes,
    )


def specified(results, totals, valid):
    """Rows of padding, and the cache beyond each sequence's end, may hold anything."""
    y, k, v, *scores = results
    parts = [
        (y[b, :count], k[b, :, :total], v[b, :, :total])
        for b, (total, count) in enumerate(zip(totals, valid))
    ]
    return [*itertools.chain(*parts), *scores]


def compare(tokens, totals, run=Net.run_numpy, **settings):
    net, valid = Net(), settings.get("query_seqlens", [min(tokens, total) for total in totals])
    add_gqa(net, np.random.default_rng(tokens), tokens, totals, **settings)
    half = {"rtol": 1e-2, "atol": 1e-2} if settings.get("dtype") == np.float16 else {}
    assert_matches(
        specified(run(net), totals, valid), specified(net.run_onnxruntime(), totals, valid), **half
    )


# New tokens, each sequence's total, and the length of the past where it has room to spare.
STEPS = [
    (5, [5], None),
    (5, [5, 3], 12),
    (1, [1], None),
    (1, [9], None),
    (1, [9, 4, 7], 16),
    (3, [11], None),
    (3, [11], 20),
]
SETTINGS = [
    {},
    {"packed": True, "turned": 16},
    {"turned": 16, "rotary_interleaved": 1},
    {"turned": 16, "size": 32},
    {"local_window_size": 3, "scale": 0.4},
    {"softcap": 1.5, "heads": (3, 1)},
    {"smooth_softmax": 1},
    {"head_sink": np.array([0.5, -1, 2, 0.1], np.float32)},
    {"causal": 0, "heads": (2, 2)},
    {"size": 272, "turned": 32, "local_window_size": 4},
    {"dtype": np.float16, "turned": 16},
]


@pytest.mark.parametrize("settings", SETTINGS, ids=lambda settings: "-".join(settings))
def test_attributes(settings):
    for tokens, totals, room in STEPS:
        compare(tokens, totals, room=room, **settings)


def test_positions_and_bias():
    rng = np.random.default_rng(0)
    for tokens, totals, room in STEPS:
        positions = rng.integers(0, 9, (len(totals), tokens))
        compare(tokens, totals, room=room, turned=16, position_ids=positions)
        for sizes in ((1, 4), (len(totals), 1)):
            compare(
                tokens,
                totals,
                room=room,
                softcap=2.0,
                attention_bias=normal(rng, *sizes, tokens, max(totals)),
            )


def test_padded_chunks():
    compare(4, [9, 6, 3], room=16, turned=16, query_seqlens=np.array([4, 2, 0], np.int32))


@pytest.mark.parametrize("stage", [1, 2])
def test_scores_as_an_output(stage):
    for tokens, total in ((4, 4), (1, 7), (3, 8)):
        compare(tokens, [total], qk_output=stage, softcap=2.0)


def test_normalised_heads():
    """ONNX Runtime has this on no CPU, so it gets inputs that are normalised already."""
    rng, ours, theirs = np.random.default_rng(0), Net(), Net()
    gains = {"q_norm": 1 + normal(rng, 16) / 4, "k_norm": 1 + normal(rng, 16) / 4}
    add_gqa(
        ours, np.random.default_rng(1), 3, [7], turned=16, q_norm_epsilon=0.1, qk_norm_epsilon=0.3, **gains
    )
    add_gqa(theirs, np.random.default_rng(1), 3, [7], turned=16)
    for name, gain, epsilon in zip(("x0", "x1"), gains.values(), (0.1, 0.3)):
        x = theirs.feeds[name].reshape(1, 3, -1, 16)
        theirs.feeds[name] = (x / np.sqrt((x * x).mean(3, keepdims=True) + epsilon) * gain).reshape(1, 3, -1)
    assert_matches(ours.run_numpy(), theirs.run_onnxruntime())


def test_a_shared_buffer_on_the_device_whose_spare_rows_hold_nan():
    def run(net):
        feeds = dict(net.feeds)
        for name in ("x3", "x4"):
            net.feeds[name] = np.where(
                np.arange(16)[:, None] < np.reshape([8, 3], (2, 1, 1, 1)), feeds[name], np.nan
            )
        results, net.feeds = net.run_device(), feeds
        return results

    compare(1, [9, 4], run, room=16, turned=16)


@pytest.mark.parametrize(
    ("last", "message"), [(9, "beyond total_sequence_length"), (-2, "negative"), (7, "the past lacks")]
)
def test_lengths_that_do_not_fit(last, message):
    net = Net()
    add_gqa(net, np.random.default_rng(0), 1, [8], room=5 if "past" in message else 12)
    net.feeds["x5"][0] = last
    with pytest.raises(InputError, match=message):
        net.run_numpy()


@pytest.mark.parametrize("capacity", [4, 7])
@pytest.mark.parametrize(("tokens", "totals"), [(3, [3]), (9, [9]), (1, [5, 23]), (1, [8]), (6, [17])])
def test_a_sliding_buffer(tokens, totals, capacity):
    net, rng, step = Net(), np.random.default_rng(0), capacity - 3
    form = {"local_window_size": 4, "sliding_window_cache": 1, "turned": 16, "head_sink": normal(rng, 4)}
    add_gqa(net, rng, tokens, totals, capacity, attention_bias=normal(rng, 1, 4, tokens, max(totals)), **form)
    held = [total + max(total - capacity, 0) // -step * step for total in totals]
    assert_matches(*(specified(run(), held, [tokens] * 2) for run in (net.run_numpy, net.run_onnxruntime)))


def quantised_cache(tokens, kind, dtype):
    net, rng, bits = Net(), np.random.default_rng(0), 4 if dtype == np.uint8 else 8
    shape = (1,) if kind == "PER_TENSOR" else (1, 2, 1, 16)
    scales = {name: Const(rng.uniform(3, 6, shape) / 2**bits, np.float32) for name in ("k_scale", "v_scale")}
    add_gqa(net, rng, tokens, [40], k_quant_type=kind, v_quant_type=kind, kv_cache_bit_width=bits, **scales)
    for name in net.nodes[0].input[3:5]:
        codes = rng.integers(0, 256, (1, 2, 40 - tokens, 2 * bits), np.uint8)
        net.feeds[name] = codes.view(dtype) if dtype in (np.int8, np.uint8) else (codes - 128.0).astype(dtype)
    return net


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("kind", ["PER_TENSOR", "PER_CHANNEL"])
@pytest.mark.parametrize("tokens", [1, 5])
def test_a_quantised_cache(tokens, kind, dtype):
    check(quantised_cache(tokens, kind, dtype))


@pytest.mark.parametrize("profile", ["cpu", pytest.param("desktop", marks=pytest.mark.slow), "nvidia"])
def test_one_query_reads_the_bytes_as_they_are(profile):
    net = quantised_cache(1, "PER_CHANNEL", np.int8)
    results, plan = run(engine_for(profile), net)
    assert_matches(results, net.run_onnxruntime())
    assert [layer.place.dtype for layer in plan.layers if layer.rows * layer.cols > 64] == ["int8"] * 2


def test_generic_kernels_read_the_bytes_too():
    net = quantised_cache(1, "PER_CHANNEL", np.int8)
    with held_back("generic"):
        assert_matches(net.run_device(), net.run_onnxruntime())


def test_a_cache_of_8_bit_floats():
    """ONNX Runtime has it only for CUDA, so it gets the rounded keys and values as floats."""
    net, plain = quantised_cache(3, "PER_TENSOR", ml_dtypes.float8_e4m3fn), Net()
    query, *new, past_key, past_value, last = net.feeds.values()
    scales = [numpy_helper.to_array(x) for x in net.initializers[1:]]
    new = [(x / s).astype(past_key.dtype).astype(np.float32) * s for x, s in zip(new, scales)]
    pasts = [x.astype(np.float32) * s for x, s in zip((past_key, past_value), scales)]
    heads = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, "domain": "com.microsoft"}
    plain.op("GroupQueryAttention", query, *new, *pasts, last, np.int32(40), **heads)
    y, *presents = net.run_numpy()
    assert_matches(
        [y, *(x.astype(np.float32) * s for x, s in zip(presents, scales))], plain.run_onnxruntime()
    )


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"sliding_window_cache": 1}, "needs a local_window_size"),
        ({"sliding_window_cache": 1, "local_window_size": 9}, "9 rows or more, not 5"),
        ({"k_quant_type": "PER_TENSOR"}, "both a quant_type and a scale"),
    ],
)
def test_caches_that_make_no_sense_are_refused(setting, message):
    net = Net()
    add_gqa(net, np.random.default_rng(0), 1, [6], **setting)
    with pytest.raises(ModelError, match=message):
        net.run_numpy()


@pytest.mark.parametrize(("tokens", "total"), [(7, 7), (1, 6)])
def test_sparse_attention_masks_blocks(tokens, total):
    starts, columns = (
        [[0, 1, 3, 5, 8], [0, 1, 3, 6, 9]],
        [[0, 0, 1, 1, 2, 1, 2, 3, -1], [0, 0, 1, 0, 1, 2, 0, 2, 3]],
    )
    hidden = np.zeros((4, 4, 4), np.float32)
    hidden[0::2, 2:, 0] = hidden[1::2, 3, 1] = -np.inf
    bias = hidden.repeat(2, 1).repeat(2, 2)[None, :, total - tokens : total, :total]
    plain = Net()
    add_gqa(plain, np.random.default_rng(0), tokens, [total], 8, attention_bias=bias)
    indices = [Const(x, np.int32) for x in (starts, columns, total)]
    form = {"num_heads": 4, "kv_num_heads": 2, "sparse_block_size": 2, "outputs": 3}
    net = microsoft("SparseAttention", *[*plain.feeds.values()][:5], *indices, np.int32([total]), **form)
    assert_matches(*(specified(x, [total], [tokens]) for x in (net.run_numpy(), plain.run_onnxruntime())))
