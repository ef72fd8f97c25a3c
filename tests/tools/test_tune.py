"""Times are made up here, so that each test decides who wins; outputs are the device's own."""

import math
from dataclasses import replace

import numpy as np
import pytest

from clinfer.engine.profile.tunings import load_tunings
from clinfer.schedule import scheduler
from clinfer.tools.bench.profile import Profiler
from clinfer.tools.shared.recording import record_run, step_through
from clinfer.tools.shared.setup import Setup
from clinfer.tools.shared.stopwatch import Samples
from clinfer.tools.tune import candidates, search
from clinfer.tools.tune import tuner as tune
from clinfer.tools.tune.in_model import InModel
from tests.support.graphs import Const, Net, assert_matches, random_array
from tests.support.instrumented import Command, fits_terminal, named, plant, save, three_convolutions
from tests.support.plans import plan_for

NET = three_convolutions()
RECORDS = candidates.Task.records


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """One cache for all, so that the default kernels compile once."""
    return tmp_path_factory.mktemp("tuning")


@pytest.fixture
def setup(folder, monkeypatch):
    for stored in folder.glob("tunings/*"):
        stored.unlink()
    burst = candidates.Candidate.burst

    def candidates_win(trial):
        burst(trial)
        return 1.0 if trial.record else 2.0

    monkeypatch.setattr(candidates.Task, "records", lambda task, engine: im2col_records(task, engine)[:1])
    monkeypatch.setattr(candidates.Candidate, "burst", candidates_win)
    whole_runs_take(monkeypatch, lambda plan: 1.0 if uses_im2col(plan) else 2.0)
    inside_the_model(monkeypatch, lambda key: 1.0)
    return Setup(NET.model(), mem="buffer", cache_dir=folder)


def im2col_records(task, engine):
    return [record for record in RECORDS(task, engine) if record.get("method") == "im2col"]


def uses_im2col(plan):
    return any("im2col" in layer.kernel for layer in plan.layers)


def whole_runs_take(monkeypatch, seconds):
    def timed(calls, *_, **__):
        return [Samples([[seconds(call.__self__.segments[0].executable.plan) / 1000]] * 5) for call in calls]

    monkeypatch.setattr(tune, "time_in_turns", timed)


def inside_the_model(monkeypatch, seconds):
    """Each default takes two seconds there."""

    def timed(model, tasks):
        return [(Samples([[2.0]] * 5), Samples([[seconds(task.key)]] * 5)) for task in tasks]

    monkeypatch.setattr(InModel, "time", timed)


def plan_of_a_new_session(setup):
    session = setup.session()
    assert_matches(session.run(None, NET.feeds), NET.run_onnxruntime())
    return plan_for(session, NET.feeds)


def stored(setup):
    return load_tunings(setup.cache_dir, setup.session().engine.device.info)


def is_candidate(layer, context):
    return layer.kind == "Conv" and bool(context.tuning)


def test_a_winner_is_stored_and_the_next_session_uses_it(setup):
    assert not uses_im2col(plan_of_a_new_session(setup))
    outcome = tune.tune(setup, NET.feeds, 1000)
    assert (outcome.kept, outcome.complete, outcome.default_ms, outcome.tuned_ms) == (True, True, 2, 1)
    assert [winner.uses for winner in outcome.winners] == [3]
    assert uses_im2col(plan_of_a_new_session(setup))
    assert not uses_im2col(plan_of_a_new_session(replace(setup, conv="direct")))


@pytest.mark.parametrize("tuned_before", [False, True])
def test_winners_go_when_the_whole_model_is_slower(setup, monkeypatch, tuned_before):
    if tuned_before:
        assert tune.tune(setup, NET.feeds, 1000).kept
    whole_runs_take(monkeypatch, lambda plan: 3.0 if uses_im2col(plan) else 2.0)
    outcome = tune.tune(setup, NET.feeds, 1000)
    assert outcome.winners and not outcome.kept and outcome.tuned_ms == outcome.default_ms
    assert stored(setup) == {}


