"""Shapes, the tunings store, agreement and the stopwatch, none of which needs a device."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from clinfer.engine import builtin
from clinfer.engine.profile.tunings import load_tunings, save_tunings, tunings_path
from clinfer.errors import InputError
from clinfer.generation.tables import index_limits
from clinfer.ir.graph import Port
from clinfer.loader import load_graph
from clinfer.tools.bench.profile import Profile
from clinfer.tools.bench.timing import diagnose
from clinfer.tools.inputs.shapes import random_feeds, resolve_shapes
from clinfer.tools.shared import stopwatch
from clinfer.tools.shared.agreement import Tolerance, compare, compare_values
from clinfer.tools.shared.stopwatch import Samples, is_faster, time_in_turns
from tests.support.graphs import ALL_TYPES

FLOAT = np.dtype(np.float32)
PORTS = [Port("a:0", FLOAT, ("batch", 3, "h", None)), Port("b", FLOAT, ("batch", 5))]
DEVICE = SimpleNamespace(vendor="v", name="Some GPU/2", platform="p", compute_units=8)


def test_every_guess_is_reported():
    specs, guesses = resolve_shapes(PORTS)
    assert [shape for shape, _ in specs.values()] == [(1, 3, 224, 224), (1, 5)]
    assert len(guesses) == 3


def test_a_shape_sets_the_symbols_of_other_inputs():
    specs, guesses = resolve_shapes(PORTS, ["a:0=7x3x8x9"])
    assert (specs["b"][0], guesses) == ((7, 5), [])
    assert resolve_shapes(PORTS, None, ["h=2"], {"b": (4, 5)})[0]["a:0"][0] == (4, 3, 2, 224)


@pytest.mark.parametrize(
    ("shapes", "dims", "message"),
    [
        (["c=1"], [], "no input 'c'"),
        (["1x5"], [], "NAME=VALUE"),
        (["b=1x-5"], [], "not a shape"),
        (["b=1x6"], [], "does not fit"),
        (["b=2x5"], ["batch=3"], "both as 3 and as 2"),
        ([], ["bacth=3"], "no axis 'bacth'"),
        ([], ["batch=x"], "not a size"),
    ],
)
def test_bad_sizes_are_refused(shapes, dims, message):
    with pytest.raises(InputError, match=message):
        resolve_shapes(PORTS, shapes, dims)


@pytest.mark.parametrize("dtype", ALL_TYPES)
@pytest.mark.parametrize("shape", [(), (50, 40)])
def test_random_values_are_never_zero(dtype, shape):
    array = random_feeds({"x": (shape, np.dtype(dtype))})["x"]
    assert (array.shape, array.dtype) == (shape, dtype)
    assert array.all()


def test_token_ids_stay_inside_the_embedding_table():
    graph = load_graph(builtin.build("encoder"))
    feeds = random_feeds(resolve_shapes(graph.inputs)[0], index_limits(graph))
    assert 4096 < feeds["input_ids"].max() < 8192
    assert (feeds["attention_mask"] == 1).all()


def test_tunings_are_merged_removed_and_kept_apart_by_device(tmp_path):
    assert load_tunings(tmp_path, DEVICE) == {}
    save_tunings(tmp_path, DEVICE, {"a": {"x": 1}, "b": {"x": 2}})
    save_tunings(tmp_path, DEVICE, {"a": None, "c": {"x": 3}})
    assert load_tunings(tmp_path, DEVICE) == {"b": {"x": 2}, "c": {"x": 3}}
    assert load_tunings(tmp_path, SimpleNamespace(**vars(DEVICE) | {"name": "Other"})) == {}


@pytest.mark.parametrize(
    "text", ["{", "[]", '{"version": 99, "records": {}}', '{"version": 1, "records": {"a": 1}}']
)
def test_unreadable_tunings_are_ignored_and_not_lost(tmp_path, text):
    path = tunings_path(tmp_path, DEVICE)
    path.parent.mkdir()
    path.write_text(text)
    with pytest.warns(UserWarning, match="ignoring the tunings"):
        assert load_tunings(tmp_path, DEVICE) == {}
    save_tunings(tmp_path, DEVICE, {"a": {}})
    assert json.loads(path.read_text())["version"] == 3
    path.write_text("later")
    save_tunings(tmp_path, DEVICE, {})
    assert [spare.read_text() for spare in sorted(path.parent.glob("*.unreadable*"))] == [text, "later"]


@pytest.mark.parametrize(
    ("actual", "expected", "agrees"),
    [
        ([1.0, 2.0005], [1.0, 2.0], True),
        ([1.0, 2.02], [1.0, 2.0], False),
        ([1e-9, 3e-9], [1e-9, 2e-9], False),
        ([1.0, np.nan], [1.0, 2.0], False),
        ([1.0, 2.0], [1.0, np.nan], False),
        ([1.0, np.nan], [1.0, np.nan], True),
        ([np.inf, 1.0], [np.inf, 1.0], True),
        ([np.inf, 1.0], [-np.inf, 1.0], False),
        ([np.inf, 1.0], [np.nan, 1.0], False),
        ([1.0, 1.0], [np.inf, 1.0], False),
        ([-3e38, 5.0], [-3e38, 1.0], False),
        ([[1.0, 2.0]], [1.0, 2.0], False),
        ([2**62 + 1], [2**62], False),
        ([True, False], [True, True], False),
        (["a"], ["b"], False),
        ([], [], True),
    ],
)
def test_agreement(actual, expected, agrees):
    assert compare("y", np.array(actual), np.array(expected), Tolerance()).agrees == agrees


def test_no_bound_lets_nan_pass_for_a_number():
    loose = Tolerance(rtol=1e30, atol=1e30)
    assert not compare("y", np.array([np.nan]), np.array([1.0]), loose).agrees
    assert compare("y", np.array([4]), np.array([5]), Tolerance(atol=1)).agrees


def test_sequences_must_be_of_one_length():
    one = np.ones(2)
    assert all(c.agrees for c in compare_values("s", [one, one], [one, one], Tolerance()))
    assert not all(c.agrees for c in compare_values("s", [one], [one, one], Tolerance()))


@pytest.fixture
def clock(monkeypatch):
    now = SimpleNamespace(seconds=0.0)
    fake = SimpleNamespace(perf_counter=lambda: now.seconds, process_time=lambda: 0.0)
    monkeypatch.setattr(stopwatch, "time", fake)
    return now


def test_rivals_take_turns_so_that_a_drift_favours_neither(clock):
    def rival(cost):
        def call():
            clock.seconds += cost * (1 + clock.seconds)

        return call

    first, second, third = time_in_turns([rival(0.001), rival(0.001), rival(0.002)], 1.0)
    assert not is_faster(first, second) and not is_faster(second, first)
    assert is_faster(first, third)
    assert [len(samples.times) for samples in time_in_turns([rival(1e-3)] * 2, 1.0, runs=23)] == [23, 23]


def test_a_lead_within_the_noise_is_no_win():
    steady = Samples([[1.0]] * 6)
    assert is_faster(Samples([[0.9]] * 6), steady)
    assert not is_faster(Samples([[t] for t in (0.6, 1.3, 0.9, 0.7, 1.2, 0.9)]), steady)
    assert not is_faster(Samples([[0.5]] * 2), steady)


def test_the_diagnosis_names_what_takes_the_time():
    busy = Profile(9.5, 0.1, 1.0, 0.1, 0.1, 50, [], [])
    assert diagnose(10, busy) == ("kernels", "")
    assert diagnose(10, replace(busy, device_ms=3, idle_ms=6))[0] == "launches"
    assert diagnose(10, replace(busy, device_ms=3, upload_ms=6))[0] == "transfers"
    assert diagnose(10, replace(busy, device_ms=3))[0] == "host"
