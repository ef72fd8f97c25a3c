"""A plan uses what its device offers and `--disable` leaves, whoever made the device."""

import ast
import os
import re
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

from clinfer.engine.device.executor import Engine
from clinfer.errors import ClinferError
from clinfer.ir.reference import evaluate_network
from clinfer.passes import optimise
from clinfer.plan.capabilities import POCL
from clinfer.plan.options import CAPABILITIES, Options
from clinfer.resources import PACKAGE
from clinfer.runtime.devices import choose_device
from clinfer.schedule.scheduler import VARIANTS, schedule
from clinfer.tools.selftest.samples import sample_for
from generators import variant_table
from tests.schedule.test_tensor_core_choice import HOPPER, large_products
from tests.support import kernels
from tests.support.cached import copy_of_clinfer
from tests.support.graphs import Net

ALONE_AND_TOGETHER = [*((name,) for name in CAPABILITIES), CAPABILITIES]


def variants_on(device, *disable):
    networks = [sample_for(name).network() for name in ("attention_split", "attention_tiled", "reduce_rows")]
    networks.append(kernels.network_of(*large_products(256, 256, 256)))
    plans = [schedule(optimise(x), device, Options(disable=disable), {}, None).plan for x in networks]
    sources = {name: source for plan in plans for name, source in plan.kernels.items()}
    shuffles = any("SHUFFLED 32" in text for name, text in sources.items() if name.startswith("reduce"))
    return {name.rpartition("_")[0] for name in sources} | ({"shuffles"} if shuffles else set())


@pytest.mark.parametrize(
    ("disable", "gone", "kept"),
    [
        ((), set(), {"gemm_tensor", "attention_tensor", "attention_split", "shuffles"}),
        (("matrix",), {"gemm_tensor", "attention_tensor"}, {"gemm_tiled", "attention_split", "shuffles"}),
        (("subgroups",), {"shuffles"}, {"gemm_tensor", "attention_split"}),
        (("matrix", "local"), {"gemm_tiled", "attention_tiled"}, {"gemm_register", "attention_register"}),
    ],
)
def test_disabling_one_leaves_the_others(disable, gone, kept):
    assert variants_on(HOPPER, *disable) & (gone | kept) == kept


def test_an_unknown_name_is_refused_with_the_known_ones():
    with pytest.raises(ClinferError, match=rf"'tensor'.*{', '.join(CAPABILITIES)}"):
        Options(disable=("tensor",))


def test_another_driver_of_an_nvidia_gpu_gets_no_assembly():
    jetson = replace(HOPPER, platform=POCL)
    assert all(VARIANTS[name].needs in ((), ("local",)) for name in variants_on(jetson))
    net, x = Net(), kernels.normal(np.random.default_rng(0), 4, 1000)
    engine = kernels.engine_for("desktop", {"vendor": "NVIDIA", "platform": POCL, "compute_capability": 72})
    results, _ = kernels.run(engine, net, net.op("Softmax", x))
    kernels.assert_close(results, [kernels.softmax(x)], kernels.LIMITS["fp32"])


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("variant", {x.sample: x.name for x in VARIANTS.values() if x.sample}.values())
def test_every_kind_of_work_is_right_without_each(variant, precision):
    sample = sample_for(variant)
    expected = evaluate_network(sample.network(), sample.feeds)
    for disable in ALONE_AND_TOGETHER:
        engine = Engine(choose_device(), Options(precision=precision, disable=disable))
        engine.programs = kernels.programs_of(engine.device)
        results = engine.replay(engine.compile(sample.network())).run(sample.feeds)
        for name, wanted in expected.items():
            limit = 10 * kernels.LIMITS[precision] if wanted.dtype.kind == "f" else 0
            np.testing.assert_allclose(results[name], wanted, 0, limit * np.abs(wanted).max(), str(disable))


def reads_a_name(node):
    if isinstance(node, ast.Attribute):
        return re.search(
            r"(?<!^sys)\.(vendor|platform|platform_version|driver|traits\.name)$", ast.unparse(node)
        )
    makers = r"(?i)\b(nvidia|amd|radeon|gfx\d+|intel|adreno|qualcomm|mali|apple|portable computing|pocl)\b"
    return isinstance(node, ast.Constant) and re.search(makers, str(node.value))


def compares_a_name(node):
    is_search = isinstance(node, ast.Call) and ast.unparse(node.func).endswith(
        ("startswith", "search", "match")
    )
    return (is_search or isinstance(node, ast.Compare | ast.Match)) and any(map(reads_a_name, ast.walk(node)))


def test_names_are_compared_in_two_places_only():
    found = {
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        if path.parent.name != "drivers" and any(map(compares_a_name, ast.walk(ast.parse(path.read_bytes()))))
    }
    assert found == {"plan/capabilities.py", "plan/device_info.py"}  # the second for what `--device` says


def test_a_new_variant_is_a_kernel_and_a_planner(tmp_path):
    environment, package = os.environ | copy_of_clinfer(tmp_path), tmp_path / "clinfer"
    for model in (package / "schedule" / "layers" / "stem.py", package / "cl" / "conv" / "conv_stem.cl"):
        text = model.read_text(encoding="utf-8").replace("conv_stem", "conv_new").replace("rank=3", "rank=-1")
        model.with_stem("conv_new").write_text(text.replace('on="cpu"', 'on="any"'), encoding="utf-8")
    script = """
from clinfer.runtime.devices import choose_device
from clinfer.tools.selftest.trials import run_trial, trials_for
device = choose_device()
print(run_trial(device, next(x for x in trials_for(device.info) if x.variant == "conv_new")).state)
"""
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
        == "ok\n"
    )


def test_the_table_of_variants_is_current():
    assert variant_table.PAGE.read_text(encoding="utf-8") == variant_table.page(), "run `make variant-table`"
