"""The first start on an unknown GPU. The default device stands in for one."""

import json
import os
import sys
import time
from dataclasses import replace
from functools import partial

import pytest

from clinfer import ClinferError, InferenceSession
from clinfer.cache.store import Store
from clinfer.engine.profile.calibration import record, trials
from clinfer.engine.profile.calibration.candidates import Candidate, Result, candidates_for, decide
from clinfer.runtime import devices
from clinfer.runtime.programs import Programs
from tests.engine.profile.measuring import measuring
from tests.support import emulation
from tests.support.commands import DIGITS, assert_near, digit_pictures, digit_scores, succeed
from tests.support.kernels import PROFILES
from tests.support.vendors import DEVICES

TILED, REGISTER = Candidate("portable", "tiled"), Candidate("portable", "register")


@pytest.fixture
def gpu(monkeypatch):
    real = devices.choose_device()
    device = replace(
        real, info=replace(real.info, **PROFILES["desktop"] | {"compute_units": 2}, image_width=0)
    )
    device.__dict__["context"] = real.context
    monkeypatch.setattr(devices, "choose_device", lambda *_: device)
    monkeypatch.setenv("CLINFER_CALIBRATE", "auto")
    return device


class Sabotaged(Programs):
    def __init__(self, device, prefix):
        super().__init__(device)
        self._prefix = prefix

    def prepare(self, kernels, compiling=None):
        spoil = {n: s.replace("\nFOUR_WAVES K", f"\n{self._prefix}K") for n, s in kernels.items()}
        for name in kernels:
            super().prepare({name: (spoil if name.startswith("gemm_tiled") else kernels)[name]})


@pytest.mark.parametrize(
    ("prefix", "fault"),
    [("#undef A_ADDRESS\n#define A_ADDRESS(row, position) 0\n", "wrong"), ("nonsense ", "could not compile")],
)
def test_a_wrong_or_unbuildable_variant_is_not_chosen(gpu, prefix, fault):
    programs = Sabotaged(gpu, prefix)
    results = {
        candidate: trials.Trial(candidate, gpu, gpu.info, programs).run() for candidate in (TILED, REGISTER)
    }
    assert fault in results[TILED].fault and not results[REGISTER].fault
    decided = decide(results)
    assert decided["winners"]["portable"] == "register"
    assert ("gemm_tiled/buffer/fp32" in decided["avoided"]) == (fault == "wrong")


def test_the_clock_of_events_is_compared_with_the_wall(gpu, monkeypatch):
    burst = trials._burst
    monkeypatch.setattr(trials, "_burst", lambda *given: ((x := burst(*given))[1], x[1] / 41.7))
    result = trials.Trial(REGISTER, gpu, gpu.info, Programs(gpu)).run()
    assert decide({REGISTER: result})["event_scale"] == pytest.approx(41.7)
    assert decide({REGISTER: replace(result, event_scale=1.2)})["event_scale"] == 1


@pytest.mark.parametrize(("seconds", "winner"), [(0.5, "wmma"), (0.99, "plain"), (2.0, "plain")])
def test_a_slow_variant_is_not_chosen(seconds, winner):
    results = {
        candidate: Result(seconds if candidate.name == "wmma" else 1.0)
        for candidate in candidates_for(DEVICES["gfx1100"])
    }
    others = {"portable": "tiled", "storage": "buffer"} | dict.fromkeys(
        ("bytes", "reduction", "halves"), "plain"
    )
    assert decide(results)["winners"] == others | {"fp16": winner}


@pytest.mark.slow
@pytest.mark.parametrize("saturates", [False, True])
def test_halves_that_saturate_are_not_used(gpu, monkeypatch, saturates):
    if saturates:
        bounded = emulation._HALF_SUMS.replace("vstore_half2(floats_of", "vstore_half2_rtz(floats_of")
        monkeypatch.setattr(emulation, "_HALF_SUMS", bounded)
    programs, info = emulation.EmulatingPrograms(gpu), replace(gpu.info, has_fp16=True)
    programs._has_half = False
    assert trials.Trial(Candidate("halves", "half_sums"), gpu, info, programs).run().is_wrong == saturates


