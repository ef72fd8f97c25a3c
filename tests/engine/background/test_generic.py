"""Generic kernels are as right as the final ones, which may take over at any run."""

import gc
import itertools
import weakref

import numpy as np
import pytest

from benchmarks.decoder_graphs import save_decoder
from clinfer.engine.model import Model
from clinfer.engine.profile.failed_kernels import save_failed_kernels
from clinfer.errors import InputError
from clinfer.runtime.devices import choose_device
from clinfer.tools.selftest.trials import run_trial, trials_for
from tests.checks.conformance import load_cases, reason, run_case
from tests.generation.test_generation import GREEDY, PROMPT, TINY, assert_greedy, open_generator
from tests.models.test_fault_kinds import KINDS
from tests.ops.test_attention import random_recurrent
from tests.support import hostile, low_bit
from tests.support.free_graphs import free_graph
from tests.support.graphs import (
    ALL_TYPES,
    Const,
    Net,
    assert_matches,
    assert_within,
    random_array,
    run_onnxruntime,
)
from tests.support.kernels import convolve
from tests.support.tiers import held_back, swap

slow = pytest.mark.slow


@pytest.fixture(params=["generic", "generic-gpu"])
def tier(request):
    if request.param == "generic-gpu" and not choose_device().info.is_cpu:
        pytest.skip("the device is a GPU itself")
    with held_back(request.param):
        yield


def on_generic(net, *outputs, **options):
    with Model(net.model(*outputs), **options) as model:
        results = model.run(None, net.feeds)
        assert model.report()["kernels"] == "generic"
    return results


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 6))])
def test_graphs_that_have_broken_other_runtimes(tier, seed):
    for build in KINDS:
        outputs = build(net := Net(), np.random.default_rng(seed)) or ()
        for actual, expected in zip(net.run_device(*outputs), net.run_onnxruntime(*outputs), strict=True):
            assert_within(actual, expected, "fp32")


@pytest.mark.parametrize("first", [0, *(pytest.param(first, marks=slow) for first in range(4, 80, 4))])
def test_random_graphs_at_changing_sizes(tier, first):
    for seed in range(first, first + 4):
        (saved, feeds_at), rng = free_graph(seed), np.random.default_rng(seed)
        with Model(saved) as model:
            for batch, size in ((2, 7), (3, 33), (1, 300 if seed % 2 == 0 else 18)):
                feeds = feeds_at(rng, batch, size)
                assert_within(model.run(None, feeds)[0], run_onnxruntime(saved, feeds)[0], "fp32")
            assert model.kernels != "final"


@pytest.mark.parametrize("dtype", [x for x in ALL_TYPES if x not in (np.bool_, np.float16)])
def test_arithmetic_of_every_type(tier, dtype):
    if dtype is np.float64 and not choose_device().info.has_fp64:
        pytest.skip("the host computes doubles here")
    rng, net = np.random.default_rng(0), Net()
    a, b = random_array(rng, (3, 301), dtype), random_array(rng, (301,), dtype)
    if a.dtype.kind == "f":
        a[0, :4], b[2:6] = [np.nan, np.inf, -np.inf, -0.0], [np.inf, 0, np.nan, 1]
    else:
        a[0, :2], b[:40] = [np.iinfo(dtype).min, np.iinfo(dtype).max], rng.integers(1, 9, 40)
        b[b == 0] = 1
    ops = ["Add", "Sub", "Mul", "Div", "Min", "Max", "Less", "LessOrEqual", "Equal"]
    outputs = [net.op(op, a, b) for op in ops] + [net.op("Abs", a), net.op("Cast", a, to=1)]
    outputs += [net.op("ReduceMax", a, [1])] + ([net.op("Mod", a, b)] if a.dtype.kind != "f" else [])
    assert_matches(on_generic(net, *outputs), net.run_numpy(*outputs), rtol=0, atol=0)


@pytest.mark.parametrize("rows", [1, 7, 250])
def test_products_of_every_kind_of_weight(tier, rows):
    rng, net = np.random.default_rng(rows), Net()
    a = net.name(random_array(rng, (rows, 288)))
    outputs = [
        net.op("MatMul", a, Const(random_array(rng, (288, 37)))),
        net.op("MatMul", net.op("Neg", a), Const(random_array(rng, (288, 64)))),
        net.op("Gemm", a, Const(random_array(rng, (37, 288))), transB=1),
        low_bit.bnb4(net, rng, a, 288, 21),
    ]
    for bits, zeros in itertools.product((2, 4, 8), (None, "packed")):
        outputs.append(low_bit.n_bits(net, rng, a, 288, 35, bits, zeros=zeros))
    for actual, expected in zip(on_generic(net, *outputs), net.run_numpy(*outputs), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5 * np.abs(expected).max())


def test_sums_of_bytes_are_exact(tier):
    rng, net = np.random.default_rng(0), Net()
    x, weight = (
        rng.integers(200, 256, (1, 300, 5, 6), np.uint8),
        rng.integers(-128, -90, (9, 300, 3, 3), np.int8),
    )
    a, b = rng.integers(0, 256, (3, 600), np.uint8), random_array(rng, (600, 37), np.int8)
    outputs = [net.op("MatMulInteger", a, Const(x), None, Const(x[0])) for x in (b, b.view(np.uint8))]
    outputs += [net.op("ConvInteger", x, Const(weight[..., :1, :1]))]
    outputs.append(
        net.op("ConvInteger", x, Const(weight), Const(3, np.uint8), Const(100, np.int8), pads=[1] * 4)
    )
    assert_matches(on_generic(net, *outputs), net.run_numpy(*outputs))


