"""ONNX Runtime's attention operators, against its CPU provider or, where that lacks a form, NumPy."""

import numpy as np
import onnx
import pytest

from clinfer.errors import InputError, ModelError, UnsupportedError
from clinfer.passes import optimise
from tests.support.free_graphs import with_free_axes
from tests.support.graphs import (
    Const,
    assert_matches,
    check,
    check_device,
    microsoft,
    random_array,
    run_onnxruntime,
)
from tests.support.kernels import network_of, normal
from tests.support.numpy_target import on_numpy

BATCH, TOKENS, HEADS, SIZE = 2, 5, 3, 4
WIDTH = HEADS * SIZE
MASKS = [None, "lengths", "ends and starts", "with offsets", "keys", "pairs"]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def mask_of(rng, form, keys, batch=BATCH, tokens=TOKENS):
    lengths, offsets = rng.integers(2, keys + 1, batch), np.arange(batch + 1)
    forms = {
        "lengths": lengths,
        "ends and starts": np.r_[lengths, np.arange(batch) % 2],
        "with offsets": np.r_[lengths, offsets * tokens, offsets * keys],
        "keys": rng.integers(0, 2, (batch, keys)) | (np.arange(keys) == 0),
        "pairs": rng.integers(0, 2, (batch, tokens, keys)) | (np.arange(keys) == 0),
        "one for all keys": np.ones((batch, 1)),
    }
    return None if form is None else forms[form].astype(np.int32)


def projection(rng, columns=3 * WIDTH):
    return normal(rng, BATCH, TOKENS, 8), Const(normal(rng, 8, columns) / 3), Const(normal(rng, columns))


def attention(*operands, **attributes):
    return microsoft("Attention", *operands, num_heads=HEADS, **attributes)


def multi_head(*operands, **attributes):
    return microsoft("MultiHeadAttention", *operands, num_heads=HEADS, **attributes)


def in_heads(x):
    return x.reshape(*x.shape[:2], HEADS, -1).swapaxes(1, 2)


@pytest.mark.parametrize("form", [*MASKS, "one for all keys"])
@pytest.mark.parametrize("past", [None, 0, 3])
@pytest.mark.parametrize("unidirectional", [0, 1])
def test_attention(rng, form, past, unidirectional):
    state = None if past is None else normal(rng, 2, BATCH, HEADS, past, SIZE)
    mask = mask_of(rng, form, TOKENS + (past or 0))
    check(attention(*projection(rng), mask, state, outputs=2, unidirectional=unidirectional))


@pytest.mark.parametrize("lead", [(BATCH, HEADS), (1, HEADS), (BATCH, 1), (1, 1)])
def test_attention_with_a_bias_a_scale_a_mild_filter_and_wider_values(rng, lead):
    sizes = [WIDTH, WIDTH, 2 * WIDTH]
    extra = mask_of(rng, "keys", TOKENS), None, normal(rng, *lead, TOKENS, TOKENS)
    settings = {"qkv_hidden_sizes": sizes, "scale": 0.3, "mask_filter_value": -2.0}
    check(attention(*projection(rng, sum(sizes)), *extra, **settings))


def test_attention_with_no_bias(rng):
    x, weights, _ = projection(rng)
    expected = attention(x, weights, np.zeros(3 * WIDTH, np.float32)).run_onnxruntime()
    assert_matches(attention(x, weights).run_numpy(), expected)


def test_a_square_mask_is_read_from_the_row_after_the_past(rng):
    operands, past = projection(rng), normal(rng, 2, BATCH, HEADS, 2, SIZE)
    mask = mask_of(rng, "pairs", 9, tokens=9)
    expected = attention(*operands, mask[:, 2:7, :7].copy(), past, outputs=2).run_onnxruntime()
    assert_matches(attention(*operands, mask[:, None], past, outputs=2).run_numpy(), expected)


@pytest.mark.parametrize("turned", [None, 4])
@pytest.mark.parametrize("length", [0, 3])
def test_attention_with_rotation(rng, turned, length):
    x, weights, bias = projection(rng, 6 * WIDTH)
    past = normal(rng, 2, BATCH, HEADS, length, 2 * SIZE)
    q, k, v = np.split(x @ weights.array + bias.array, 3, axis=2)
    half = (turned or 2 * SIZE) // 2
    turns = np.exp(1j * np.outer(length + np.arange(TOKENS), 10000 ** (-np.arange(half) / half)))
    for heads in map(in_heads, (q, k)):
        pairs = (heads[..., :half] + 1j * heads[..., half : 2 * half]) * turns
        heads[..., :half], heads[..., half : 2 * half] = pairs.real, pairs.imag
    y, *present = multi_head(q, k, v, None, None, None, *past, outputs=3).run_onnxruntime()
    net = attention(x, weights, bias, None, past, outputs=2, do_rotary=1, rotary_embedding_dim=turned)
    assert_matches(net.run_numpy(), [y, np.stack(present)])


