"""Tensors that exceed the limit of one allocation, on a device that is described as having a tiny one."""

import functools
import os
import subprocess
from dataclasses import replace

import numpy as np
import onnx
import onnxruntime
import pytest

import clinfer
from benchmarks.decoder_graphs import Llama, save_decoder
from benchmarks.shape_programs import decoding_steps
from clinfer.engine.model import Model
from clinfer.engine.running.values import on_host
from clinfer.errors import DeviceError
from clinfer.generation.decoder import find_decoder
from clinfer.generation.generator import Generator
from clinfer.generation.sampling import Sampling
from clinfer.plan.plan import part_bytes
from clinfer.runtime import devices
from clinfer.runtime.memory import Memory
from tests.ops import test_experts
from tests.support import kernels
from tests.support.commands import command
from tests.support.graphs import Const, Net, assert_matches, microsoft, single
from tests.support.kernels import assert_close, engine_for

LIMIT = 64 << 10
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


@functools.cache
def small_device(limit=LIMIT, **changes):
    real = devices.choose_device()
    small = replace(real, info=replace(real.info, max_allocation=limit, **changes))
    vars(small)["context"] = real.context
    return small


@pytest.fixture(autouse=True)
def buffers(monkeypatch):
    """The size of each buffer that is made."""
    sizes, make = [], Memory.__init__

    def recorded(memory, handle, capacity):
        sizes.append(handle.size)
        make(memory, handle, capacity)

    monkeypatch.setattr(Memory, "__init__", recorded)
    return sizes


def on_small_device(monkeypatch, *arguments, **changes):
    device = small_device(*arguments, **changes)
    monkeypatch.setattr(devices, "choose_device", lambda wanted=None: device)


def normal(rng, *shape):
    """With outliers."""
    return (rng.standard_normal(shape) * np.where(rng.random(shape) < 0.002, 30, 1)).astype(np.float32)


def weights(rng, *shape, depth=None):
    return Const(normal(rng, *shape) / np.sqrt(depth or shape[-2], dtype=np.float32))


def tied_table(rng, rows):
    net = Net()
    table = net.name(weights(rng, 1001, 50, depth=50))
    ids = np.array([[327, 0, 326, 1000, -1, 653][:rows]])  # some rows lie across two parts
    net.op("Relu", net.op("MatMul", net.op("Gather", table, ids), net.op("Transpose", table)))
    return net


def packed(rng, rows):
    codes, zeros = (Const(rng.integers(0, 256, shape, np.uint8)) for shape in ((1100, 4, 16), (1100, 2)))
    operands = normal(rng, rows, 128), codes, Const(normal(rng, 1100, 4) / 50), zeros
    return microsoft("MatMulNBits", *operands, K=128, N=1100, block_size=32)


def conv(rng, channels, filters, size=3, group=1, side=5):
    depth, x = channels // group, normal(rng, 1, channels, side, side)
    filters_ = weights(rng, filters, depth, size, size, depth=depth * size * size)
    net = single("Conv", x, filters_, Const(normal(rng, filters)), group=group, pads=[1] * 4)
    net.op("Mul", net.nodes[-1].output[0], Const(1 + rng.random((filters, 1, 1), np.float32)))
    return net


def siblings(rng):
    net = Net()
    x = net.name(normal(rng, 1, 64))
    first, second = (net.op("MatMul", x, weights(rng, 64, cols)) for cols in (500, 70))
    net.op("Concat", first, second, axis=1)
    return net


def large_activations(rng):
    net = Net()
    y = net.op("Relu", net.op("MatMul", normal(rng, 1003, 37), weights(rng, 37, 45)))
    net.op("Add", net.op("Softmax", y), net.op("ReduceMax", y, [0]))
    return net


