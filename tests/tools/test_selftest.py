"""`clinfer devices --check` finds a sabotaged kernel variant, which is then avoided."""

import json
import os
import signal
import time
from dataclasses import asdict, replace
from functools import partial

import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from clinfer.engine.model import Model
from clinfer.engine.profile.failed_kernels import record_path, save_failed_kernels, with_failed_kernels
from clinfer.errors import UnsupportedError
from clinfer.resources import resource_folder
from clinfer.runtime.devices import choose_device
from clinfer.schedule.codegen import kernel_builder
from clinfer.schedule.matmul_choice import Problem, choose
from clinfer.schedule.scheduler import VARIANTS
from clinfer.tools.selftest import supervisor, trials
from clinfer.tools.selftest.samples import SAMPLES, sample_for
from clinfer.tools.selftest.trials import Trial, Verdict, run_trial
from tests.support.commands import DIGIT, DIGITS, assert_refused, clinfer, succeed
from tests.support.graphs import assert_matches, run_onnxruntime
from tests.support.plans import plan_for


def forms_in_use(model, feeds, cache_dir, **options):
    with Model(model, cache_dir=cache_dir, **options) as session:
        outputs = session.run(None, feeds)
        plan = plan_for(session, feeds)
    return {name.rpartition("_")[0] for name in plan.kernels}, outputs


def model_for(variant):
    model = sample_for(variant)
    return model.serialise(), model.feeds


def miscompiling(variant, device, trial, failed):
    """Runs in the child, as if the driver's compiler got this variant's sums wrong."""
    source = kernel_builder.KernelBuilder.source

    def shortened(launch):
        if launch.template == variant:
            launch.scalars["depth"] -= 4
        return source(launch)

    kernel_builder.KernelBuilder.source = shortened
    try:
        return run_trial(device, trial, failed)
    finally:
        kernel_builder.KernelBuilder.source = source


def misbehaving(device, trial, failed):
    if trial.variant == "crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    if trial.variant == "hangs":
        time.sleep(1000)
    return Verdict(trial, "ok", " ".join(failed))


def test_every_kernel_has_a_trial():
    files = (x for x in resource_folder("cl").glob("*/*.cl") if x.parent.name != "generic")  # tried as one
    kernels = {path.stem for path in files if f"KERNEL({path.stem})" in path.read_text()}
    assert kernels | {"half_sums", "round_panels"} == set(VARIANTS)  # which are parts of others
    tried = (variant for variant in VARIANTS.values() if not variant.name.endswith("_join"))
    assert {variant.sample for variant in tried} == set(SAMPLES)


def test_a_form_that_fails_is_reported_avoided_and_forgiven_once_it_passes(tmp_path, monkeypatch):
    model, feeds = model_for("im2col")  # one convolution
    variants, _ = forms_in_use(model, feeds, tmp_path, mem="buffer")
    broken = min(variant for variant in variants if variant.startswith("gemm") and VARIANTS[variant].sample)
    few = [Trial(variant, "buffer", "fp32") for variant in (broken, "prefix")]
    monkeypatch.setattr(trials, "trials_for", lambda _: few)
    with monkeypatch.context() as patch:
        patch.setattr(
            supervisor, "run_trials", partial(supervisor.run_trials, run=partial(miscompiling, broken))
        )
        result = clinfer("devices", "--check", "--cache-dir", tmp_path)
    assert_refused(result, "checks failed", status=3)
    info = choose_device().info
    assert info.driver in result.out and "1 of 2 passed, 1 failed" in result.out
    assert [line.split()[0] for line in result.out.splitlines() if "failed  " in line] == [broken]
    assert f"{broken}/buffer/fp32" in succeed("devices", "--cache-dir", tmp_path).out

    variants, outputs = forms_in_use(model, feeds, tmp_path, mem="buffer")  # despite the cached plan
    assert broken not in variants
    assert_matches(outputs, run_onnxruntime(model, feeds))
    assert with_failed_kernels(tmp_path, replace(info, driver="newer")).failed_kernels == ()

    report = json.loads(succeed("devices", "--check", "--json", "--cache-dir", tmp_path).out)
    assert [check["state"] for check in report["checks"]] == ["ok", "ok"]
    assert broken in forms_in_use(model, feeds, tmp_path, mem="buffer")[0]


