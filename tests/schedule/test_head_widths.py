"""Attention is one layer at every width of a head, and its memory is linear in the tokens."""

from contextlib import nullcontext

import numpy as np
import pytest

from clinfer.engine.model import Model
from clinfer.passes import optimise
from clinfer.plan.options import Options
from clinfer.schedule import query_slices
from clinfer.schedule.generic.layers import schedule_generic
from clinfer.schedule.scheduler import schedule
from tests.schedule.test_row_kernels import add_attention
from tests.schedule.test_tensor_core_choice import HOPPER
from tests.support import kernels
from tests.support.free_graphs import with_free_axes
from tests.support.graphs import Net, assert_matches, run_onnxruntime, single
from tests.support.kernels import LIMITS, assert_close, engine_for, network_of, normal
from tests.support.tiers import held_back
from tests.support.vendors import DEVICES

slow = pytest.mark.slow


@pytest.fixture
def small_slices(monkeypatch):
    monkeypatch.setattr(query_slices, "MOST_SCORES", 1)
    monkeypatch.setattr(query_slices, "FEWEST_QUERIES", 16)


def plain_attention(heads, tokens, size):
    net, x = Net(), np.zeros((1, heads, tokens, size), np.float32)
    q, k, v = (net.op("Tanh", x) for _ in range(3))
    net.op("MatMul", net.op("Softmax", net.op("MatMul", q, net.op("Transpose", k, perm=[0, 1, 3, 2]))), v)
    return optimise(network_of(net, ()))


@pytest.mark.parametrize("size", [6, 40, 160, 256, 512, 130])
@pytest.mark.parametrize("planner", [schedule, schedule_generic])
def test_memory_is_linear_in_the_tokens(planner, size):
    for device in (HOPPER, DEVICES["tgllp"], engine_for("cpu").info):
        plans = [planner(plain_attention(1, n, size), device, Options()).plan for n in (4096, 16384)]
        short, long = (sum(x.nbytes for x in plan.allocations) for plan in plans)
        assert long <= 4.1 * short


@pytest.mark.parametrize(("size", "precision"), [(40, "fp32"), (40, "fp16"), (72, "fp16"), (160, "fp16")])
def test_the_heads_of_diffusion_models_reach_tensor_cores(size, precision):
    plan = schedule(plain_attention(8, 256, size), HOPPER, Options(precision=precision)).plan
    assert [x.kernel for x in plan.layers if x.kind == "Attention"] == ["attention_tensor"]


@pytest.mark.parametrize(
    ("profile", "mem", "precision", "size"),
    [
        ("cpu", "buffer", "fp32", 130),
        ("desktop", "buffer", "fp16", 160),
        *(("nvidia", "buffer", p, size) for p in LIMITS for size in (12, 40, 72, 160, 512)),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("cpu", "buffer", "fp32", 7),
                ("cpu", "buffer", "fp16", 512),
                ("desktop", "buffer", "fp32", 256),
                ("desktop", "image", "fp16", 10),
                ("mobile", "image", "fp32", 134),
                ("mobile", "buffer", "fp16", 1),
            ]
        ),
    ],
)
def test_any_width(profile, mem, precision, size, small_slices):
    net, rng = Net(), np.random.default_rng(size)
    # For the last queries, every key is masked.
    mask = np.where(np.arange(39) > np.arange(43)[:, None], normal(rng, 2, 1, 43, 39), -np.inf)
    y, expected = add_attention(net, rng, 2, 3, 43, 39, size, mask.astype(np.float32), True)
    results, plan = kernels.run(engine_for(profile, mem=mem, precision=precision), net, y)
    assert_close(results, [expected], LIMITS[precision])
    assert [layer.kind for layer in plan.layers].count("Attention") == 1


@pytest.mark.parametrize("tier", ["generic", *(pytest.param(x, marks=slow) for x in ("generic-gpu", ""))])
def test_shared_heads_and_spans_at_many_lengths(tier, small_slices):
    """The operator's own form, with keys that are wider than the values."""
    rng = np.random.default_rng(0)

    def feeds(tokens):
        shapes = (2, 4, tokens, 132), (2, 2, tokens, 132), (2, 2, tokens, 18)
        return {f"x{index}": normal(rng, *shape) for index, shape in enumerate(shapes)}

    net = single("Attention", *feeds(5).values(), is_causal=1, opset=23)
    model = with_free_axes(net.model(), dict.fromkeys(net.feeds, (None, None, "tokens", None)))
    with held_back(tier) if tier else nullcontext(), Model(model) as session:
        for given in map(feeds, (37, 61, 50, 9)):
            assert_matches(session.run(None, given), run_onnxruntime(model, given))
        assert session.runner.planned <= 2
