import json

import numpy as np
import onnx.parser
import pytest

from clinfer.engine.model import Model
from clinfer.tools.bench.held_runs import HeldRuns, without_stamps
from clinfer.tools.bench.timing import Effort, bench
from clinfer.tools.shared.setup import Setup
from tests.support.cached import Site
from tests.support.commands import clinfer
from tests.support.graphs import Const, Net
from tests.support.instrumented import Command, fits_terminal, named, plant, save, three_convolutions
from tests.support.vendors import give_quirks


@pytest.fixture
def cli():
    return Command()


@pytest.fixture
def files(tmp_path):
    return save(three_convolutions(), tmp_path)


def several_plans():
    net = Net()
    noisy = net.op("Add", net.op("Tanh", np.ones((4, 8), np.float32)), net.op("RandomUniform", shape=[4, 8]))
    net.op("MatMul", net.op("Relu", noisy), Const(np.eye(8, dtype=np.float32)))
    return named(net)


def test_a_comparison_has_a_row_for_each_variant_and_a_trace(cli, files, tmp_path):
    trace = tmp_path / "trace.json"
    status, report = cli.json("bench", *files, "--mem", "all", "--runs", 12, "--profile", "--trace", trace)
    assert status == 0 and [row["mem"] for row in report["results"]] == ["buffer", "image"]
    events = json.loads(trace.read_text())["traceEvents"]
    for process, row in enumerate(report["results"], 1):
        assert row["runs"] == 12 and row["agrees"] and row["warm_start_ms"] > 0
        assert 0 < row["min_ms"] <= row["median_ms"] <= row["p90_ms"] <= row["p99_ms"]
        assert sum(layer["ms"] for layer in row["layers"]) == pytest.approx(row["device_ms"])
        assert all(layer["ms"] > 0 for layer in row["layers"])
        middle = next(layer for layer in row["layers"] if layer["name"] == "node_conv2_0")
        assert middle["gflops_per_s"] * middle["ms"] * 1e6 == pytest.approx(2 * 8 * 36 * 72)
        spans = [event for event in events if event["pid"] == process and event["ph"] == "X"]
        assert [span["name"] for span in spans] == ["upload", *(x["name"] for x in row["layers"]), "download"]


def test_each_size_and_range_of_dim_gets_a_row(cli, tmp_path):
    flags = ["--dim", "batch=16", "--dim", "batch=128,2:40", "--runs", 6]
    status, report = cli.json("bench", Site(tmp_path).model, *flags)
    assert status == 0 and [row["dims"]["batch"] for row in report["results"]] == ["16", "128", "2:40"]
    assert all(row["runs"] == 6 and row["median_ms"] > 0 for row in report["results"])


def test_inspect_shows_the_range_of_a_plan(cli, tmp_path):
    status, report = cli.json("inspect", Site(tmp_path).model, "--dim", "batch=40")
    ((size,),) = (plan["sizes"] for plan in report["ranges"])
    assert status == 0 and size["name"] == "batch" and size["low"] < 40 < size["high"]


def test_costly_timestamps_are_left_out_of_the_layers(files, monkeypatch):
    """The held runs are real. Their clock is made up: a kernel takes 1 ms, and its event 2 ms more."""
    give_quirks(monkeypatch, costly_events=True)
    run = HeldRuns._run

    def clocked(held, executable, feeds, launch, is_held):
        steps_ms, enqueue_ms = run(held, executable, feeds, launch, is_held)
        assert steps_ms.min() > 0
        busy_ms, events = len(executable.steps), len(steps_ms)
        return np.full(events, (busy_ms + 7 * (not is_held)) / events + 2 * (events > 1)), enqueue_ms

    monkeypatch.setattr(HeldRuns, "_run", clocked)
    setup = Setup(files[0], use_cache=False)
    profile = bench([setup], three_convolutions().feeds, Effort(runs=3, starts=False))[0].profile
    assert [layer.ms for layer in profile.layers] == pytest.approx([x.launches for x in profile.layers])
    assert (profile.device_ms, profile.idle_ms) == pytest.approx((profile.launches, 7))


def test_a_stall_makes_no_layer_time_negative():
    own = without_stamps(np.array([3.0, 3.0, 90.0]), 6.0)
    assert own.min() > 0 and own.sum() == pytest.approx(6)


def test_the_timed_call_is_the_sessions_own_run(files, monkeypatch):
    calls, run = [], Model.run
    monkeypatch.setattr(Model, "run", lambda *given, **how: calls.append(how) or run(*given, **how))
    effort = Effort(runs=7, warmup=0, starts=False)
    (result,) = bench([Setup(files[0])], three_convolutions().feeds, effort)
    assert (result.runs, calls.count({})) == (7, 8)


