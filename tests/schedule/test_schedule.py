"""Memory planning, storage fallback, precision, and plans for small devices."""

from dataclasses import asdict

import numpy as np
import pyopencl as cl
import pytest

import clinfer
from clinfer.engine import builtin
from clinfer.engine.model import Model
from clinfer.errors import DeviceError, HalfOverflowError, UnsupportedError
from clinfer.loader import load_graph
from clinfer.ops.lowering import lower
from clinfer.runtime.drivers.eventless import EventlessLaunches
from clinfer.schedule.matmul_choice import candidates
from tests.passes.test_passes import random_net
from tests.schedule.test_row_kernels import add_attention
from tests.support import kernels
from tests.support.graphs import Const, Net, run_onnxruntime
from tests.support.kernels import assert_close, convolve, engine_for, network_of, normal


def lowered(name, batch=1):
    graph = load_graph(builtin.build(name))
    sizes = {port.name: [s if isinstance(s, int) else 64 for s in port.shape[1:]] for port in graph.inputs}
    specs = {port.name: ((batch, *sizes[port.name]), port.dtype) for port in graph.inputs}
    return lower(graph, specs, [graph.outputs[0].name])


def plan_of(name, profile, batch=1, **options):
    return engine_for(profile, **options).schedule(lowered(name, batch)).plan


def test_tuning_one_layer_changes_no_other():
    engine, network = engine_for("desktop"), lowered("resnet18")
    default = engine.schedule(network)
    for key, problem in default.problems.items():
        engine.tuning = {key: asdict(candidates(problem, engine.info)[-1])}
        layers = zip(default.plan.layers, engine.schedule(network).plan.layers)
        assert {before.problem for before, after in layers if before.kernel != after.kernel} == {key}


@pytest.mark.parametrize("name", ["mobilenetv2", "resnet18", "resnet50", "encoder"])
@pytest.mark.parametrize(("profile", "batch"), [("cpu", 1), ("desktop", 1), ("desktop", 8)])
def test_activations_take_little_more_than_what_is_alive(name, profile, batch):
    plan = plan_of(name, profile, batch)
    assert plan.bytes_of("activations") <= 1.5 * plan.live_bytes
    assert sum(a.role != "weights" for a in plan.allocations) <= 5


def test_images_hold_the_activations():
    plan = plan_of("mobilenetv2", "desktop", mem="image")
    assert {layer.storage for layer in plan.layers if layer.kind == "Conv"} == {"image"}
    assert plan.bytes_of("image") <= 2 * plan.live_bytes


def small_model(seed=0):
    """Every kind of layer that has a tuned kernel."""
    net, rng = Net(), np.random.default_rng(seed)
    y = net.op("Relu", net.op("Conv", normal(rng, 2, 3, 30, 30), Const(normal(rng, 22, 3, 3, 3) / 5)))
    y = net.op("Conv", y, Const(normal(rng, 22, 1, 3, 3) / 3), group=22)
    y = net.op(
        "Conv",
        net.op("MaxPool", y, kernel_shape=[2, 2], strides=[2, 2]),
        Const(normal(rng, 70, 22, 3, 3) / 14),
    )
    y = net.op("MatMul", net.op("Flatten", net.op("GlobalAveragePool", y)), Const(normal(rng, 70, 200) / 8))
    return net, [net.op("Softmax", y), add_attention(net, rng, 1, 2, 9, 9, 8, normal(rng, 9))[0]]


SMALL_DEVICES = {
    "2048-pixel images": ({"image_width": 2048, "image_height": 2048, "max_read_images": 8}, "image"),
    "work-groups of 64": ({"max_work_group": 64}, "buffer"),
    "1 KB of local memory": ({"local_memory": 1024, "max_parameters": 256}, "buffer"),
    "small allocations": ({"max_allocation": 160 << 10}, "buffer"),
    "no images, fp16, int64 or double": (
        {"image_width": 0, "image_height": 0, "has_fp16": False, "has_int64": False, "has_fp64": False},
        "auto",
    ),
}


@pytest.mark.parametrize("device", SMALL_DEVICES)
def test_plans_for_small_devices_are_right_and_within_their_limits(device):
    changes, mem = SMALL_DEVICES[device]
    precision = "fp16" if "fp16" in device else "fp32"
    engine = engine_for("desktop", changes, mem=mem, precision=precision)
    net, outputs = small_model()
    results, plan = kernels.run(engine, net, *outputs)
    assert_close(results, net.run_onnxruntime(*outputs), kernels.LIMITS[precision])
    info = engine.info
    assert all(launch.local_size[0] <= info.max_work_group for launch in plan.launches)
    assert all(a.nbytes <= info.max_allocation for a in plan.allocations)
    assert all(a.width <= info.image_width and a.height <= info.image_height for a in plan.allocations)
    for name in plan.kernels:
        query = cl.kernel_work_group_info.LOCAL_MEM_SIZE
        used = engine.programs.kernel(name).get_work_group_info(query, engine.device.handle)
        assert used <= info.local_memory + 16  # NVIDIA's driver adds a few bytes of its own


