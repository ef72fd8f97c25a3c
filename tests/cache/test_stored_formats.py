"""What each version of a format holds, spelled out. Users have such files: add samples, and change none."""

import json
import zipfile

import numpy as np
import pytest

from clinfer.cache.archive import import_cache
from clinfer.cache.store import Store
from clinfer.engine.profile.failed_kernels import with_failed_kernels
from clinfer.engine.profile.tunings import load_tunings, save_tunings
from clinfer.passes import optimise
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.options import Options
from clinfer.schedule.scheduler import schedule
from tests.support.graphs import Const, Net
from tests.support.kernels import network_of

DEVICE = DeviceInfo(
    name="Sample GPU",
    vendor="AMD",
    version="OpenCL 2.0",
    driver="1.0",
    platform="Sample",
    platform_version="OpenCL 2.1",
    kind="gpu",
    compute_units=24,
    vector_width=1,
    max_work_group=256,
    local_memory=32768,
    global_memory=1 << 32,
    max_allocation=1 << 30,
    max_parameters=1024,
    image_width=8192,
    image_height=8192,
    max_read_images=128,
    has_int64=True,
    has_fp64=False,
    has_fp16=False,
    exact_division=True,
    unified_memory=False,
)
TUNINGS_NAME = "tunings/sample-gpu-4c3b1da40a80.json"
TUNINGS = """{"version": 1, "device": "Sample GPU", "records": {
    "storage/fp32/auto/any/50c1f3c8d42bff6b": {"mem": "image"},
    "conv9/fp32/image/1x324x16x72": {
        "form": "register", "tile_rows": 32, "tile_cols": 8, "tile_depth": 0, "item_rows": 2, "item_cols": 8,
        "slices": 1, "stages": 1, "splits": 1, "method": "im2col"},
    "group/fp32/image/Pool/289x16/18496/1": {"group_size": 32}
}}"""
TUNINGS_2 = TUNINGS.replace('"version": 1', '"version": 2').replace('"form"', '"variant"')
TUNINGS_3 = TUNINGS_2.replace('"version": 2', '"version": 3').replace('"tile_depth": 0', '"tile_depth": 32')


def pooled_convolution():
    net, rng = Net(), np.random.default_rng(0)
    x, weight = (rng.standard_normal(shape, np.float32) for shape in [(1, 8, 20, 20), (16, 8, 3, 3)])
    pooled = net.op("MaxPool", net.op("Conv", x, Const(weight)), kernel_shape=[2, 2])
    return optimise(network_of(net, [pooled]))


def as_a_file(cache, text):
    (cache / "tunings").mkdir(parents=True)
    (cache / TUNINGS_NAME).write_text(text)


def in_an_export(cache, text):
    with zipfile.ZipFile(export := cache.with_name("export.zip"), "w") as archive:
        archive.writestr("clinfer-cache.json", '{"version": 1}')
        archive.writestr(TUNINGS_NAME, text)
    import_cache(Store(cache), export)


def in_an_export_beside_new_ones(cache, text):
    save_tunings(cache, DEVICE, {"another problem": {"group_size": 8}})
    in_an_export(cache, text)


def before_more_are_saved(cache, text):
    as_a_file(cache, text)
    save_tunings(cache, DEVICE, {"another problem": {"group_size": 8}})


@pytest.mark.parametrize("text", [TUNINGS, TUNINGS_2, TUNINGS_3], ids=["version 1", "version 2", "version 3"])
@pytest.mark.parametrize(
    "arrive", [as_a_file, in_an_export, in_an_export_beside_new_ones, before_more_are_saved]
)
def test_each_kind_of_tuning_steers_the_plan(tmp_path, arrive, text):
    arrive(tmp_path / "cache", text)
    plan = schedule(pooled_convolution(), DEVICE, Options(), load_tunings(tmp_path / "cache", DEVICE)).plan
    kinds = [layer.kind for layer in plan.layers]
    assert plan.mem == "image"
    assert plan.layers[kinds.index("Conv")].kernel == "im2col + register 32x8x32 by 2x8"
    assert [launch.local_size for launch in plan.launches if launch.layer == kinds.index("Pool")] == [(32,)]


def test_a_failed_self_test_stays_known(tmp_path):
    record = {"version": 1, "device": "Sample GPU", "driver": "1.0", "avoided": ["gemm_tiled/buffer/fp32"]}
    (tmp_path / "checks").mkdir()
    (tmp_path / "checks" / "3017ef5ba014722f.json").write_text(json.dumps(record))
    plans = [
        schedule(pooled_convolution(), d, Options()).plan
        for d in (DEVICE, with_failed_kernels(tmp_path, DEVICE))
    ]
    assert [any(name.startswith("gemm_tiled") for name in plan.kernels) for plan in plans] == [True, False]