def test_variants_that_disagree_fail(cli, files, monkeypatch):
    plant(monkeypatch, lambda layer, context: layer.name == "node_conv2_0" and context.mem == "image")
    status, text = cli("bench", *files, "--mem", "all", "--runs", 3, "--no-cache", "--profile")
    assert status == 1 and "DO NOT AGREE" in text and fits_terminal(text)


def test_a_model_of_several_plans_is_timed(cli, tmp_path):
    (row,) = cli.json("bench", *save(several_plans(), tmp_path), "--runs", 3, "--profile")[1]["results"]
    assert row["host_nodes"] == ["node_randomuniform1_0"]
    assert {"Tanh", "MatMul"} <= {op for layer in row["layers"] for op in layer["ops"]}


def test_a_sequence_input_is_made_up(cli, tmp_path):
    text = "g (seq(float[3]) x) => (float[N] y) { y = ConcatFromSequence<axis = 0>(x) }"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}'), tmp_path / "m")
    for command in (["inspect"], ["verify"], ["bench", "--runs", 3]):
        assert cli(*command, tmp_path / "m")[0] == 0, cli.errors


@pytest.mark.slow
def test_a_cold_start_is_timed_on_request(cli, files):
    (row,) = cli.json("bench", *files, "--runs", 3, "--cold")[1]["results"]
    assert row["cold_start_ms"] > 0 and row["warm_start_ms"] > 0


@pytest.mark.parametrize(
    "arguments",
    [["--runs", 0], ["--seconds", "nan"], ["--mem", "tape"], ["--dim", "n=2"], ["--trace", "a/b/c"]],
)
def test_bad_calls_of_bench_are_refused(cli, files, arguments):
    assert cli("bench", files[0], *arguments)[0] == 2


def test_inspect_lists_fused_layers_and_fallbacks_without_compiling(cli, files, monkeypatch):
    monkeypatch.setattr("clinfer.runtime.programs.Programs.prepare", pytest.fail)
    status, report = cli.json("inspect", files[0], "--mem", "image", "--device", "cpu")
    assert (status, report["parameters"], report["operators"]) == (0, 3 * 576, {"Conv": 3, "Relu": 3})
    middle, last = report["layers"][2], report["layers"][-1]
    assert (middle["ops"], middle["shape"], middle["storage"]) == (["Conv", "Relu"], [1, 8, 6, 6], "image")
    assert (middle["flops"], middle["output_bytes"]) == (2 * 288 * 72, 288 * 4)
    assert last["storage"] == "buffer" and "model output" in last["note"]
    text = cli("inspect", "mobilenetv2", "--device", "cpu")[1]
    assert fits_terminal(text) and "Estimate, not a measurement" in text


def test_inspect_names_every_unsupported_operator(cli, files):
    model = onnx.load(files[0])
    model.opset_import.add(domain="acme", version=1)
    for node, op in zip(model.graph.node[1::2], ("Frob", "Twiddle")):
        node.domain, node.op_type = "acme", op
    onnx.save(model, files[0])
    status, report = cli.json("inspect", files[0])
    assert (status, report["runnable"], report["inputs"][0]["shape"]) == (0, False, [1, 8, 6, 6])
    assert report["unsupported"] == ["acme.Frob (opset 1)", "acme.Twiddle (opset 1)"]
    assert "acme.Twiddle" in cli("inspect", files[0])[1]


def test_inspect_shows_host_nodes_and_each_plan(cli, tmp_path):
    status, text = cli("inspect", save(several_plans(), tmp_path)[0])
    assert status == 0 and "On the host: node_randomuniform1_0" in text and "Plan 2 of 2" in text


@pytest.mark.parametrize("command", ["bench", "verify", "inspect", "tune"])
def test_help_has_an_example(cli, command):
    assert f"Example: clinfer {command}" in cli(command, "--help")[1]


def test_against_onnx_runtime(cli, files, monkeypatch):
    line = "bench", *files, "--against", "onnxruntime", "--runs", 6, "--no-cache"
    status, report = cli.json(*line)
    rival = report["results"][0]["against"]
    assert (
        status == 0 and rival["agrees"] and rival["median_ms"] > 0 and rival["provider"].endswith("Provider")
    )
    plant(monkeypatch, lambda layer, _: layer.name == "node_conv2_0", 1.0)
    result = clinfer(*line)
    assert result.status == 1 and "DIFFER" in result.out and "disagrees with onnxruntime" in result.out


def test_named_sizes_are_told_apart():
    assert "[batch, 1, 8, 8]" in clinfer("inspect", "digits").out
