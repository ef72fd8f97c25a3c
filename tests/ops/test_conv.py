"""Convolutions, direct, transposed and deformable, and Col2Im."""

import numpy as np
import pytest

from clinfer import InferenceSession
from clinfer.errors import ModelError
from tests.support.free_graphs import with_free_axes
from tests.support.graphs import (
    Const,
    Net,
    assert_matches,
    check,
    check_device,
    random_array,
    run_onnxruntime,
    single,
)
from tests.support.kernels import network_of

CLOSE = {"atol": 1e-4}


def draw(rng, low, high, count):
    return rng.integers(low, high + 1, count).tolist()


def operand(rng, shape, dtype):
    """Weights are sometimes inputs."""
    array = random_array(rng, shape).astype(dtype)
    return Const(array) if rng.random() < 0.7 else array


def random_conv(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    rank, group = seed % 3 + 1, int(rng.choice([1, 1, 2, 3, 5]))
    depth, fanout = rng.choice([1, 1, 3, 4, 6], 2).tolist()
    settings = {"group": group, "strides": draw(rng, 1, 3, rank)}
    if rng.random() < 0.3:
        settings |= {"auto_pad": str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))}
        settings |= {"strides": draw(rng, 1, 2, rank)}
    else:
        settings |= {"pads": draw(rng, 0, 3, 2 * rank), "dilations": draw(rng, 1, 2, rank)}
    x = random_array(rng, (rng.integers(1, 3), group * depth, *draw(rng, 5, 9, rank))).astype(dtype)
    w = operand(rng, (group * fanout, depth, *draw(rng, 1, 3, rank)), dtype)
    return single("Conv", x, w, operand(rng, group * fanout, dtype) if seed % 2 else None, **settings)


def random_conv_transpose(seed, dtype=np.float32):
    rng = np.random.default_rng(seed)
    rank, group = seed % 3 + 1, int(rng.choice([1, 1, 2, 3]))
    depth, fanout = rng.choice([1, 2, 4, 5], 2).tolist()
    strides, kernel, plane = draw(rng, 1, 3, rank), draw(rng, 1, 4, rank), draw(rng, 5, 7, rank)
    settings = {"group": group, "strides": strides}
    match rng.integers(4):
        case 0:
            kernel = np.maximum(kernel, strides).tolist()
            settings["auto_pad"] = str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))
        case 1:
            cuts = draw(rng, 0, 3, rank)
            settings["output_shape"] = [
                s * (n - 1) + k - c for s, n, k, c in zip(strides, plane, kernel, cuts)
            ]
        case _:
            settings |= {"pads": draw(rng, 0, 2, 2 * rank), "dilations": draw(rng, 1, 2, rank)}
            settings["output_padding"] = rng.integers(strides).tolist()
    x = random_array(rng, (2, group * depth, *plane)).astype(dtype)
    w, bias = operand(rng, (group * depth, fanout, *kernel), dtype), operand(rng, group * fanout, dtype)
    return single("ConvTranspose", x, w, bias if seed % 2 else None, **settings)