def test_a_crash_or_a_hang_fails_one_trial_only():
    listed = [Trial(variant, "buffer", "fp32") for variant in ("crashes", "hangs", "works")]
    crashed, hung, worked = supervisor.run_trials(choose_device(), listed, misbehaving, patience=3)
    assert [verdict.state for verdict in (crashed, hung, worked)] == ["failed", "failed", "ok"]
    assert "crashed" in crashed.detail and "no answer" in hung.detail
    assert worked.detail == "crashes/buffer/fp32 hangs/buffer/fp32"


@pytest.mark.parametrize("variant", ["attention_register", "gemm_integer"])
def test_a_substitute_gives_the_right_answer(variant, tmp_path):
    preferred = ["attention_panel", "attention_tensor", "attention_tiled", "gemm_panel", "gemm_tensor"]
    save_failed_kernels(tmp_path, choose_device().info, [f"{name}/buffer/fp32" for name in preferred])
    model, feeds = model_for(variant)
    variants, outputs = forms_in_use(model, feeds, tmp_path, mem="buffer")
    assert variant in variants
    # Not onnxruntime, whose 8-bit sums saturate on some processors.
    assert_matches(outputs, ReferenceEvaluator(onnx.load_from_string(model)).run(None, feeds))


def test_a_variant_that_does_not_fit_blames_no_rival():
    device = choose_device()
    small = replace(device, info=replace(device.info, local_memory=1024))
    verdict = run_trial(small, Trial("attention_tiled", "buffer", "fp32"))
    assert verdict.state == "unused" and "failed" not in verdict.detail


def test_a_form_with_no_substitute_is_refused_only_where_it_failed(tmp_path):
    save_failed_kernels(tmp_path, choose_device().info, ["prefix/buffer/fp32"])
    with pytest.raises(UnsupportedError, match="prefix, failed `clinfer devices --check`"):
        forms_in_use(*model_for("prefix"), tmp_path, mem="buffer", use_cache=False)
    assert "prefix" in forms_in_use(*model_for("prefix"), tmp_path, mem="buffer", precision="fp16")[0]


def test_product_forms_give_way_in_turn_even_when_tuned():
    limits = {
        "max_work_group": 1024,
        "local_memory": 48 << 10,
        "compute_units": 100,
        "compute_capability": 90,
    }
    gpu = replace(choose_device().info, kind="gpu", vendor="NVIDIA", platform="NVIDIA CUDA", **limits)
    problem = Problem(1, 900, 64, 576, taps=9, is_conv=True, half=False, image=False, tensor_cores=True)
    tuned, avoided = asdict(replace(choose(problem, gpu, None, "auto"), method="im2col")), ["im2col"]
    for variant in ("tensor", "tiled", "register"):
        choice = choose(problem, replace(gpu, failed_kernels=tuple(avoided)), tuned, "auto")
        assert (choice.variant, choice.method) == (variant, "direct")
        avoided.append(f"gemm_{variant}")
    with pytest.raises(UnsupportedError, match="every product kernel"):
        choose(problem, replace(gpu, failed_kernels=tuple(avoided)), tuned, "auto")


@pytest.mark.parametrize("text", ["{", '{"version": 2, "avoided": []}', '{"version": 1, "avoided": [3]}'])
def test_a_damaged_record_is_not_ignored(text, tmp_path):
    path = record_path(tmp_path, choose_device().info)
    path.parent.mkdir()
    path.write_text(text)
    assert_refused(clinfer("run", DIGITS, DIGIT, "--cache-dir", tmp_path), "devices --check", status=3)


@pytest.mark.slow
def test_this_device_passes_every_check(tmp_path):
    report = json.loads(succeed("devices", "--check", "--json", "--cache-dir", tmp_path).out)
    assert len(report["checks"]) > 40 and {check["state"] for check in report["checks"]} == {"ok"}


@pytest.mark.parametrize("variant", ["attention_tiled", "attention_register"])
def test_a_substitute_is_tried_on_a_device_that_prefers_the_other(variant):
    assert run_trial(choose_device(), Trial(variant, "buffer", "fp32")).state == "ok"