def test_only_the_tensor_too_large_for_an_image_falls_back():
    net, outputs = small_model()
    engine = engine_for("desktop", {"image_width": 64, "image_height": 96}, mem="image")
    results, plan = kernels.run(engine, net, *outputs)
    assert_close(results, net.run_onnxruntime(*outputs), 1e-5)
    convs = [layer for layer in plan.layers if layer.kind == "Conv"]
    assert [layer.storage for layer in convs] == ["buffer", "buffer", "image"]
    assert "too large for an image" in convs[0].note


@pytest.mark.parametrize(
    ("changes", "mem", "error", "message"),
    [
        ({"global_memory": 200_000}, "buffer", DeviceError, r"needs 0\.\d MiB, .* has 0\.2 MiB; try"),
        ({"max_parameters": 64}, "buffer", UnsupportedError, "bytes of arguments"),
        ({"image_width": 0}, "image", clinfer.ClinferError, "no images"),
    ],
)
def test_what_a_device_cannot_hold_is_refused(changes, mem, error, message):
    with pytest.raises(error, match=message):
        engine_for("desktop", changes, mem=mem).schedule(network_of(*small_model()))


@pytest.mark.parametrize(("profile", "mem"), [("cpu", "buffer"), ("desktop", "image"), ("nvidia", "buffer")])
@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(n, marks=pytest.mark.slow) for n in range(4, 60))]
)
def test_random_graphs_on_the_device(profile, mem, seed):
    net, outputs = random_net(seed)
    results, _ = kernels.run(engine_for(profile, mem=mem), net, *outputs)
    for result, expected in zip(results, net.run_onnxruntime(*outputs), strict=True):
        np.testing.assert_allclose(result, expected, 1e-3, 1e-4)


@pytest.mark.parametrize("profile", ["cpu", "desktop", "nvidia"])
def test_keep_fp32_cures_an_overflow(profile):
    net, rng = Net(), np.random.default_rng(1)
    x, first, second = (
        normal(rng, 1, 8, 4, 4) * 300,
        normal(rng, 8, 8, 1, 1) * 300,
        normal(rng, 8, 8, 1, 1) / 999,
    )
    net.op("Conv", net.op("Conv", x, Const(first)), Const(second))
    net.nodes[0].name = "large"
    with pytest.raises(HalfOverflowError, match="'large'"):
        kernels.run(engine_for(profile, precision="fp16"), net)
    results, _ = kernels.run(engine_for(profile, precision="fp16", keep_fp32=("large",)), net)
    assert_close(results, [convolve(convolve(x, first), second)], 3e-3)


def test_a_repeated_run_allocates_and_compiles_nothing(monkeypatch):
    net, outputs = small_model()
    session = Model(net.model(*outputs), mem="image")
    session.run(None, net.feeds)
    for name in ("Buffer", "create_image", "Kernel"):
        monkeypatch.setattr(cl, name, None)
    compiled, fresh = session.engine.programs.compiled, small_model(1)[0].feeds
    assert_close(session.run(None, fresh), run_onnxruntime(net.model(*outputs), fresh), 1e-5)
    assert session.engine.programs.compiled == compiled


@pytest.mark.skipif(not EventlessLaunches.available(), reason="the loader's entry point is out of reach")
def test_launches_without_events_give_the_same_result_and_name_a_refused_layer():
    net, outputs = small_model()
    engine = engine_for("desktop")
    executable = engine.replay(engine.compile(network_of(net, outputs)))
    executable.executable._wants_eventless = True
    first = executable.run(net.feeds)
    kernels.poison(executable)
    for name, again in executable.run(net.feeds).items():
        np.testing.assert_array_equal(again, first[name])
    steps = list(executable.steps[:-1])
    steps[1] = (steps[1][0], (7,), (3,))
    executable.executable._eventless = EventlessLaunches(executable.queue, steps)
    with pytest.raises(DeviceError, match=f"{executable.plan.layers[1].name}.*INVALID_WORK_GROUP_SIZE"):
        executable.run(net.feeds)


@pytest.mark.parametrize("profile", ["cpu", "desktop"])
def test_attention_memory_grows_linearly_even_with_an_expanded_mask(profile):
    def activation_bytes(tokens):
        net, rng = Net(), np.random.default_rng(0)
        visible = net.op("Expand", rng.random((1, 1, 1, tokens)) < 0.9, [1, 1, tokens, tokens])
        visible = net.op("And", visible, Const(np.ones((tokens, 1), bool)))
        mask = net.op("Where", visible, Const(0, np.float32), Const(-np.inf, np.float32))
        x = net.name(normal(rng, 1, 2, tokens, 16))
        scores = net.op("Add", net.op("MatMul", x, net.op("Transpose", x, perm=(0, 1, 3, 2))), mask)
        y = net.op("MatMul", net.op("Softmax", scores), x)
        return engine_for(profile).schedule(network_of(net, [y])).plan.working_bytes

    assert activation_bytes(5000) <= 10 * activation_bytes(500)
