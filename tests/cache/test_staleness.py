"""A warm start does no work, and any change that matters makes a start cold."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest

import clinfer
import clinfer.loader
from clinfer.cache.store import Store
from clinfer.engine.device import probe
from clinfer.engine.device.executor import Engine
from clinfer.engine.profile.tunings import save_tunings
from clinfer.engine.timings import PHASES
from clinfer.errors import ModelError
from clinfer.plan.options import Options
from clinfer.runtime import devices
from tests.support.cached import Site, copy_of_clinfer, model_of, rewrite_in_place, warm_site, weights_for
from tests.support.graphs import Const, Net

LIST_MODULES = (
    "import atexit, json, sys; atexit.register(lambda: json.dump(list(sys.modules), open('modules', 'w')))"
)


@pytest.fixture
def site(tmp_path):
    return warm_site(tmp_path)


def imported(site, *packages):
    modules = json.loads((site.folder / "modules").read_text())
    return [name for name in packages if name in modules]


def test_a_warm_process_does_no_cold_work_and_gives_the_same_bits(tmp_path):
    site, home = Site(tmp_path), tmp_path / "home"
    home.mkdir()
    how = {
        "prelude": LIST_MODULES,
        "env": {"HOME": str(home), "XDG_CACHE_HOME": str(home), "TMPDIR": str(home)},
    }
    cold_only = ("onnx", "clinfer.loader", "clinfer.ops", "clinfer.passes", "clinfer.schedule")
    cold = site.run(**how)
    assert cold["programs_compiled"] >= 1 and imported(site, *cold_only) == list(cold_only)
    warm = site.run("--require-cache", **how)
    assert warm["programs_compiled"] == 0 and imported(site, "rich", *cold_only) == []
    assert warm["output"].tobytes() == cold["output"].tobytes()
    assert warm["timings_ms"]["compile"] == 0 < cold["timings_ms"]["compile"]
    assert all(cold["timings_ms"][phase] > 0 for phase in PHASES)
    assert list(home.iterdir()) == []

    site.x = np.tile(site.x, (3, 1))
    np.save(site.input, site.x)
    site.run(**how)
    assert "onnx" not in imported(site, *cold_only)

    site.x = site.x[:1]  # a size of 1 has its own plan
    np.save(site.input, site.x)
    site.run(**how)
    assert imported(site, "onnx", "clinfer.schedule") == ["clinfer.schedule"]


def test_a_new_shape_shares_the_plan_and_packed_weights(site):
    site.start(np.tile(site.x, (48, 1)))
    weights = site.files("weights")
    started = site.start(np.tile(site.x, (55, 1)))
    assert not started.planned and started.compiled == 0
    assert site.files("weights") == weights


def test_the_same_content_hits_under_any_name(site):
    site.model = site.model.rename(site.folder / "other.onnx")
    assert not site.start().planned
    site.model = site.model.read_bytes()
    assert not site.start().planned


def test_a_changed_model_of_the_same_size_and_time_misses(site):
    site.weights = weights_for(5)
    rewrite_in_place(site.model, model_of(site.weights).SerializeToString())
    started = site.start()
    assert started.planned and started.compiled == 0


def test_changed_external_weights_miss(tmp_path):
    site = warm_site(tmp_path, external=True)
    assert not site.start().planned
    site.weights = weights_for(5)
    rewrite_in_place(tmp_path / "w.data", site.weights.tobytes())
    assert site.start().planned
    (tmp_path / "w.data").unlink()
    with pytest.raises(ModelError, match=r"w\.data"):
        site.session()


def test_a_model_replaced_between_hashing_and_loading_poisons_nothing(tmp_path, monkeypatch):
    site, load_graph = warm_site(tmp_path), clinfer.loader.load_graph

    def replace_then_load(*arguments):
        site.save(weights_for(6))
        return load_graph(*arguments)

    site.save(weights_for(5))
    with monkeypatch.context() as patch:
        patch.setattr(clinfer.loader, "load_graph", replace_then_load)
        site.start()
    site.save(weights_for(5))
    assert site.start().planned


@pytest.mark.posix
def test_a_link_switched_between_hashing_and_loading_poisons_nothing(site, monkeypatch):
    load_graph, first, second = clinfer.loader.load_graph, site.folder / "first", site.folder / "second"
    for seed, path in ((5, first), (6, second)):
        site.save(weights_for(seed))
        site.model.rename(path)

    def point_at(target):
        site.model.unlink(missing_ok=True)
        site.model.symlink_to(target)

    point_at(first)
    with monkeypatch.context() as patch:
        patch.setattr(clinfer.loader, "load_graph", lambda *given: point_at(second) or load_graph(*given))
        site.start()
    point_at(first)
    site.weights = weights_for(5)
    assert site.start().planned


@pytest.mark.posix
def test_an_open_session_keeps_its_model_when_the_file_and_the_cache_go(site):
    with site.session() as session:
        site.model.unlink()
        shutil.rmtree(site.cache)
        site.check(session.run(None, {"x": site.x[:1]})[0], site.x[:1])


def test_a_damaged_graph_is_not_reloaded_from_a_changed_file(site):
    (graph,) = site.files("graphs")
    rewrite_in_place(graph, graph.read_bytes()[:-8] + bytes(8))
    with site.session() as session:
        site.save(weights_for(5))
        with pytest.raises(ModelError, match="has changed since"):
            session.run(None, {"x": site.x[:1]})


@pytest.mark.parametrize(
    "option",
    [
        {"precision": "fp16"},
        {"mem": "buffer"},
        {"conv": "im2col"},
        {"keep_fp32": ["Relu"]},
        {"tensor_cores": False},
    ],
    ids=lambda option: next(iter(option)),
)
def test_a_changed_option_misses(site, option):
    assert site.start(**option).planned
    assert not site.start(**option).planned
    assert not site.start().planned


def test_other_outputs_get_another_plan(tmp_path):
    net, x = Net(), np.array([1.5, -2], np.float32)
    model = net.model(net.op("Neg", x), net.op("Add", "x0", Const(x)))
    for name, expected in (("neg0_0", -x), ("add1_0", 2 * x)):
        session = clinfer.InferenceSession(model, cache_dir=tmp_path)
        np.testing.assert_array_equal(session.run([name], net.feeds)[0], expected)


def test_a_new_tuning_misses(site):
    save_tunings(site.cache, devices.choose_device().info, {"another problem": {"variant": "register"}})
    assert site.start().planned
    assert not site.start().planned


def test_a_lowered_limit_is_obeyed(site, monkeypatch):
    monkeypatch.setenv("CLINFER_MAX_NODES", "1")
    with pytest.raises(ModelError, match="CLINFER_MAX_NODES"):
        site.start()


def pretend(monkeypatch, **changes):
    real = devices.choose_device()
    other = replace(real, info=replace(real.info, **changes))
    vars(other)["context"] = real.context
    monkeypatch.setattr(devices, "choose_device", lambda wanted=None: other)
    return other


@pytest.mark.parametrize("field", ["name", "vendor", "version", "driver", "platform", "platform_version"])
def test_another_device_or_driver_misses(site, monkeypatch, field):
    pretend(monkeypatch, **{field: getattr(devices.choose_device().info, field) + " 2"})
    started = site.start()
    assert started.planned and started.compiled >= 1


def test_free_memory_matters_only_when_the_plan_does_not_fit(site, monkeypatch):
    pretend(monkeypatch, global_memory=1 << 28)
    assert not site.start().planned
    pretend(monkeypatch, max_allocation=1 << 26)
    assert (started := site.start()).planned and not started.compiled
    pretend(monkeypatch, global_memory=100)
    with pytest.raises(clinfer.ClinferError, match="needs"):
        site.start()


def test_changed_code_misses_the_plan_and_a_changed_kernel_the_binary(site):
    env = copy_of_clinfer(site.folder / "copy")

    def run_after_editing(name, line):
        with (site.folder / "copy" / "clinfer" / name).open("a") as file:
            file.write(line)
        report = site.run(env=env, prelude=LIST_MODULES)
        return imported(site, "onnx", "clinfer.schedule"), report["programs_compiled"] > 0

    assert run_after_editing("passes/fusion.py", "") == ([], False)
    assert run_after_editing("passes/fusion.py", "# new\n") == (["onnx", "clinfer.schedule"], False)
    assert run_after_editing("cl/include/common.cl", "// new\n") == (["onnx", "clinfer.schedule"], True)


@pytest.mark.parametrize(("works", "probes"), [(True, 1), (False, 4)])
@pytest.mark.filterwarnings("ignore:using the portable kernels")
def test_a_passed_tensor_core_probe_is_not_repeated(tmp_path, monkeypatch, works, probes):
    calls = []
    monkeypatch.setattr(probe, "tensor_core_fault", lambda *_: calls.append(1) or (None if works else "no"))
    for _ in range(2):
        engine = Engine(devices.choose_device(), Options(), store=Store(tmp_path))
        failed = probe.probe_tensor_cores(engine.info, engine.programs, engine.queue, Store(tmp_path))
        assert failed == (() if works else None)
    assert len(calls) == probes


def test_require_cache_refuses_to_compile(tmp_path):
    site = Site(tmp_path)
    with pytest.raises(clinfer.ClinferError, match="cache warm"):
        site.start(require_cache=True)
    assert site.files("programs") == []
    with pytest.raises(clinfer.ClinferError, match="contradicts"):
        site.session(require_cache=True, use_cache=False)


def test_no_cache_neither_reads_nor_writes(site):
    before = {path: path.stat().st_mtime_ns for path in site.files()}
    started = site.start(use_cache=False)
    assert started.planned and started.compiled >= 1
    assert {path: path.stat().st_mtime_ns for path in site.files()} == before
