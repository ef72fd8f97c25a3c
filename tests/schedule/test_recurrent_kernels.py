"""The recurrent kernels against ONNX Runtime: every attribute, and widths that cores or work-groups share."""

from dataclasses import replace

import numpy as np
import pytest

from clinfer.engine.model import Model
from clinfer.errors import InputError
from clinfer.plan import device_info
from tests.ops.test_attention import RECURRENT, random_recurrent
from tests.support import kernels
from tests.support.free_graphs import with_free_axes
from tests.support.graphs import Const, assert_matches, microsoft, run_onnxruntime, single
from tests.support.kernels import STORAGES, assert_close, engine_for, normal
from tests.support.plans import plan_for

# With no tensor cores, NVIDIA's plan is portable code. Its work-groups meet on a CPU's threads too.
PROFILES = {
    "cpu": ("cpu", {}),
    "narrow cpu": ("narrow cpu", {}),
    "desktop": ("desktop", {}),
    "small groups": ("mobile", {"max_work_group": 32, "local_memory": 1024}),
    "teams": (
        "desktop",
        {"vendor": "NVIDIA", "platform": "NVIDIA CUDA", "compute_capability": 60, "compute_units": 8},
    ),
}


def wide(op, size, batch, steps=7, **attributes):
    rng, ways = np.random.default_rng(size), 2 if attributes.get("direction") == "bidirectional" else 1
    rows = RECURRENT[op][0] * size
    weights = [Const(normal(rng, ways, rows, depth) / depth**0.5, np.float32) for depth in (5, size)]
    lengths = rng.integers(1, steps + 1, batch).astype(np.int32)
    operands = (normal(rng, steps, batch, 5), *weights, Const(normal(rng, ways, 2 * rows)), lengths)
    return single(op, *operands, normal(rng, ways, batch, size), outputs=2, hidden_size=size, **attributes)


def check(engine, net, limit):
    results, plan = kernels.run(engine, net)
    assert sum(layer.kind == "Recurrent" for layer in plan.layers) == 1
    assert_close(results, net.run_onnxruntime(), limit)


@pytest.mark.parametrize("profile", ["cpu", "desktop"])
@pytest.mark.parametrize("op", ["LSTM", "GRU", pytest.param("RNN", marks=pytest.mark.slow)])
@pytest.mark.parametrize("seed", [3, *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 24))])
def test_every_attribute(profile, op, seed):
    mem, precision = STORAGES[(seed + len(op)) % 4]
    check(
        engine_for(profile, mem=mem, precision=precision),
        random_recurrent(op, seed),
        kernels.LIMITS[precision],
    )


@pytest.mark.parametrize(("op", "seed"), [("LSTM", 5), ("RNN", 6)])
def test_a_cpu_reads_vectors_of_halves_at_any_address(op, seed):
    check(
        engine_for("cpu", mem="buffer", precision="fp16"), random_recurrent(op, seed), kernels.LIMITS["fp16"]
    )


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize(
    ("op", "size", "batch", "attributes"),
    [
        ("LSTM", 140, 1, {}),
        pytest.param("GRU", 150, 3, {"direction": "reverse"}, marks=pytest.mark.slow),
        pytest.param("LSTM", 256, 11, {"direction": "bidirectional"}, marks=pytest.mark.slow),
        pytest.param("GRU", 67, 33, {"linear_before_reset": 1}, marks=pytest.mark.slow),
        pytest.param("RNN", 1100, 2, {"direction": "bidirectional"}, marks=pytest.mark.slow),
    ],
)
def test_wide_layers(profile, op, size, batch, attributes, monkeypatch):
    check(posing_as(profile, monkeypatch), wide(op, size, batch, **attributes), 1e-5)


def posing_as(profile, monkeypatch):
    engine = engine_for(*PROFILES[profile], tensor_cores=False)
    # A device that only poses as NVIDIA's has its own native functions, and Intel's are coarse.
    real, describe = engine.device.info, device_info.capabilities_of
    natives = real.capabilities.accurate_natives
    monkeypatch.setattr(
        device_info, "capabilities_of", lambda *x: replace(describe(*x), accurate_natives=natives)
    )
    monkeypatch.setattr(device_info, "quirks_of", lambda _, quirks=real.quirks: quirks)
    if profile == "teams" and "PoCL 7" in engine.device.info.platform_version:
        pytest.skip("only NVIDIA gets this plan, and PoCL 7 runs it only with POCL_WORK_GROUP_METHOD=cbs")
    return engine


def quantised_lstm(size, batch, ways, steps=5):
    rng = np.random.default_rng(0)
    weights = [Const(rng.integers(0, 256, (ways, depth, 4 * size)), np.uint8) for depth in (5, size)]
    settings = []
    for depth in (5, size):
        scales = rng.uniform(0.005, 0.02, (ways, 4 * size)) / depth**0.5
        settings += [Const(scales, np.float32), Const(np.full(scales.shape, 125), np.uint8)]
    first = normal(rng, ways, batch, size) / 2
    first[:, -1, 0] = 3  # which coarsens every sample's steps
    operands = (normal(rng, steps, batch, 5), *weights, Const(normal(rng, ways, 8 * size)), None, first)
    form = {"hidden_size": size, "direction": "bidirectional" if ways == 2 else "forward", "outputs": 3}
    return microsoft("DynamicQuantizeLSTM", *operands, None, None, *settings, **form)


def test_a_quantised_lstm_rounds_as_onnx_runtime_does():
    net = quantised_lstm(21, 10, 2)
    assert_close(net.run_numpy(), net.run_onnxruntime(), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize(("size", "batch", "ways"), [(21, 10, 2), (140, 1, 1)])
def test_a_quantised_lstm_is_one_layer(profile, size, batch, ways, monkeypatch):
    check(posing_as(profile, monkeypatch), quantised_lstm(size, batch, ways), 1e-5)


def test_the_plan_does_not_grow_with_the_sequence():
    net, rng = wide("LSTM", 140, 2), np.random.default_rng(0)
    model = with_free_axes(net.model(), {"x0": ["steps"]})
    session, launches = Model(model), set()
    for steps in (7, 8, 300):
        feeds = net.feeds | {"x0": normal(rng, steps, 2, 5), "x1": np.int32([steps, steps // 2])}
        assert_matches(session.run(None, feeds), run_onnxruntime(model, feeds))
        launches.add(len(plan_for(session, feeds).launches))
    assert max(launches) <= 8
    with pytest.raises(InputError, match="a sequence length is out of range"):
        session.run(None, feeds | {"x1": np.int32([301, 1])})
    assert_matches(session.run(None, feeds), run_onnxruntime(model, feeds))
