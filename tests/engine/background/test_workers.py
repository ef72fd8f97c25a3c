"""The processes that compile in the background: what they leave, and what happens when they fail."""

import contextlib
import json
import logging
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import clinfer
from benchmarks.first_answer import AS_USERS_DO, TASKS, has_compilers
from clinfer.cache.backlog import Backlog
from clinfer.cache.store import Store
from clinfer.engine import timings
from clinfer.engine.background import generic, workers
from clinfer.engine.model import Model
from clinfer.engine.timings import Timings
from clinfer.runtime import programs
from clinfer.runtime.helpers import start_detached
from clinfer.schedule.generic.kernels import usual_kernels
from tests.engine.running.test_repeats import branching_network, megakernels_in_use
from tests.runtime import helper_work
from tests.support.cached import Site
from tests.support.commands import wait_until
from tests.support.kernels import normal

slow = pytest.mark.slow
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@pytest.fixture
def site(tmp_path, monkeypatch):
    """Its cache holds the generic kernels, as after any other model."""
    for name, value in AS_USERS_DO.items():
        monkeypatch.setenv(name, value)
    site = Site(tmp_path)
    with Model(site.model) as model:
        kernels = usual_kernels(model.engine.info)
        built = generic.generic_programs(model.engine, model.store).result()
        for name, source in kernels.items():
            built._save(Store(site.cache), {name: source}, built._holding[name])
    return site


def started_workers():
    from clinfer.engine.background.upgrades import _all_workers

    return [process for each in _all_workers.values() for process, _ in list(each._started.values())]


def is_done(site):
    return not list(site.cache.glob(TASKS)) and not has_compilers(site.cache)


@slow  # its compiler takes only idle time
@pytest.mark.parametrize("count", [1, 4])
def test_short_programs_get_their_final_kernels(site, count):
    started = [site.launch("run", site.model, site.input, "--json") for _ in range(count)]
    reports = [json.loads(process.communicate()[0]) for process in started]
    assert any(x["kernels"] == "generic" for x in reports) and not any(
        x["programs_compiled"] for x in reports
    )
    wait_until(lambda: is_done(site))
    report = site.run()
    assert (report["kernels"], report["programs_compiled"], len(site.files("programs"))) == ("final", 0, 4)


@slow
def test_without_the_background_no_process_is_started(site):
    report = site.run("--no-background")
    assert (report["kernels"], report["programs_compiled"]) == ("final", 1)
    assert not list(site.cache.glob("*/backlog"))


@slow
@pytest.mark.parametrize("how", ["off", "read-only"])
def test_final_kernels_take_over_with_no_cache_to_write(site, how, monkeypatch):
    before = site.files()
    if how == "read-only":
        monkeypatch.setattr("clinfer.engine.background.upgrades._is_writable", lambda _: False)
    with site.session(use_cache=how != "off") as model:
        for tier in ("generic", "final"):
            site.check(model.run(None, {"x": site.x})[0])
            assert model.kernels == tier
            model.supplier.upgrades.wait()
    assert not list(site.cache.glob("*/backlog")) and (how != "off" or site.files() == before)


def test_deterministic_compute_takes_final_kernels(site):
    options = clinfer.SessionOptions()
    options.use_deterministic_compute = True
    assert not clinfer.InferenceSession(site.model, options)._sess.model.has_tiers
    assert clinfer.InferenceSession(site.model)._sess.model.has_tiers


@pytest.mark.parametrize("fault", ["cannot start", pytest.param("crashes", marks=slow)])
def test_generic_kernels_go_on_without_a_compiler(site, fault, monkeypatch):
    def start(*_, **__):
        if fault == "cannot start":
            raise OSError("no more processes")
        return subprocess.Popen([sys.executable, "-c", "import os; os._exit(3)"])

    monkeypatch.setattr(workers, "start_detached", start)
    monkeypatch.setattr(workers, "HelperProcess", start)
    with site.session() as model:
        with pytest.warns(UserWarning, match="slower kernels.*(no more processes|status 3)"):
            model.run(None, {"x": site.x})
            model.supplier.upgrades.wait()
        site.check(model.run(None, {"x": site.x})[0])
        assert model.kernels == "generic"


