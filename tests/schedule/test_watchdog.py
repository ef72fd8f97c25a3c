"""On a device with a watchdog, a long layer becomes several launches with the same result."""

import numpy as np
import pytest

from clinfer.schedule import watchdog
from tests.support import kernels
from tests.support.graphs import Const, Net
from tests.support.kernels import assert_close, engine_for, normal


def product(net, rng):
    return net.op("MatMul", normal(rng, 300, 70), Const(normal(rng, 70, 130)))


def rows(net, rng):
    return net.op("Softmax", normal(rng, 700, 50))


def elements(net, rng):
    return net.op("Tanh", normal(rng, 90, 301))


def sequence(net, rng):
    weights = (Const(normal(rng, 2, 48, size) / 4) for size in (5, 16))
    return net.op("GRU", normal(rng, 21, 3, 5), *weights, hidden_size=16, direction="bidirectional")


@pytest.mark.parametrize("build", [product, rows, elements, sequence])
def test_pieces_give_the_whole(build, monkeypatch):
    monkeypatch.setattr(watchdog, "_LONGEST_MS", 1e-3)
    output = build(net := Net(), np.random.default_rng(0))
    plans = []
    for has_watchdog in (False, True):
        results, plan = kernels.run(
            engine_for("desktop", {"has_watchdog": has_watchdog, "compute_units": 2}), net
        )
        assert_close(results, net.run_onnxruntime(output), 1e-5)
        plans.append(plan)
    assert len(plans[1].launches) >= len(plans[0].launches) + 3


def test_a_slow_gpu_gets_no_launch_of_seconds():
    net = Net()
    net.op("MatMul", np.zeros((8192, 4096), np.float32), np.zeros((4096, 4096), np.float32))
    engine = engine_for("mobile", {"has_watchdog": True, "compute_units": 4})
    plan = engine.schedule(kernels.network_of(net, [])).plan
    (index,) = (at for at, layer in enumerate(plan.layers) if layer.kind == "MatMul")
    flops_of_a_launch = plan.layers[index].flops / sum(launch.layer == index for launch in plan.launches)
    assert flops_of_a_launch <= 2e9  # a quarter of a second at 8 GFLOP/s
