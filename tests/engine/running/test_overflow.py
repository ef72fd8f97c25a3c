"""Under fp16 a value that overflows is noticed, and its layer kept in fp32, before any answer is given."""

import warnings

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

import clinfer
from clinfer.engine.model import Model
from clinfer.errors import HalfOverflowError, InputError
from clinfer.generation.decoder import find_decoder
from clinfer.generation.generator import Generator
from clinfer.generation.sampling import Sampling
from clinfer.plan.plan import STATE
from tests.support import kernels
from tests.support.decoders import decoder_model, reference_logits
from tests.support.graphs import Const, Net
from tests.support.kernels import engine_for, normal, stored

pytestmark = pytest.mark.filterwarnings("ignore:.*overflows fp16")
EYE = np.eye(8, dtype=np.float32)


def parsed(text):
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {text}')
    model.graph.initializer.append(numpy_helper.from_array(EYE, "eye"))
    for node in model.graph.node:
        node.name = node.output[0]
    return model.SerializeToString()


QUOTIENT = parsed("""g (float[n,8] x) => (float[n,8] y) <float[8] gain = {300,300,300,300,300,300,300,300}> {
    copy = MatMul(x, eye)  scaled = Mul(copy, gain)  large = MatMul(scaled, eye)  y = Div(x, large) }""")


def ramp(rows, largest):
    return np.linspace(1, largest, rows * 8, dtype=np.float32).reshape(rows, 8)


@pytest.mark.parametrize("mem", ["buffer", "image"])
def test_it_is_cured_said_once_and_remembered(tmp_path, mem):
    def open_model():
        return Model(QUOTIENT, mem=mem, precision="fp16", cache_dir=tmp_path)

    with open_model() as model, warnings.catch_warnings(record=True, action="always") as said:
        for largest in (200, 200, 200):  # so that it strikes in a repeated run
            model.run(None, {"x": ramp(3, largest)})
        assert not said and not model.widened.names
        for rows, largest in ((3, 1e3), (5, 1e3), (5, 1e7)):
            np.testing.assert_allclose(model.run(None, {"x": ramp(rows, largest)})[0], 1 / 300, 2e-3)
        assert [str(x.message).split()[:3] for x in said] == [["'copy'", "overflows", "fp16,"]]
    with open_model() as model, warnings.catch_warnings(action="error"):
        np.testing.assert_allclose(model.run(None, {"x": ramp(5, 1e7)})[0], 1 / 300, 2e-3)
        assert model.runner.planned == 0


@pytest.mark.parametrize("profile", ["cpu", "desktop", "nvidia"])
def test_only_finite_values_that_round_to_infinity_count(profile):
    net, x = Net(), np.ones((3, 21), np.float32)
    net.op("MatMul", net.op("Add", stored(net, x), x), Const(np.eye(21, dtype=np.float32)))
    engine = engine_for(profile, precision="fp16")
    executable = engine.replay(engine.compile(kernels.network_of(net, ())))
    for place in range(0, x.size, 5):
        added = np.zeros_like(x)
        added.flat[[place - 1, place - 2, place - 3]] = np.inf, np.nan, -65519.996
        kernels.poison(executable)
        executable.run({"x0": 0 * x, "x1": added})
        added.flat[place] = (65520, -65520, 3e38)[place % 3]
        with pytest.raises(HalfOverflowError):
            executable.run({"x0": 0 * x, "x1": added})


def overflowing_in(net, kind):
    """Only the named node's own results are large."""
    rng, gain = np.random.default_rng(0), Const(6e4, np.float32)
    x = stored(net, normal(rng, 2, 24, 40, 64))
    y = {
        "Conv": lambda: net.op("Conv", x, Const(normal(rng, 64, 24, 3, 3) * 3e3)),
        "depthwise": lambda: net.op("Conv", x, Const(np.full((24, 1, 3, 3), 3e4, "f")), group=24),
        "LayerNormalization": lambda: net.op("LayerNormalization", x, Const(np.full(64, 6e4, "f"))),
        "Attention": lambda: net.op("Mul", net.op("Attention", x, x, x), gain),
    }
    return y[kind]()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Conv", "depthwise", "LayerNormalization", "Attention"])