def test_a_record_from_before_an_instruction_is_used_until_it_is_made_again(tmp_path, monkeypatch):
    monkeypatch.setenv("CLINFER_CALIBRATE", "auto")
    info = DEVICES["gfx1100"]

    def tunings(known):
        results = {x: Result(0.5 if x.name == "wmma" else 1.0) for x in candidates_for(known)}
        return {record._key(info): decide(results)}

    earlier = tunings(replace(info, instructions=("wmma", "sudot4", "amd_shuffle")))
    assert record.with_calibration(info, earlier).capabilities.matrix == "wmma"
    assert [record.is_due(info, x, Store(tmp_path)) for x in (earlier, tunings(info))] == [True, False]


def test_on_a_geforce_the_portable_kernel_may_win_fp32():
    geforce = replace(
        DEVICES["gfx900"],
        name="GeForce RTX 4060",
        vendor="NVIDIA",
        platform="NVIDIA CUDA",
        compute_capability=89,
    )
    slow = (Candidate("fp32", "tensor"), Candidate("fp16", "plain"))
    winners = decide({candidate: Result(1.0 + (candidate in slow)) for candidate in candidates_for(geforce)})[
        "winners"
    ]
    measured = replace(geforce, winners=tuple(winners.items()))
    assert not geforce.is_covered
    assert (measured.tensor_cores_win(half=False), measured.tensor_cores_win(half=True)) == (False, True)


def serve_with(monkeypatch, on_tiled):
    monkeypatch.setattr(record, "_results", partial(measuring, on_tiled))


@pytest.mark.parametrize(
    ("on_tiled", "words"), [(partial(os._exit, 139), "139"), (partial(time.sleep, 99), "no answer")]
)
def test_a_variant_that_crashes_or_hangs_is_not_chosen(gpu, on_tiled, words, monkeypatch, tmp_path):
    serve_with(monkeypatch, on_tiled)
    monkeypatch.setattr(record, "_PATIENCE", 3)
    made = record.calibrate(gpu, Store(tmp_path))
    assert words in made["results"][str(TILED)] and made["winners"]["portable"] == "register"


def test_it_measures_once_says_so_and_plans_with_the_winners(gpu, monkeypatch, tmp_path, caplog):
    serve_with(monkeypatch, partial(os._exit, 1))
    pictures = digit_pictures(3)
    for is_first in (True, False):
        caplog.clear()
        with InferenceSession(DIGITS, cache_dir=tmp_path) as session:
            assert ("CLINFER_CALIBRATE=0" in caplog.text) == is_first
            assert not session._sess.model.engine.info.capabilities.fast_local
            assert_near(session.run(None, {"image": pictures})[0], digit_scores(pictures))
    report = json.loads(succeed("devices", "--calibrate", "--json", "--cache-dir", tmp_path).out)
    assert report["winners"]["portable"] == "register"


def test_it_can_be_turned_off(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(record, "calibrate", lambda *_: pytest.fail("it measured"))
    InferenceSession(DIGITS, cache_dir=tmp_path, use_cache=False)
    monkeypatch.setenv("CLINFER_CALIBRATE", "0")
    assert InferenceSession(DIGITS, cache_dir=tmp_path)._sess.model.engine.info.winners == ()
    monkeypatch.setenv("CLINFER_CALIBRATE", "off")
    with pytest.raises(ClinferError, match="must be 0, 1 or auto"):
        InferenceSession(DIGITS, cache_dir=tmp_path)


def test_a_process_that_cannot_start_leaves_the_shipped_choices(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    with pytest.warns(UserWarning, match="using the shipped choices"):
        assert InferenceSession(DIGITS, cache_dir=tmp_path)._sess.model.engine.info.winners == ()
