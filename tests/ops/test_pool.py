"""Pooling under windows, over whole pictures and over regions."""

import numpy as np
import pytest

from clinfer.errors import InputError, ModelError
from tests.support.graphs import Const, assert_matches, check, check_device, random_array, single


def random_pool(op, seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    rank = seed % 3 + 1
    kernel = rng.integers(1, 4, rank)
    settings = {"kernel_shape": kernel.tolist(), "strides": rng.integers(1, 4, rank).tolist()}
    if rng.random() < 0.25:
        settings["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
        settings["strides"] = np.minimum(settings["strides"], kernel).tolist()
    else:
        settings["pads"] = rng.integers(np.tile(kernel, 2)).tolist()
        settings |= {"dilations": rng.integers(1, 3, rank).tolist(), "ceil_mode": int(rng.integers(2))}
    choice = int(rng.integers(2))
    settings |= {
        "MaxPool": {"storage_order": choice, "outputs": 2},
        "AveragePool": {"count_include_pad": choice},
        "LpPool": {"p": int(rng.integers(1, 4))},
    }[op]
    x = random_array(rng, (2, rng.integers(1, 7), *rng.integers(5, 10, rank)), dtype)
    # Padding must not win over negative pixels, and ties go to the first pixel.
    return single(op, np.round(x - 2) if op == "MaxPool" and x.dtype.kind == "f" else x, **settings)


def random_regions(op, seed, wrap=Const):
    rng = np.random.default_rng(seed)
    x, items = random_array(rng, (2, 3, 11, 9)), rng.integers(2, size=5)
    corners = rng.uniform(-4, 14, (5, 2))
    rois = np.hstack([corners, corners + rng.uniform(0, 18, (5, 2))]).astype(np.float32)
    if op == "MaxRoiPool":
        rois = np.hstack([items[:, None], rois]).astype(np.float32)
        return single(op, x, wrap(rois), pooled_shape=[2, 3], spatial_scale=0.5)
    settings = {"mode": ["avg", "max"][seed % 2], "sampling_ratio": seed % 3, "spatial_scale": 0.5}
    if seed % 5:
        settings["coordinate_transformation_mode"] = str(rng.choice(["half_pixel", "output_half_pixel"]))
    opset = 16 if seed % 10 else 10
    return single(op, x, wrap(rois), items, output_height=2, output_width=3, opset=opset, **settings)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_windows(op):
    for seed in range(120):
        check(random_pool(op, seed))


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_windows_on_the_device(op):
    check_device(random_pool(op, 1))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.float64])
def test_max_pool_of_other_types(dtype):
    for seed in range(15):
        check(random_pool("MaxPool", seed, dtype))
    if dtype == np.int8:
        net = random_pool("MaxPool", 4, dtype)
        assert_matches(net.run_device(mem="image", precision="fp16"), net.run_onnxruntime())


@pytest.mark.parametrize("op", ["GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool"])
def test_global_pools(op):
    rng = np.random.default_rng(0)
    for plane in [(7,), (3, 5), (2, 3, 4)]:
        check(single(op, random_array(rng, (2, 3, *plane)) - 3))


@pytest.mark.parametrize("settings", [{}, {"kernel_shape": [90, 90]}])
def test_large_averages_are_summed_in_float32(settings):
    x = np.random.default_rng(0).uniform(20, 40, (1, 3, 90, 90))
    op, mean = "AveragePool" if settings else "GlobalAveragePool", x.mean((2, 3), keepdims=True)
    check_device(single(op, x.astype(np.float16), **settings), expected=[mean.astype(np.float16)])
    halved = single(op, x.astype(np.float32), **settings).run_device(precision="fp16")
    assert_matches(halved, [mean.astype(np.float32)], rtol=2e-3)


@pytest.mark.parametrize("op", ["RoiAlign", "MaxRoiPool"])
def test_regions(op):
    for seed in range(40):
        check(random_regions(op, seed))


@pytest.mark.parametrize("op", ["RoiAlign", "MaxRoiPool"])
def test_regions_given_at_run_time(op):
    check_device(random_regions(op, 6, wrap=np.asarray))


def test_a_region_outside_the_batch_is_an_error():
    x, rois = np.ones((2, 1, 4, 4), np.float32), np.float32([[0, 0, 3, 3]])
    with pytest.raises(InputError, match="batch index"):
        single("RoiAlign", x, rois, np.int64([2]), sampling_ratio=1).run_numpy()


def test_empty_inputs():
    x = np.ones((0, 3, 4, 4), np.float32)
    for op in ("MaxPool", "AveragePool", "LpPool"):
        assert single(op, x, kernel_shape=[2, 2]).run_numpy()[0].shape == (0, 3, 3, 3)
    no_regions = single("RoiAlign", np.ones((1, 3, 4, 4), np.float32), x[:, 0, 0], np.int64([]))
    assert no_regions.run_numpy()[0].shape == (0, 3, 1, 1)


@pytest.mark.parametrize(("kernel", "cause"), [([2], "axes"), ([0, 1], "below 1"), ([9, 9], "does not fit")])
def test_bad_windows_are_refused(kernel, cause):
    with pytest.raises(ModelError, match=cause):
        single("MaxPool", np.ones((1, 1, 4, 4), np.float32), kernel_shape=kernel).run_numpy()