@slow
def test_a_kernel_that_does_not_compile_is_reported_and_spares_the_others(site):
    with site.session() as model:
        upgrades = model.supplier.upgrades
        kernels = {"good": "__kernel void good() {}", "bad": "#error planted"}
        with pytest.raises(clinfer.ClinferError, match="planted"):
            wait_until(lambda: upgrades.has_kernels(kernels))
        assert list(model.engine.programs.missing(kernels)) == ["bad"]


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=slow) for seed in range(1, 12))])
def test_killing_the_compiler_loses_nothing(site, seed):
    rng, kills = random.Random(seed), 0
    with site.session() as model:
        while kills < 1 + seed % 2 and (not kills or model.kernels != "final"):
            site.check(model.run(None, {"x": site.x})[0])
            time.sleep(0.05)
            for process in (process for process in started_workers() if process.poll() is None):
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(rng.uniform(0, 3 if seed else 0.5))
                process.kill()
                kills += 1
        model.supplier.upgrades.wait()
        site.check(model.run(None, {"x": site.x})[0])
        assert model.kernels == "final"
    assert site.start(require_cache=True).compiled == 0


@slow
@pytest.mark.parametrize("background", [True, False])
def test_no_run_compiles_a_megakernel(site, background, monkeypatch):
    monkeypatch.setattr(programs, "_in_use", set())
    rng = np.random.default_rng(0)
    saved, feeds = branching_network(rng), {"x0": normal(rng, 1, 3, 12, 12)}
    with Model(saved, cache_dir=site.cache, background=background) as model:
        if not model.engine.info.capabilities.megakernel:
            pytest.skip("the device has no megakernels")
        model.run(None, feeds)
        monkeypatch.setattr(programs.Programs, "_compile", lambda *_: pytest.fail("a later run compiled"))
        model.supplier.upgrades.wait()
        apart, _ = (model.run(None, feeds)[0] for _ in range(2))
        assert not megakernels_in_use(model)
        model.supplier.upgrades.wait()
        np.testing.assert_array_equal(model.run(None, feeds)[0], apart)
        assert megakernels_in_use(model)


def test_a_task_has_one_worker_at_a_time(tmp_path):
    backlog = Backlog(Store(tmp_path), "driver")
    for task in ("2chain", "1second", "0"):
        backlog.add(task, None)
    assert backlog.tasks() == ["0", "1second", "2chain"]
    held = backlog.lock("0")
    assert backlog.lock("0") is None
    os.close(held)
    os.close(backlog.lock("0"))
    Store(tmp_path).clear()
    assert not list(tmp_path.iterdir())


@on_linux
def test_a_detached_process_holds_nothing_and_ends_in_time():
    with start_detached(helper_work.sleep, 600, life=2) as process:
        wait_until(lambda: os.getpriority(os.PRIO_PROCESS, process.pid) == 19)
        own = Path(f"/proc/{process.pid}")
        assert [os.readlink(own / name) for name in ("fd/0", "fd/1", "fd/2", "cwd")] == [os.devnull] * 3 + [
            "/"
        ]
        assert os.getsid(process.pid) == process.pid
    assert process.returncode == -signal.SIGALRM


def test_long_waits_name_the_model(caplog, monkeypatch):
    monkeypatch.setenv("CLINFER_PROGRESS", "1")
    monkeypatch.setattr(timings, "_PATIENCE", 0.01)
    monkeypatch.setattr(logging.getLogger("clinfer.compile"), "propagate", True)
    clock = Timings("'big.onnx'")
    with clock.phase("run"), clock.phase("compile"):
        wait_until(lambda: caplog.messages)
    assert caplog.messages[0].startswith("preparing 'big.onnx': compiling kernels")