def test_hostile_data_meets_the_standard_for_fp32(tier):
    for seed, kind in enumerate(hostile.KINDS):
        rng, net = np.random.default_rng(seed), Net()
        x, weight = hostile.hostile(rng, kind, (1, 40, 9, 10)), hostile.varied_filters(rng, 21, 40, 3, 3)
        net.op("Conv", x, Const(weight), pads=[1] * 4)
        with np.errstate(all="ignore"):
            exact, sizes = (convolve(f(x), f(weight), pads=(1,) * 4) for f in (np.positive, np.abs))
        hostile.assert_meets_standard(on_generic(net)[0], exact, sizes, kind)


@slow
def test_the_self_test_tries_them_and_a_failure_turns_them_off(tmp_path):
    device = choose_device()
    trial = trials_for(device.info)[0]
    assert run_trial(device, trial).state == "ok"
    save_failed_kernels(tmp_path, device.info, [trial.entry])
    (net := Net()).op("Relu", np.ones(3, np.float32))
    with held_back(), Model(net.model(), cache_dir=tmp_path) as model:
        assert model.run(None, net.feeds)[0].tolist() == [1, 1, 1] and model.kernels == "final"


def test_an_expression_that_is_too_large_is_divided(tier):
    rng, net = np.random.default_rng(0), Net()
    net.op("Concat", *(random_array(rng, (3, 1 + part % 5)) for part in range(30)), axis=1)
    assert_matches(on_generic(net), net.run_onnxruntime(), rtol=0, atol=0)


@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
def test_recurrent_layers_of_a_few_steps(tier, op):
    for seed in range(4):
        net = random_recurrent(op, seed)
        assert_matches(on_generic(net), net.run_onnxruntime())


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.uint8])
def test_sorting_keeps_equal_elements_in_order(tier, dtype):
    net, x = Net(), np.random.default_rng(0).integers(0, 50, (3, 300, 2)).astype(dtype)
    if dtype is np.float32:
        x[0, 5:8, 0] = np.nan, -np.inf, np.inf
    outputs = [name for way in (0, 1) for name in net.op("TopK", x, [70], axis=1, largest=way, outputs=2)]
    assert_matches(on_generic(net, *outputs), net.run_numpy(*outputs), rtol=0, atol=0)


def test_a_bad_index_is_an_error(tier):
    net = Net()
    net.op("Gather", np.ones((5, 3), np.float32), np.array([1] * 300 + [5]))
    with pytest.raises(InputError, match="index"):
        on_generic(net)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 20))])
def test_a_swap_at_a_random_run_frees_the_generic_plan(seed):
    (saved, feeds_at), rng = free_graph(seed), np.random.default_rng(seed)
    is_narrower = seed in (17, 19)  # their final plans serve fewer sizes, so others need a swap
    with held_back(), Model(saved) as model:
        for run in range(2 + (last_generic := rng.integers(3))):
            feeds = feeds_at(rng, 2, 7)
            if is_narrower and run > last_generic:
                model.run(None, feeds)
                swap(model)
            assert_within(model.run(None, feeds)[0], run_onnxruntime(saved, feeds)[0], "fp32")
            assert (model.kernels == "final") == (run > last_generic)
            if run == last_generic:
                blocks = [weakref.ref(x) for plan in model.engine._residents for x in plan.blocks.values()]
                swap(model)
        gc.collect()
        assert blocks and not any(block() for block in blocks)


@pytest.mark.parametrize(
    ("style", "bits", "precision", "mode"),
    [
        ("builder", 4, "fp32", "generic"),
        pytest.param("builder", 4, "fp16", "generic", marks=slow),
        pytest.param("concat", 0, "fp32", "generic", marks=slow),
        pytest.param("attention", 0, "fp16", "generic-gpu", marks=slow),
    ],
)
def test_a_conversation_goes_on_across_a_swap(tmp_path, style, bits, precision, mode):
    path = save_decoder(tmp_path / "model.onnx", TINY, style, bits=bits)
    with held_back(mode):
        model, generator = open_generator(path, precision=precision, disable="megakernel")
        tokens = list(generator.generate(PROMPT, GREEDY, 20))
        assert model.kernels != "final" and generator.is_in_place
        swap(model)
        tokens += generator.generate(PROMPT + tokens, GREEDY, 20)
    held = generator.usage.tokens_reused
    assert model.kernels == "final" and held == len(PROMPT) + 19 and len(set(tokens)) > 5
    assert_greedy(path, PROMPT, tokens, 1e-4 if precision == "fp32" else 3e-2)


@slow
@pytest.mark.parametrize(("mode", "step"), [("generic", 1), ("generic-gpu", 1), ("swapped", 40)])
def test_conformance(mode, step):
    cases = [case for case in load_cases() if case.is_counted and not reason(case.name)][::step]
    verdicts = {case.name: run_case(case, kernels=mode) for case in cases}
    assert len(cases) > 30 and not {name: x for name, x in verdicts.items() if x[0] == "failed"}