@pytest.mark.parametrize("profile", ["cpu", "desktop", "mobile", "nvidia"])
def test_each_kind_of_kernel_reports_it(profile, kind):
    net = Net(23)
    net.op("MaxPool", overflowing_in(net, kind), kernel_shape=[2, 2])
    with pytest.raises(HalfOverflowError):
        kernels.run(engine_for(profile, precision="fp16"), net)


def test_a_deep_model_that_overflows_throughout_is_planned_a_few_times():
    net, x = Net(), normal(np.random.default_rng(0), 4, 8) * 1e6
    y = x
    for _ in range(20):
        y = net.op("MatMul", y, Const(EYE[::-1]))
    with Model(net.model(), precision="fp16", use_cache=False) as model:
        np.testing.assert_allclose(model.run(None, net.feeds)[0], x, 1e-6)
        assert model.runner.planned == 5


def test_a_bound_state_advances_once():
    model = parsed(
        "g (float[2,8] s) => (float[2,8] t) { a = MatMul(s, eye) b = Add(a, a) t = MatMul(b, eye) }"
    )
    with clinfer.InferenceSession(model, precision="fp16", use_cache=False) as session:
        state, binding = clinfer.OrtValue.ortvalue_from_numpy(ramp(2, 16), "opencl"), session.io_binding()
        binding.bind_ortvalue_input("s", state)
        binding.bind_ortvalue_output("t", state)
        for _ in range(20):
            session.run_with_iobinding(binding)
        np.testing.assert_array_equal(state.numpy(), ramp(2, 16) * 2**20)


def test_seeded_draws_are_those_of_fp32():
    model = parsed("""g (float[2,8] x) => (float[2,8] y) {
        noise = RandomUniformLike <seed = 1.0> (x)  a = MatMul(x, eye)  b = Mul(a, noise)
        y = MatMul(b, eye) }""")
    half, single = (Model(model, precision=precision, use_cache=False) for precision in ("fp16", "fp32"))
    for largest in (10, 1e6, 10):
        feeds = {"x": ramp(2, largest)}
        np.testing.assert_allclose(half.run(None, feeds)[0], single.run(None, feeds)[0], 2e-3)
    assert half.widened.names


def test_a_bad_index_is_blamed_only_if_it_outlasts_the_cure():
    model = parsed("""g (float[2,8] x) => (float[2,8,8] y) <float step = {1e6}> {
        a = MatMul(x, eye)  b = MatMul(a, eye)  c = Div(b, step)  at = Cast <to = 7> (c)
        y = Gather(eye, at) }""")
    with Model(model, precision="fp16", use_cache=False) as session:
        np.testing.assert_array_equal(session.run(None, {"x": np.full((2, 8), 3e6, "f")})[0][0, 0], EYE[3])
        with pytest.raises(InputError, match="index"):
            session.run(None, {"x": np.full((2, 8), 9e6, "f")})


def test_a_cache_that_overflows_in_the_middle_of_a_text():
    """From the twelfth position on, one element of the values is large. The head scales it back."""
    proto = onnx.load_from_string(decoder_model())
    weights = {x.name: numpy_helper.to_array(x).copy() for x in proto.graph.initializer}
    weights["table"][:, 0] = weights["places"][:, 0] = weights["wq"][0] = weights["wk"][0] = 0
    weights["places"][12:, 0], weights["wv"][0], weights["wv"][0, 1] = 1000, 0, 1000
    weights["head"][0], weights["head"][1] = 0, weights["head"][1] / 4000
    for tensor in proto.graph.initializer:
        tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name], tensor.name))
    with Model(proto.SerializeToString(), precision="fp16") as model:
        generator = Generator(model, find_decoder(model.outline))
        tokens = list(generator.generate([5, 6, 7], Sampling(), 20))
        assert generator.is_in_place and STATE in model.widened.names
    logits = reference_logits(proto.SerializeToString(), [5, 6, 7, *tokens])[0, 2:-1]
    shortfalls = logits.max(1) - logits[range(20), tokens]
    assert (shortfalls <= 3e-3 * np.abs(logits).max(1)).all()
