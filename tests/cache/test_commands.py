"""`clinfer cache`."""

import json
import shutil

import numpy as np
import onnx.parser
import pytest

from clinfer.engine import builtin
from tests.support.cached import Site, warm_site, weights_for
from tests.support.commands import clinfer


def cache(site, *arguments, status=0):
    result = clinfer("cache", *arguments, "--cache-dir", site.cache)
    assert result.status == status
    return json.loads(result.out) if "--json" in arguments else result.out + result.err


def assert_warm(site, *arguments, **options):
    assert not site.start(*arguments, require_cache=True, **options).planned


def test_warm_covers_each_chosen_shape_and_precision(tmp_path):
    site = Site(tmp_path)
    flags = ["--dim", "batch=2", "--dim", "batch=4", "--precision", "fp32", "--precision", "fp16", "--json"]
    report = cache(site, "warm", site.model, *flags)
    assert len(report["results"]) == 4 and report["programs_compiled"] >= 2
    for precision in ("fp32", "fp16"):
        assert_warm(site, precision=precision)
        assert_warm(site, np.tile(site.x, (2, 1)), precision=precision)
    assert cache(site, "warm", site.model, *flags)["programs_compiled"] == 0


def test_warm_covers_lists_and_ranges_with_few_plans(tmp_path):
    site = Site(tmp_path)
    (ranged, single) = cache(site, "warm", site.model, "--dim", "batch=1:300,1000", "--json")["results"]
    assert ranged["ranges"] == {"batch": "1:300"} and ranged["plans"] <= 12
    assert single["inputs"] == {"x": [1000, 24]}
    for batch in (1, 2, 3, 17, 64, 65, 300, 1000):
        assert_warm(site, np.random.default_rng(batch).standard_normal((batch, 24), np.float32))


@pytest.mark.parametrize("sizes", ["9:2", "1:", "1:9:0", "1:2:3:4", "-1:4", "2,,3", "a:b"])
def test_a_bad_list_or_range_is_refused(tmp_path, sizes):
    site = warm_site(tmp_path)
    assert "--dim" in cache(site, "warm", site.model, "--dim", f"batch={sizes}", status=2)


def test_a_symbolic_batch_is_warmed_at_one(tmp_path):
    site = warm_site(tmp_path)
    assert "guessed batch=1" in cache(site, "warm", site.model)
    assert_warm(site, site.x[:1])


def test_warm_alone_repeats_what_the_cache_remembers(tmp_path, monkeypatch):
    monkeypatch.setattr(builtin, "NAMES", ())
    site = Site(tmp_path)
    site.start(conv="direct")
    site.model = site.model.rename(tmp_path / "moved.onnx")
    site.start(conv="direct")
    site.save(weights_for(3))
    assert f"skipping {tmp_path / 'model.onnx'}" in cache(site, "warm")
    assert_warm(site, conv="direct")


def test_warm_alone_takes_the_branch_that_was_served(tmp_path, monkeypatch):
    monkeypatch.setattr(builtin, "NAMES", ())
    site = Site(tmp_path)
    text = """<ir_version: 9, opset_import: ["" : 18]> m (float[n] x, int64 rate) => (float[] y) {
        usual = Constant<value = int64 {16000}>()  fits = Equal(rate, usual)
        y = If(fits) <then_branch = a () => (float[] t) { t = Sin(x) },
            else_branch = b () => (float[] t) {
                s = Constant<value = int64[1] {7}>()  t = Reshape(x, s) }> }"""
    onnx.save(onnx.parser.parse_model(text), site.model)
    feeds = {"x": site.x[0], "rate": np.array(16000)}
    site.session().run(None, feeds)
    shutil.rmtree(site.cache / "entries-v1" / "programs")
    cache(site, "warm")
    np.testing.assert_allclose(
        site.session(require_cache=True).run(None, feeds)[0], np.sin(site.x[0]), atol=1e-6
    )


def test_warm_goes_past_a_bad_model(tmp_path):
    site = warm_site(tmp_path)
    site.save(weights_for(3))
    assert "absent.onnx" in cache(site, "warm", "absent.onnx", site.model, "--dim", "batch=2", status=2)
    assert_warm(site)


@pytest.mark.filterwarnings("ignore:cannot use the cache")
def test_warm_fails_when_nothing_can_be_kept(tmp_path):
    site = Site(tmp_path)
    site.cache.touch()
    assert "could not keep" in cache(site, "warm", site.model, status=3)


def test_info_says_what_each_entry_serves(tmp_path):
    site = Site(tmp_path)
    assert cache(site, "info", "--json")["entries"] == [] and not site.cache.exists()
    site.start()
    report = cache(site, "info", "--json")
    assert report["bytes"] == sum(path.stat().st_size for path in site.cache.rglob("*") if path.is_file())
    assert f"{site.model} x=2x24, fp32" in cache(site, "info", "--details")
    assert [line.split()[0] for line in cache(site, "info").splitlines()[1:]] == ["model", "shared"]
    assert f"{site.model}, 1 plan\n" in cache(site, "info")
    site.files("plans")[0].write_bytes(b"")
    assert "damaged" in cache(site, "info")


def test_export_clear_and_import_give_a_warm_start_elsewhere(tmp_path):
    here, there = warm_site(tmp_path / "here"), Site(tmp_path / "there")
    cache(here, "export", tmp_path / "warm.zip")
    cache(here, "clear")
    assert list(here.cache.iterdir()) == []
    cache(there, "import", tmp_path / "warm.zip")
    report = there.run("--require-cache")
    assert report["programs_compiled"] == report["timings_ms"]["compile"] == 0
    assert "cannot write" in cache(there, "export", tmp_path / "absent" / "warm.zip", status=2)