def test_attention_writes_into_a_shared_buffer(rng):
    operands, buffer = projection(rng), normal(rng, 2, BATCH, HEADS, 10, SIZE)
    y, used = attention(*operands, None, buffer[..., :3, :], outputs=2, unidirectional=1).run_onnxruntime()
    buffer[..., 3:, :] = np.nan
    settings = {"outputs": 2, "unidirectional": 1, "past_present_share_buffer": 1}
    net = attention(*operands, None, buffer, None, np.array([3], np.int32), **settings)
    run = on_numpy(net.model())[1]
    assert_matches(run(net.feeds), [y, np.concatenate([used, buffer[..., 8:, :]], 3)])
    with pytest.raises(ModelError, match="tokens 6 to 11 do not fit a past state of 10"):
        run(net.feeds | {"x2": np.array([6], np.int32)})


@pytest.mark.parametrize("form", ["lengths", "keys", None])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
@pytest.mark.parametrize("columns", [(), (3 * WIDTH,)])
def test_quantized_attention(rng, form, dtype, columns):
    x = random_array(rng, (BATCH, TOKENS, 8), np.uint8)
    weights, zero = (Const(random_array(rng, shape, dtype) // 2) for shape in [(8, 3 * WIDTH), columns])
    scales = np.float32(0.01), Const(rng.uniform(0.004, 0.008, columns), np.float32)
    rest = [mask_of(rng, form, TOKENS + 2), np.uint8(120), zero, normal(rng, 2, BATCH, HEADS, 2, SIZE)]
    settings = {"outputs": 2, "scale": 0.2, "unidirectional": 1, "mask_filter_value": -3.0} if form else {}
    operands = x, weights, normal(rng, 3 * WIDTH), *scales, *(rest if form else [])
    check(microsoft("QAttention", *operands, num_heads=HEADS, **settings))


@pytest.mark.parametrize("form", MASKS[:2] + MASKS[3:])
@pytest.mark.parametrize("past", [None, 3])
@pytest.mark.parametrize(
    ("tokens", "keys", "unidirectional"), [(5, 5, 0), (5, 5, 1), (1, 1, 1), (3, 6, 0), (1, 4, 1)]
)
def test_multi_head_attention(rng, form, past, tokens, keys, unidirectional):
    q, k, v = (normal(rng, BATCH, count, WIDTH) for count in (tokens, keys, keys))
    total = keys + (past or 0)
    state = normal(rng, 2, BATCH, HEADS, past, SIZE) if past else []
    mask = mask_of(rng, form if total > 1 else None, max(total, 2), tokens=tokens)
    extra = Const(normal(rng, 3 * WIDTH)), mask, normal(rng, 1, HEADS, tokens, total), *state
    net = multi_head(
        q, k, v, *extra, outputs=4, unidirectional=unidirectional, scale=0.4, mask_filter_value=-3.0
    )
    model = onnx.load_from_string(net.model())
    model.graph.output[3].type.tensor_type.elem_type = onnx.TensorProto.FLOAT  # ONNX Runtime cannot infer it
    assert_matches(net.run_numpy(), run_onnxruntime(model.SerializeToString(), net.feeds))


@pytest.mark.parametrize("has_bias", [False, True])
def test_keys_in_heads_and_wider_values(rng, has_bias):
    q, k, v = normal(rng, BATCH, 3, WIDTH), normal(rng, BATCH, 6, WIDTH), normal(rng, BATCH, 6, 2 * WIDTH)
    check(multi_head(q, k, v, normal(rng, 4 * WIDTH) if has_bias else None))
    check(multi_head(q, in_heads(k), in_heads(v[..., :WIDTH]), normal(rng, 3 * WIDTH) if has_bias else None))


@pytest.mark.parametrize("has_bias", [False, True])
def test_packed_projections(rng, has_bias):
    q, k, v = parts = normal(rng, 3, BATCH, TOKENS, WIDTH)
    packed = np.stack([x.reshape(BATCH, TOKENS, HEADS, SIZE) for x in parts], 3)
    bias = normal(rng, 3 * WIDTH) if has_bias else None
    expected = multi_head(q, k, v, bias).run_onnxruntime()
    assert_matches(multi_head(packed, None, None, bias).run_numpy(), expected)
    assert_matches(multi_head(q, packed[:, :, :, 1:], None, bias).run_numpy(), expected)


def test_beams_read_each_others_past_from_a_shared_buffer(rng):
    (q, k, v), buffers = normal(rng, 3, 4, 1, WIDTH), normal(rng, 2, 4, HEADS, 7, SIZE)
    sources = rng.integers(0, 2, (2, 2, 7), np.int32)
    rows = (sources + [[[0]], [[2]]]).reshape(1, 4, 1, 7, 1)
    followed = np.take_along_axis(buffers, rows, 1)[..., :4, :]
    y = multi_head(q, k, v, None, None, None, *followed, outputs=3).run_onnxruntime()[0]
    net = multi_head(q, k, v, None, None, None, *buffers.copy(), np.array([4], np.int32), sources, outputs=3)
    buffers[..., 4:5, :] = in_heads(k), in_heads(v)
    assert_matches(on_numpy(net.model())[1](net.feeds), [y, *buffers])


def usual_form(rng, op, dtype=np.float32, past=0):
    """A net, and the names of each input's free axes."""
    mask, axes = mask_of(rng, "keys", TOKENS + past), [("batch", "tokens")]
    state = normal(rng, 2, BATCH, HEADS, past, SIZE).astype(dtype)
    settings = {"outputs": 1 + (1 if op == "Attention" else 2) * bool(past), "unidirectional": int(past > 0)}
    if op == "Attention":
        x, *weights = projection(rng)
        weights = [Const(w.array, dtype) for w in weights]
        net = attention(x.astype(dtype), *weights, mask, state if past else None, **settings)
        axes += [("batch", "keys"), (None, "batch", None, "past")]
    else:
        qkv, bias = normal(rng, 3, BATCH, TOKENS, WIDTH).astype(dtype), Const(normal(rng, 3 * WIDTH), dtype)
        net = multi_head(*qkv, bias, mask, None, *(state if past else []), **settings)
        axes = axes * 3 + [("batch", "keys")] + [("batch", None, "past")] * 2
    return net, dict(zip(net.feeds, axes))


@pytest.mark.parametrize("op", ["Attention", "MultiHeadAttention"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
@pytest.mark.parametrize("past", [0, 3])
def test_the_usual_forms_are_one_attention_layer(rng, op, dtype, past):
    net, _ = usual_form(rng, op, dtype, past)
    check(net, atol=4e-3 if dtype == np.float16 else None)
    kinds = [layer.kind for layer in optimise(network_of(net, ())).layers]
    assert [kind for kind in kinds if kind != "Map"] == ["MatMul"] * (op == "Attention") + ["Attention"]


@pytest.mark.parametrize("op", ["Attention", "MultiHeadAttention"])
def test_one_plan_serves_every_size(rng, op):
    net, axes = usual_form(rng, op, past=3)
    model = with_free_axes(net.model(), axes)
    runner, run = on_numpy(model, passes=True)
    for batch, tokens, past in [(2, 5, 3), (3, 2, 9), (5, 11, 2)]:
        sizes = {"batch": batch, "tokens": tokens, "past": past, "keys": tokens + past}
        feeds = {
            name: normal(
                rng, *(sizes.get(axis, size) for axis, size in zip([*axes[name], *[None] * 4], x.shape))
            )
            if x.dtype.kind == "f"
            else mask_of(rng, "keys", tokens + past, batch)
            for name, x in net.feeds.items()
        }
        assert_matches(run(feeds), run_onnxruntime(model, feeds))
    assert runner.planned == 1


def test_attention_on_the_device(rng):
    check_device(usual_form(rng, "Attention", past=3)[0])


@pytest.mark.slow
@pytest.mark.parametrize("size", [4, 6])  # only the first is one layer
@pytest.mark.parametrize("hidden", [-10000.0, float(np.finfo(np.float32).min)])
def test_a_sequence_that_is_all_padding_stays_finite_in_fp16(rng, size, hidden):
    lengths = np.array([3, 0], np.int32)
    net = attention(*projection(rng, 3 * HEADS * size), lengths, mask_filter_value=hidden)
    (y,), (expected,) = net.run_device(precision="fp16"), net.run_onnxruntime()
    assert np.isfinite(y).all()
    assert_matches([y[0]], [expected[0]], 2e-2, 2e-2)


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("rank", [3, 4])
@pytest.mark.parametrize("turned", [None, 4])
@pytest.mark.parametrize("from_offset", [False, True])
def test_rotary_embedding(rng, interleaved, rank, turned, from_offset):
    x = normal(rng, BATCH, TOKENS, HEADS * 8)
    positions = np.array([3]) if from_offset else rng.integers(0, 9, (BATCH, TOKENS))
    operands = x if rank == 3 else in_heads(x), positions, *normal(rng, 2, 9, (turned or 8) // 2)
    settings = {"interleaved": interleaved, "rotary_embedding_dim": turned, "num_heads": turned and HEADS}
    check(microsoft("RotaryEmbedding", *operands, scale=1.0, is_packed_batching=interleaved, **settings))


def test_what_is_wrong_is_named(rng):
    x, tables = normal(rng, BATCH, TOKENS, WIDTH), normal(rng, 2, 9, 2)
    with pytest.raises(UnsupportedError, match="scale is 2"):
        microsoft("RotaryEmbedding", x, [0], *tables, scale=2.0).run_numpy()
    with pytest.raises(UnsupportedError, match="unidirectional with 2 queries and 5 new keys"):
        multi_head(x[:, :2], x, x, unidirectional=1).run_numpy()
    for first in (5, -1):
        with pytest.raises(InputError, match="out of range"):
            microsoft("RotaryEmbedding", x, np.array([first]), *tables).run_numpy()
    with pytest.raises(ModelError, match="a mask of lengths has shape"):
        multi_head(x, x, x, None, np.ones(3, np.int32)).run_numpy()
    with pytest.raises(ModelError, match="do not split into Q, K and V"):
        attention(*projection(rng, 3 * WIDTH + 1)).run_numpy()