def random_deform_conv(seed):
    rng = np.random.default_rng(seed)
    group, offset_group, height, width = draw(rng, 1, 2, 4)
    x, w = random_array(rng, (2, 4, 5, 6)), operand(rng, (6, 4 // group, height, width), np.float32)
    places, taps = (5 + 1 - (height - 1) * 2, (6 + 2 - width) // 2 + 1), offset_group * height * width
    offset, mask = random_array(rng, (2, 2 * taps, *places)) * 2, random_array(rng, (2, taps, *places))
    settings = {"pads": [1, 0, 0, 2], "strides": [1, 2], "dilations": [2, 1], "offset_group": offset_group}
    bias = random_array(rng, 6)
    return single("DeformConv", x, w, offset, bias, mask if seed % 2 else None, group=group, **settings)


def random_col2im(seed, rank=2):
    rng = np.random.default_rng(seed)
    image, block, pads = draw(rng, 5, 8, rank), draw(rng, 1, 3, rank), draw(rng, 0, 2, 2 * rank)
    strides, dilations = draw(rng, 1, 3, rank), draw(rng, 1, 2, rank)
    room = np.add(image, pads[:rank]) + pads[rank:] - np.subtract(block, 1) * dilations - 1
    x = random_array(rng, (2, 3 * np.prod(block), np.prod(room // strides + 1)))
    return single("Col2Im", x, image, block, pads=pads, strides=strides, dilations=dilations)


MAKERS = [random_conv, random_conv_transpose, random_deform_conv, random_col2im]


@pytest.mark.parametrize("make", MAKERS)
def test_random_graphs(make):
    for seed in range(90):
        check(make(seed), **CLOSE)


@pytest.mark.parametrize("make", MAKERS[:2])
def test_on_the_device(make):
    check_device(make(1), **CLOSE)


@pytest.mark.parametrize("make", MAKERS[:2])
@pytest.mark.parametrize(("dtype", "error"), [(np.float64, 1e-4), (np.float16, 5e-2)])
def test_other_types(make, dtype, error):
    for seed in range(12):
        (expected,) = make(seed).run_onnxruntime()
        assert_matches(make(seed, dtype).run_numpy(), [expected.astype(dtype)], error, error)


def test_col2im_of_volumes():
    for seed in range(6):
        net = random_col2im(seed, rank=3)
        assert_matches(net.run_numpy(), net.run_onnx_reference())


def test_same_padding_allows_for_dilation():
    rng = np.random.default_rng(0)
    x, w = random_array(rng, (1, 2, 9)), random_array(rng, (3, 2, 2))
    for auto_pad, pads in (("SAME_UPPER", [1, 2]), ("SAME_LOWER", [2, 1])):
        expected = single("Conv", x, w, dilations=[3], pads=pads).run_onnxruntime()
        assert_matches(single("Conv", x, w, dilations=[3], auto_pad=auto_pad).run_numpy(), expected)


@pytest.mark.parametrize("rank", [1, 3])
def test_deform_conv_with_whole_offsets_is_a_shifted_conv(rank):
    rng = np.random.default_rng(rank)
    x, w = random_array(rng, (1, 2, *[5] * rank)), random_array(rng, (3, 2, *[2] * rank))
    offset = np.zeros((1, 2**rank * rank, *[4] * rank), np.float32)
    offset[:, ::rank] = -1
    (padded,) = single("Conv", x, w, pads=[1] + [0] * (2 * rank - 1)).run_onnxruntime()
    assert_matches(single("DeformConv", x, w, offset).run_numpy(), [padded[:, :, :4]])


def test_a_signal_wider_than_any_image():
    rng = np.random.default_rng(0)
    net = Net()
    y = net.op("Conv", random_array(rng, (1, 1, 140_001)), Const(random_array(rng, (5, 1, 7))), strides=[2])
    net.op("ConvTranspose", y, Const(random_array(rng, (5, 2, 4))), strides=[2], pads=[1, 1])
    check_device(net, **CLOSE)


def test_rearranged_weights_are_shared_between_input_shapes():
    net = single("ConvTranspose", np.ones((1, 8, 4, 4), np.float32), Const(np.ones((8, 8, 2, 2)), np.float32))
    weights = [layer.weight for layer in network_of(net, []).layers if layer.kind == "Conv"]
    assert [tensor.value.label is not None for tensor in weights] == [True]


def test_empty_inputs():
    ones = np.ones((3, 3, 2, 2), np.float32)
    for op, size in (("Conv", 3), ("ConvTranspose", 5)):
        (y,) = single(op, np.ones((0, 3, 4, 4), np.float32), ones).run_numpy()
        assert y.shape == (0, 3, size, size)
    bias = np.float32([1, 2, 3])
    (y,) = single("Conv", np.ones((1, 0, 2, 2), np.float32), ones[:, :0], bias).run_numpy()
    np.testing.assert_array_equal(y.ravel(), bias)


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
@pytest.mark.parametrize(
    ("weights", "settings", "cause"),
    [
        ((3, 3, 3, 3), {}, "channels"),
        ((4, 4, 3), {}, "rank"),
        ((4, 4, 3, 3), {"group": 0}, "groups"),
        ((4, 4, 3, 3), {"strides": [0, 1]}, "strides"),
        ((4, 4, 3, 3), {"pads": [1, 1]}, "pads"),
        ((4, 4, 3, 3), {"kernel_shape": [2, 2]}, "kernel_shape"),
        ((4, 4, 3, 3), {"auto_pad": "SAME"}, "auto_pad"),
    ],
)
def test_bad_nodes_are_refused(op, weights, settings, cause):
    with pytest.raises(ModelError, match=cause):
        single(op, np.ones((1, 4, 5, 5), np.float32), np.ones(weights, np.float32), **settings).run_numpy()


@pytest.mark.parametrize(("size", "stride", "taps"), [(16, 8, 4), (4, 12, 1), (16, 6, 16), (10, 4, 10)])
def test_a_mono_signal_is_convolved_four_samples_at_a_time(size, stride, taps):
    rng = np.random.default_rng(size + stride)
    net = single(
        "Conv", random_array(rng, (2, 1, 67)), Const(random_array(rng, (5, 1, size))), strides=[stride]
    )
    assert [x.window.taps for x in network_of(net, []).layers if x.kind == "Conv"] == [taps]
    model = with_free_axes(net.model(), {"x0": ("batch", None, "samples")})
    session = InferenceSession(model)
    for shape in [(2, 1, 67), (1, 1, 64), (3, 1, size), (1, 1, 101), (2, 1, 200)]:
        feeds = {"x0": random_array(rng, shape)}
        assert_matches(session.run(None, feeds), run_onnxruntime(model, feeds), **CLOSE)