def test_a_winner_that_loses_inside_the_model_goes_and_the_others_stay(setup, monkeypatch):
    net = three_convolutions()
    net.op("Conv", "relu5_0", Const(random_array(np.random.default_rng(1), (12, 8, 3, 3))))
    inside_the_model(monkeypatch, lambda key: 2.5 if "x12x" in key else 1.0)
    outcome = tune.tune(replace(setup, model=named(net).model()), net.feeds, 1000)
    (winner,) = outcome.winners
    assert (outcome.kept, outcome.tried, list(stored(setup))) == (True, 2, [winner.key])
    assert (winner.uses, winner.default_ms, winner.chosen_ms) == pytest.approx((3, 2000 / 3, 1000 / 3))


def test_a_candidate_that_leads_only_once_is_no_winner(setup, monkeypatch):
    times = iter([1.0, 2.0])
    inside_the_model(monkeypatch, lambda key: next(times))
    assert tune.tune(setup, NET.feeds, 1000).winners == [] and stored(setup) == {}


def test_the_best_of_several_winners_stays(setup, monkeypatch):
    monkeypatch.setattr(candidates.Task, "records", lambda task, engine: im2col_records(task, engine)[:3])
    planned, plan = [], InModel.plan
    monkeypatch.setattr(
        InModel, "plan", lambda model, records: planned.append(records) or plan(model, records)
    )
    inside_the_model(monkeypatch, lambda key: (1.5, 1.0, 1.2)[len(planned) - 1])
    assert tune.tune(setup, NET.feeds, 1000).kept
    assert len(planned) == 3 and stored(setup) == planned[1]


def test_a_choice_that_was_passed_over_to_share_a_kernel_is_tried(setup, monkeypatch):
    """The model's default is then not the layer's own first choice, which must get its turn."""
    session = setup.session()
    (segment,) = record_run(session, NET.feeds).segments
    (task,) = [task for task in candidates.find_tasks([segment], session.engine) if task.problem]
    first = RECORDS(task, session.engine)[0]
    monkeypatch.setattr(candidates.Task, "records", lambda *_: [first])
    own = candidates.Candidate(task, first, session.engine).kernel
    for defaults, tried in (([own, own], 0), ([own, "another"], 1), (["another"] * 2, 1)):
        model = InModel(session.engine, [segment], {}, 0)
        found = search.Search(session.engine, [replace(task, kernels=defaults)], model, {}, lambda *_: None)
        while found.advance(math.inf):
            pass
        assert (found.tried, len(found.winners)) == (tried, tried)


def test_layers_are_timed_at_their_positions_over_several_plans(monkeypatch):
    net, rng = three_convolutions(), np.random.default_rng(1)
    flat = net.op("Reshape", "relu5_0", [-1])
    kept = net.op("Compress", flat, net.op("Greater", flat, Const(0.5, np.float32)))
    net.op("MatMul", net.op("Reshape", kept, [-1, 1]), Const(random_array(rng, (1, 20))))
    session = Setup(named(net).model()).session()
    recording = record_run(session, net.feeds)
    layers = [layer for segment in recording.segments for layer in segment.network.layers]
    tasks = candidates.find_tasks(recording.segments, session.engine)
    convolutions = next(task for task in tasks if task.key.startswith("conv"))
    product = next(task for task in tasks if task.key.startswith("matmul"))
    assert len(recording.segments) > 1
    assert [layers[at].kind for at in convolutions.positions + product.positions] == ["Conv"] * 3 + ["MatMul"]

    time_layers = Profiler.time_layers

    def position_as_seconds(profiler):
        measured = time_layers(profiler)
        assert measured.sum() > 0
        return 1e3 * np.arange(len(measured)) * (2 if uses_im2col(profiler.plans[0]) else 1)

    monkeypatch.setattr(Profiler, "time_layers", position_as_seconds)
    model = InModel(session.engine, recording.segments, {}, 0)
    model.plan({convolutions.key: im2col_records(convolutions, session.engine)[0]})
    ((default, rival),) = model.time([convolutions])
    assert default.times == pytest.approx([sum(convolutions.positions)] * 5)
    assert rival.times == pytest.approx([2 * sum(convolutions.positions)] * 5)


