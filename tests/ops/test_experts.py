"""MoE and QMoE, against ONNX Runtime where its CPU kernels have the feature, and else their definition."""

import ml_dtypes
import numpy as np
import pytest

from clinfer.errors import ModelError, UnsupportedError
from clinfer.ir.packed import pack_codes
from clinfer.ir.reference import evaluate_network
from clinfer.passes import optimise
from tests.support.graphs import Const, Net, assert_matches, check, microsoft
from tests.support.kernels import LIMITS, assert_close, engine_for, network_of, normal, run, softmax, stored

SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
GPT_OSS = SWIGLU | {"activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}
COUNT = 6


def floats(rng, cols, depth):
    return [Const(normal(rng, COUNT, cols, depth) / depth**0.5), Const(normal(rng, COUNT, cols))]


def integers(rng, cols, depth, bits=4, block=0, wrap=Const):
    """The codes, scales and bias; and the zero points."""
    codes = rng.integers(0, 256, (COUNT, cols, depth * bits // 8), np.uint8)
    blocks = (-(-depth // block),) if block else ()
    scales = normal(rng, COUNT, cols, *blocks) / (depth**0.5 * 2 ** (bits - 2))
    zeros = pack_codes(rng.integers(0, 1 << bits, scales.shape, np.uint8), bits)
    return [wrap(codes), wrap(scales), Const(normal(rng, COUNT, cols))], wrap(zeros)


def tokens(rng, rows, size):
    x = normal(rng, rows, size)
    x[0, 1] = 30
    return x, normal(rng, rows, COUNT)


def by_definition(x, shares, first, second, activation):
    """Every expert on every token, in float64."""
    hidden = activation(np.einsum("td,ecd->tec", x.astype(float), first))
    return [np.einsum("te,tec,edc->td", shares, hidden, second).astype(np.float32)]


def top_shares(logits, k):
    return softmax(np.where(logits >= np.sort(logits)[:, -k, None], logits, -np.inf))


def gelu(v):
    return v / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (v + 0.044715 * v**3)))


def silu(v):
    return v / (1 + np.exp(-v))


@pytest.mark.parametrize("rows", [1, 7])
@pytest.mark.parametrize("activation", ["relu", "gelu", "silu", "identity", "swiglu"])
def test_float_experts(activation, rows):
    rng, is_gated = np.random.default_rng(rows), activation == "swiglu"
    form = GPT_OSS if is_gated else {"activation_type": activation}
    x, logits = tokens(rng, rows, 10)
    logits[-1] = logits[-1].round()  # ties
    weights = [*floats(rng, 14 * (1 + is_gated), 10), *floats(rng, 10, 14)]
    check(microsoft("MoE", x[None], logits, *weights, k=3, **form))


@pytest.mark.parametrize("wrap", [Const, np.asarray])
@pytest.mark.parametrize(
    ("bits", "block", "has_zeros"), [(4, 32, 0), (4, 16, 1), (4, 0, 1), (8, 0, 0), (2, 32, 1)]
)
def test_quantised_experts(bits, block, has_zeros, wrap):
    rng = np.random.default_rng(bits)
    (first, zeros1), (second, zeros2) = (integers(rng, *x, bits, block, wrap) for x in ((64, 96), (96, 32)))
    zeros = [None] * 3 + [zeros1, zeros2] if has_zeros else []
    form = GPT_OSS | {"expert_weight_bits": bits, "block_size": block or None}
    check(microsoft("QMoE", *tokens(rng, 5, 96), *first, *second, *zeros, k=2, **form), atol=1e-4)


@pytest.mark.parametrize("normalizes", [None, 1])
@pytest.mark.parametrize("has_weights", [False, True])
def test_the_shares_of_quantised_experts(has_weights, normalizes):
    rng = np.random.default_rng(0)
    weights = [*integers(rng, 64, 32)[0], *integers(rng, 32, 32)[0]]
    weights += [None] * 6 + [rng.random((1, COUNT), np.float32)] if has_weights else []
    form = SWIGLU | {"normalize_routing_weights": normalizes}
    check(microsoft("QMoE", *tokens(rng, 1, 32), *weights, k=3, **form), atol=1e-4)


def test_gates_that_lie_apart():
    rng = np.random.default_rng(0)
    (x, logits), first, second = tokens(rng, 5, 8), normal(rng, COUNT, 12, 8), normal(rng, COUNT, 8, 6)
    expected = by_definition(x, top_shares(logits, 2), first, second, lambda h: silu(h[..., :6]) * h[..., 6:])
    joined = microsoft(
        "MoE", x, logits, Const(first), None, Const(second), k=2, **SWIGLU | {"swiglu_fusion": 2}
    )
    assert_matches(joined.run_numpy(), expected, atol=1e-4)
    form = SWIGLU | {"activation_type": "geglu", "swiglu_fusion": 2}
    geglu = microsoft("MoE", x, logits, Const(first), None, Const(second), k=2, **form)
    gated = by_definition(x, top_shares(logits, 2), first, second, lambda h: gelu(h[..., :6]) * h[..., 6:])
    assert_matches(geglu.run_numpy(), gated, atol=1e-4)
    weights = [Const(first[:, :6]), None, Const(second), None, Const(first[:, 6:])]
    apart = microsoft("MoE", x, logits, *weights, k=2, activation_type="silu", normalize_routing_weights=1)
    assert_matches(apart.run_numpy(), expected, atol=1e-4)


@pytest.mark.slow
def test_sparse_mixer():
    """Each expert's softmax takes only the logits within 2% of its own, less those chosen before."""
    logits = np.float32([[4, 3.95, 1, 3.9, 0, -1], [-1, 0, 5, 2, 1, 0]])
    shares = np.zeros((2, COUNT), np.float32)
    shares[0, :2], shares[1, 2:4] = 1 / (1 + np.exp(-0.05)), 1
    nothing = Const(np.zeros((COUNT, COUNT, COUNT), np.float32))
    marks = Const(np.eye(COUNT, dtype=np.float32))
    net = microsoft("MoE", logits, logits, nothing, None, nothing, marks, k=2, use_sparse_mixer=1)
    assert_matches(net.run_numpy(), [shares])
    assert_matches(run(engine_for("desktop"), net)[0], [shares])


@pytest.mark.parametrize("kind", ["fp4", "nvfp4", "int"])
def test_weights_that_only_cuda_reads(kind):
    """4-bit floats, with two columns in a byte; and 3-bit integers."""
    rng, block = np.random.default_rng(0), 16 if kind == "nvfp4" else 32
    (x, logits), inputs, plain, factors = tokens(rng, 3, 64), [], [], []
    for cols, depth in ((64, 64), (64, 32)):
        codes = rng.integers(0, 8 if kind == "int" else 16, (COUNT, cols, depth), np.uint8)
        scales = np.exp2(rng.integers(-6, -3, (COUNT, cols, depth // block))).astype(np.float32)
        steps = scales.repeat(block, 2)
        if kind == "int":
            bits = np.unpackbits(codes[..., None], 3, count=3, bitorder="little").reshape(COUNT, cols, -1)
            inputs += [Const(np.packbits(bits, 2, bitorder="little")), Const(scales), None]
            plain.append((codes - 4.0) * steps)
            continue
        factors.append(Const(1 + rng.random(COUNT, np.float32)))
        stored_as = ml_dtypes.float8_e8m0fnu if kind == "fp4" else ml_dtypes.float8_e4m3fn
        inputs += [Const(pack_codes(codes.swapaxes(1, 2), 4)), Const(scales, stored_as), None]
        plain.append(
            codes.view(ml_dtypes.float4_e2m1fn).astype(float) * steps * factors[-1].array[:, None, None]
        )
    form = SWIGLU | {"quant_type": kind, "block_size": block, "expert_weight_bits": 3 if kind == "int" else 4}
    net = microsoft("QMoE", x, logits, *inputs, *[None] * 7, *factors, k=2, **form)
    expected = by_definition(x, top_shares(logits, 2), *plain, lambda h: silu(h[..., ::2]) * h[..., 1::2])
    assert_matches(net.run_numpy(), expected, atol=1e-4)


def test_refusals():
    rng = np.random.default_rng(0)
    given, first, second = tokens(rng, 2, 96), integers(rng, 64, 96)[0], integers(rng, 96, 32)[0]
    transposed = [Const(first[0].array.reshape(COUNT, 96, 32)), *first[1:]]
    for weights, form in ((transposed, {}), (first, {"weights_prepacked": 1})):
        with pytest.raises(UnsupportedError, match=r"CUDA's own layout.*qmoe_weights_prepacked=0"):
            microsoft("QMoE", *given, *weights, *second, **SWIGLU, **form).run_numpy()
    with pytest.raises(ModelError, match="cannot choose 7 of 6"):
        microsoft("QMoE", *given, *first, *second, k=7, **SWIGLU).run_numpy()


def kernel_cases():
    for profile in ("cpu", "narrow cpu", "desktop", "mobile", "nvidia"):
        for form in ("packed", "float", "bytes", "2 bits"):
            for mem, precision in (("buffer", "fp32"), ("image", "fp16"), ("buffer", "fp16")):
                is_quick = profile in ("cpu", "nvidia") and (form, precision) == ("packed", "fp32")
                yield pytest.param(profile, form, mem, precision, marks=() if is_quick else pytest.mark.slow)


@pytest.mark.parametrize("rows", [1, 530])
@pytest.mark.parametrize(("profile", "form", "mem", "precision"), [*kernel_cases()])
def test_kernels(profile, form, mem, precision, rows):
    rng, net = np.random.default_rng(0), Net()
    x, logits = tokens(rng, rows, 208)
    logits[:, 0] -= 9  # an expert with no token, and one with most
    logits[:, 1] += 2
    if form == "float":
        op, weights, settings = "MoE", [*floats(rng, 2 * 37, 208), *floats(rng, 208, 37)], {}
    else:
        bits, block = {"packed": (4, 16), "bytes": (8, 0), "2 bits": (2, 16)}[form]
        (first, zeros1), (second, zeros2) = (integers(rng, *x, bits, block) for x in ((160, 208), (208, 80)))
        op, weights = "QMoE", [*first, *second, *[None, None, None, zeros1, zeros2] * (bits < 8)]
        settings = {"expert_weight_bits": bits, "block_size": block or None}
    x = x if precision == "fp32" else stored(net, x)
    y = net.op(op, x, logits, *weights, domain="com.microsoft", k=3, **GPT_OSS, **settings)
    results, expected = (
        run(engine_for(profile, mem=mem, precision=precision), net, y)[0],
        net.run_numpy(y),
    )
    assert_close(results, expected, LIMITS[precision])
    if precision == "fp32":
        assert_matches(results, expected, atol=1e-4)


def test_a_model_that_chooses_its_own_experts_waits_for_few_layers():
    """As the builder spells LFM2's router."""
    rng, net = np.random.default_rng(0), Net()
    x, logits = tokens(rng, 1, 8)
    scores = net.op("Sigmoid", logits)
    _, chosen = net.op("TopK", net.op("Add", scores, Const(normal(rng, COUNT))), [3], outputs=2)
    picked = net.op("GatherElements", scores, chosen, axis=1)
    background = Const(np.full((1, COUNT), -1e4, np.float32))
    routed = net.op("ScatterElements", background, chosen, net.op("Log", picked), axis=1)
    mixed = net.op(
        "MoE", x, routed, *floats(rng, 8, 8), *floats(rng, 8, 4), domain="com.microsoft", k=3, **SWIGLU
    )
    y = net.op("Mul", mixed, net.op("ReduceSum", picked, [1]))
    network = optimise(network_of(net, [y]))
    assert sorted(layer.kind for layer in network.layers) == ["Experts", "Experts", "Map", "Route", "Route"]
    assert_matches([evaluate_network(network, net.feeds)[y]], net.run_onnxruntime(y))
