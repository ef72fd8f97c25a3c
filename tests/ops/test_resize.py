"""Resize, Upsample, GridSample and AffineGrid."""

from itertools import product

import numpy as np
import pytest

from clinfer.errors import ModelError
from tests.support.graphs import Const, Net, assert_matches, check, check_device, random_array, single

TRANSFORMS = ["half_pixel_symmetric", "half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def random_resize(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    mode = ["nearest", "linear", "cubic"][seed % 3]
    x = random_array(rng, rng.integers(3, 9, rng.integers(1, 5)), dtype)
    axes = rng.permutation(x.ndim)[: rng.integers(1, x.ndim + 1)]
    # The reference's rounding upsets exact ties, which sizes and the symmetric transform produce.
    by_scales = mode == "nearest" or rng.random() < 0.5
    transform = str(rng.choice([*TRANSFORMS[mode == "nearest" or not by_scales :], "tf_crop_and_resize"]))
    settings = {"mode": mode, "coordinate_transformation_mode": transform, "axes": (axes - x.ndim).tolist()}
    if mode == "nearest":
        settings["nearest_mode"] = str(rng.choice(ROUNDINGS))
    else:
        settings |= {"antialias": int(rng.integers(2)), "exclude_outside": int(rng.integers(2))}
        settings["cubic_coeff_a"] = float(rng.choice([-0.5, -0.75]))
    roi = scales = sizes = None
    if transform == "tf_crop_and_resize":
        roi = Const([*rng.uniform(-0.2, 0.4, len(axes)), *rng.uniform(0.6, 1.2, len(axes))], np.float32)
        settings["extrapolation_value"] = 7.0
    if by_scales:
        scales = Const(rng.uniform(0.4, 2.5, len(axes)), np.float32)
    else:
        sizes = rng.integers(3, 12, len(axes)).tolist()
        settings["keep_aspect_ratio_policy"] = str(rng.choice(["stretch", "not_larger", "not_smaller"]))
    return single("Resize", x, roi, scales, sizes, **settings)


def test_resize():
    for seed in range(300):
        net = random_resize(seed)
        assert_matches(net.run_numpy(), net.run_onnx_reference())


def test_resize_on_the_device():
    for seed in range(3):
        net = random_resize(seed)
        check_device(net, expected=net.run_onnx_reference())


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.float64])
def test_resize_of_other_types(dtype):
    for seed in range(20):
        net = random_resize(seed, dtype)
        (got,), (expected,) = net.run_numpy(), net.run_onnx_reference()
        assert got.dtype == dtype
        error = 1e-5 * np.abs(expected.astype(float)).max() + (dtype != np.float64)
        np.testing.assert_allclose(got.astype(float), expected, atol=error)


@pytest.mark.parametrize("rounding", ROUNDINGS)
def test_ties_follow_the_given_scale(rounding):
    x = np.arange(30, dtype=np.float32)
    cases = product([0.5, 0.6, 0.7, 0.75, 1.2, 1.5, 2, 3], ["half_pixel", "asymmetric"])
    for scale, transform in [*cases, *product([0.5, 0.75, 1.5], ["tf_half_pixel_for_nn"])]:
        settings = {"nearest_mode": rounding, "coordinate_transformation_mode": transform}
        check(single("Resize", x, Const([], np.float32), Const([scale], np.float32), opset=11, **settings))


def test_ties_from_sizes_are_exact():
    for length, size in product(range(1, 15), repeat=2):
        (y,) = single(
            "Resize", np.arange(length), None, None, [size], nearest_mode="round_prefer_ceil"
        ).run_numpy()
        np.testing.assert_array_equal(y, (2 * np.arange(size) + 1) * length // (2 * size))


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_older_operators(mode):
    x = random_array(np.random.default_rng(0), (1, 2, 5, 7))
    check(single("Upsample", x, scales=[1.0, 1.0, 2.0, 1.5], mode=mode, opset=7))
    check(single("Upsample", x, Const([1, 1, 2.5, 3], np.float32), mode=mode, opset=9))
    check(single("Resize", x, Const([1, 1, 0.6, 1.7], np.float32), mode=mode, opset=10))


def test_resize_between_convolutions():
    rng = np.random.default_rng(0)
    net = Net()
    y = net.op("Conv", random_array(rng, (1, 2, 5, 6)), Const(random_array(rng, (5, 2, 1, 1))))
    y = net.op("Resize", y, None, Const([1, 1, 2, 2], np.float32))
    y = net.op("Resize", y, None, np.float32([1, 1, 1.3, 0.8]), mode="linear")
    net.op("Conv", y, Const(random_array(rng, (3, 5, 3, 3))))
    check_device(net, atol=1e-4)


def random_grid_sample(rank, mode, padding, align):
    rng = np.random.default_rng(rank)
    x, grid = random_array(rng, (2, 3, *[5, 4, 3][:rank])), random_array(rng, (2, *[4] * rank, rank)) * 1.5
    return single("GridSample", x, grid, mode=mode, padding_mode=padding, align_corners=align)


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_grid_sample(mode, padding):
    for rank, align in product([2] if mode == "cubic" else [2, 3], [0, 1]):
        check(random_grid_sample(rank, mode, padding, align))


def test_grid_sample_on_the_device():
    check_device(random_grid_sample(2, "cubic", "reflection", 0))
    x, far = np.ones((1, 1, 2, 2), np.float32), np.float32([1e30, 0, 0, -1e30]).reshape(1, 1, 2, 2)
    check_device(single("GridSample", x, far), expected=[np.zeros((1, 1, 1, 2), np.float32)])


@pytest.mark.parametrize("size", [[2, 1, 3, 4], [2, 1, 2, 3, 5]])
@pytest.mark.parametrize("align", [0, 1])
def test_affine_grid(size, align):
    theta = random_array(np.random.default_rng(0), (2, len(size) - 2, len(size) - 1))
    check(single("AffineGrid", theta, size, align_corners=align))


@pytest.mark.parametrize(
    ("scales", "sizes", "cause"),
    [
        ([1, 0], None, "positive"),
        ([2], None, "1 scales"),
        ([2, 2], [4, 4], "not both"),
        ([], [-1, 2], "counts"),
    ],
)
def test_bad_nodes_are_refused(scales, sizes, cause):
    with pytest.raises(ModelError, match=cause):
        single("Resize", np.ones((2, 2), np.float32), None, Const(scales, np.float32), sizes).run_numpy()