def test_a_fast_candidate_with_a_wrong_output_never_counts(setup, monkeypatch):
    plant(monkeypatch, is_candidate)
    outcome = tune.tune(setup, NET.feeds, 1000)
    assert (outcome.tried, outcome.wrong, outcome.winners, stored(setup)) == (1, 1, [], {})


def test_a_candidate_that_does_not_build_is_skipped(setup, monkeypatch):
    plan_layer = scheduler.plan_within_limit

    def spoiled(layer, context):
        plan_layer(layer, context)
        if is_candidate(layer, context):
            context.builders[-1].functions.append("#error planted\n")

    monkeypatch.setattr(scheduler, "plan_within_limit", spoiled)
    outcome = tune.tune(setup, NET.feeds, 1000)
    assert (outcome.failed, outcome.complete, stored(setup)) == (1, True, {})


def test_an_interruption_keeps_what_was_found(setup, monkeypatch, tmp_path):
    advance = search.Search.advance

    def interrupted(found, deadline):
        advance(found, deadline)
        if found.winners:
            raise KeyboardInterrupt
        return True

    monkeypatch.setattr(search.Search, "advance", interrupted)
    arguments = ("--mem", "buffer", "--budget", 1000, "--cache-dir", setup.cache_dir)
    status, text = Command()("tune", *save(NET, tmp_path), *arguments)
    assert status == 130 and "Interrupted" in text and fits_terminal(text.partition("Saved in")[0])
    assert uses_im2col(plan_of_a_new_session(setup))


def test_the_faster_storage_stands_behind_auto(setup, monkeypatch):
    automatic = replace(setup, mem="auto")
    monkeypatch.setattr(candidates.Task, "records", lambda *_: [])
    whole_runs_take(monkeypatch, lambda plan: 1.0 if plan.mem == "image" else 2.0)
    assert tune.tune(automatic, NET.feeds, 1000).mem == "image"
    assert plan_of_a_new_session(automatic).mem == "image"
    assert plan_of_a_new_session(setup).mem == "buffer"
    other = three_convolutions(gains=(1, 1))
    assert plan_for(automatic.session(), NET.feeds).mem == "image"
    assert plan_for(replace(automatic, model=other.model()).session(), other.feeds).mem == "buffer"


def test_a_model_of_several_plans_is_tuned(setup):
    net = three_convolutions()
    flat = net.op("Reshape", "relu5_0", [-1])
    net.op("Compress", flat, net.op("Greater", flat, Const(0.5, np.float32)))
    assert tune.tune(replace(setup, model=named(net).model()), net.feeds, 1000).kept


@pytest.mark.parametrize(("mem", "precision"), [("image", "fp32"), ("buffer", "fp16")])
def test_a_trial_is_the_layer_as_it_runs_in_its_model(mem, precision):
    session = Setup(NET.model(), mem=mem, precision=precision).session()
    (segment,) = record_run(session, NET.feeds).segments
    outputs = {segment.network.layers[index]: flat for index, flat in step_through(segment)}
    (task,) = [task for task in candidates.find_tasks([segment], session.engine) if task.problem]
    trial = candidates.Candidate(task, None, session.engine)
    assert trial.plan.kernels.keys() <= segment.executable.plan.kernels.keys()
    np.testing.assert_array_equal(trial.bind(session.engine), outputs[task.layer])


def test_work_group_sizes_are_searched_on_a_gpu():
    net = Net()
    net.op("Tanh", np.random.default_rng(0).standard_normal((40, 52)).astype(np.float32))
    session = Setup(net.model(), use_cache=False, tensor_cores=False).session()
    engine = session.engine
    engine.info = replace(engine.info, kind="gpu")
    (task,) = candidates.find_tasks(record_run(session, net.feeds).segments, engine)
    trial = candidates.Candidate(task, {"group_size": 32}, engine)
    assert [launch.local_size for launch in trial.plan.launches] == [(32,)]
    np.testing.assert_allclose(trial.bind(engine), np.tanh(net.feeds["x0"]).ravel(), rtol=1e-5, atol=1e-6)