def large_pictures(rng):
    net = Net()
    y = net.op("Conv", normal(rng, 1, 3, 44, 45), weights(rng, 18, 3, 3, 3, depth=27))
    y = net.op("Conv", net.op("Relu", y), weights(rng, 18, 1, 3, 3, depth=9), group=18)
    y = net.op("Conv", y, weights(rng, 24, 18, 1, 1, depth=18))
    y = net.op("Conv", y, weights(rng, 16, 24, 3, 3, depth=216))
    net.op("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2])
    return net


def other_types(rng):
    net = Net()
    is_less = net.op("Less", normal(rng, 70_001).astype(np.float16), Const(0, np.float16))
    whole = net.op("Where", is_less, rng.integers(-9, 9, 70_001), Const(rng.integers(-9, 9, 70_001)))
    net.op("Slice", net.op("Cast", net.op("CumSum", whole, Const(0)), to=3), [3], [69_000])
    return net, is_less, net.nodes[-1].output[0]


def experts(rng, rows):
    first, second = (test_experts.integers(rng, *shape, 4, 32)[0] for shape in ((256, 192), (192, 128)))
    settings = {"k": 2, "block_size": 32, **test_experts.GPT_OSS}
    return microsoft("QMoE", *test_experts.tokens(rng, rows, 192), *first, *second, **settings)


def bytes_(rng, *shape):
    return rng.integers(0, 256, shape, np.uint8)


MODELS = {
    "a tied table": lambda rng: tied_table(rng, 6),
    "4 bits, one row": lambda rng: packed(rng, 1),
    "large activations": large_activations,
    "4 bits": lambda rng: packed(rng, 5),
    "a tied table, one row": lambda rng: tied_table(rng, 1),
    "Gemm": lambda rng: single(
        "Gemm", normal(rng, 3, 70), weights(rng, 601, 70), weights(rng, 1, 601), transB=1
    ),
    "few columns": lambda rng: single("MatMul", normal(rng, 3, 5001), weights(rng, 5001, 9)),
    "one row, few columns": lambda rng: single("MatMul", normal(rng, 1, 5001), weights(rng, 5001, 9)),
    "a batch of weights": lambda rng: single("MatMul", normal(rng, 2, 9, 3, 90), weights(rng, 9, 90, 40)),
    "a fed right side": lambda rng: single("MatMul", normal(rng, 3, 70), normal(rng, 70, 601)),
    "experts": lambda rng: experts(rng, 7),
    "experts, one row": lambda rng: experts(rng, 1),
    "siblings": siblings,
    "many filters": lambda rng: conv(rng, 10, 333),
    "many channels": lambda rng: conv(rng, 501, 10),
    "groups": lambda rng: conv(rng, 120, 240, group=3),
    "depthwise": lambda rng: conv(rng, 1001, 1001, 5, group=1001),
    "Winograd's": lambda rng: conv(rng, 24, 130, side=16),
    "transposed": lambda rng: single("ConvTranspose", normal(rng, 1, 20, 4, 4), weights(rng, 20, 200, 3, 3)),
    "8 bits": lambda rng: single("MatMulInteger", bytes_(rng, 5, 200), Const(bytes_(rng, 200, 700))),
    "8-bit rows": lambda rng: single("MatMulInteger", bytes_(rng, 2000, 40), Const(bytes_(rng, 40, 20))),
    "LSTM": lambda rng: single(
        "LSTM", normal(rng, 3, 2, 9), *(weights(rng, 1, 400, n) for n in (9, 100)), hidden_size=100
    ),
    "attention": lambda rng: single(
        "Attention", *(normal(rng, 1, 2, n, 16) for n in (9, 900, 900)), opset=23
    ),
    "large pictures": large_pictures,
    "other types": other_types,
}
QUICK = list(MODELS)[:3]


@pytest.mark.parametrize(
    ("name", "profile", "mem", "precision"),
    [
        (pytest.param if name in QUICK and way[0] != "desktop" else slow)(name, *way)
        for name in MODELS
        for way in [("cpu", "buffer", "fp32"), ("desktop", "buffer", "fp32"), ("mobile", "image", "fp16")]
    ],
)
def test_a_tensor_may_exceed_one_allocation(buffers, name, profile, mem, precision):
    made = MODELS[name](np.random.default_rng(0))
    net, *outputs = made if isinstance(made, tuple) else [made]
    engine = engine_for(profile, device=small_device(), mem=mem, precision=precision)
    results, _ = kernels.run(engine, net, *outputs)
    expected = net.run_numpy() if "experts" in name else net.run_onnxruntime(*outputs)
    if precision == "fp16" and results[0].dtype.kind == "f":
        assert_close(results, expected, kernels.LIMITS[precision])
    else:
        assert_matches(results, expected, atol=1e-4)
    assert max(buffers) <= LIMIT


def test_one_session_serves_sizes_on_both_sides_of_the_limit(monkeypatch, buffers):
    on_small_device(monkeypatch)
    model = onnx.load_from_string(single("Neg", np.zeros(1, np.float32)).model())
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "length"
    session, step = clinfer.InferenceSession(model.SerializeToString()), part_bytes(LIMIT) // 4
    for length in [9, *(parts * step + more for parts in (1, 2) for more in (0, 1, 16, 17)), 9]:
        for x in normal(np.random.default_rng(length), 4, length):  # repeated runs take a shortcut
            np.testing.assert_array_equal(session.run(None, {"x0": x})[0], -x)
    assert max(buffers) <= LIMIT


def test_copies_on_the_device_cross_parts(buffers):
    stream, whole = engine_for("desktop", device=small_device()).streams[0], np.arange(50_000, dtype=np.int32)
    source, target = on_host(whole), on_host(-whole)
    stream.on_device(source)
    stream.copy(source, stream.on_device(target).memory, 4 * 9_001, 4 * 77, 4 * 40_000)
    target.host = None
    stream.fetch([target])
    np.testing.assert_array_equal(target.host, np.r_[-whole[:9_001], whole[77:40_077], -whole[49_001:]])


@pytest.mark.parametrize("style", [slow("builder"), slow("concat")])
def test_a_cache_of_keys_and_values_grows_past_the_limit(monkeypatch, buffers, tmp_path, style):
    path = save_decoder(tmp_path / "model.onnx", Llama(1, 64, 4, 2, 48, 96, 700, 512), style)
    prompt, expected, token = list(range(160)), [], None  # a part holds 170.3 tokens
    steps = decoding_steps(onnxruntime.InferenceSession(path), prompt)
    for _ in range(200):
        expected.append(token := int(steps.send(token).argmax()))
    on_small_device(monkeypatch)
    with Model(path) as model:
        generator = Generator(model, find_decoder(model.outline))
        assert list(generator.generate(prompt, Sampling(), 200)) == expected
    assert max(buffers) <= LIMIT


@pytest.mark.slow
def test_a_first_answer_reads_an_input_in_parts(monkeypatch, tmp_path):
    """Attention with many scores has its final kernel even in a generic plan."""
    on_small_device(monkeypatch)
    monkeypatch.setenv("CLINFER_BACKGROUND", "1")
    rng = np.random.default_rng(0)
    net = single("Attention", *(normal(rng, 1, 1, n, 16) for n in (40, 1800, 1800)), opset=23)
    assert_matches(net.run_device(cache_dir=tmp_path), net.run_onnxruntime(), atol=1e-4)


def test_plans_for_one_limit_do_not_serve_another(monkeypatch, buffers):
    net = single("Neg", normal(np.random.default_rng(0), 40_000))
    for limit in (4 * LIMIT, LIMIT, LIMIT * 3 // 2):
        on_small_device(monkeypatch, limit)
        buffers.clear()
        np.testing.assert_array_equal(net.run_device()[0], -net.feeds["x0"])
        assert max(buffers) <= limit


@pytest.mark.parametrize("is_one_plan", [True, False])
def test_a_model_that_does_not_fit_is_refused_before_any_upload(monkeypatch, buffers, is_one_plan):
    on_small_device(monkeypatch, global_memory=1 << 20)
    net, rng = Net(), np.random.default_rng(0)
    y = net.op("MatMul", normal(rng, 2, 400), weights(rng, 400, 400))
    if not is_one_plan:
        y = net.op(
            "Compress", y, net.op("Less", net.op("ReduceMax", y, [1], keepdims=0), Const(9, "f4")), axis=0
        )
    net.op("MatMul", y, weights(rng, 400, 400))
    with pytest.raises(DeviceError, match=r"needs .*1\.\d MiB.* has 1\.0 MiB; try --precision fp16"):
        net.run_device()
    assert not buffers


@pytest.mark.slow
@pytest.mark.parametrize("op", ["Gather", "MatMul", "Conv", "MatMulNBits"])
def test_a_weight_of_400_mb_runs_where_pocl_has_a_gigabyte(tmp_path, op):
    if not devices.choose_device().info.quirks.runs_on_host_threads:
        pytest.skip("needs PoCL")
    rng, shape = np.random.default_rng(0), (50_000, 2000)
    codes, x = np.frombuffer(rng.bytes(100_000_000), np.int8), normal(rng, 3, 2000)
    if op == "MatMulNBits":
        stored = Const(np.concatenate([codes + n for n in range(4)]).view(np.uint8).reshape(50_000, 125, 64))
        scales = Const(normal(rng, 50_000, 125) / 500)
        net = microsoft(op, normal(rng, 3, 16_000), stored, scales, K=16_000, N=50_000, block_size=128)
    else:
        table = codes.reshape(shape) / np.float32(4096)
        operands = {
            "Gather": (Const(table), np.array([0, 33_554, 49_999])),
            "MatMul": (x, Const(table.reshape(shape[::-1]))),
            "Conv": (x[..., None, None], Const(table[..., None, None])),
        }
        net = single(op, *operands[op])
    (model := tmp_path / "m.onnx").write_bytes(net.model())
    np.save(fed := tmp_path / "x.npy", *net.feeds.values())
    line = command("run", model, fed, "-o", tmp_path / "y.npy", "--no-cache")
    subprocess.run(line, env={**os.environ, "POCL_MEMORY_LIMIT": "1"}, check=True)
    assert_matches([np.load(tmp_path / "y.npy")], net.run_onnxruntime(), atol=2e-4)
