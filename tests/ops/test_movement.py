import numpy as np
import pytest

from clinfer.errors import InputError, ModelError
from tests.support import kernels
from tests.support.graphs import (
    ALL_TYPES,
    Const,
    Net,
    assert_matches,
    check,
    check_device,
    random_array,
    random_shape,
    single,
)

LARGEST = 2**63 - 1


def scrambled(net, rng, x):
    """`x` as a view with permuted and reversed strides."""
    order = rng.permutation(x.ndim)
    if x.ndim == 0:
        return net.name(x)
    stored = np.flip(x, 0).transpose(order).copy()
    view = net.op("Transpose", stored, perm=np.argsort(order).tolist())
    return net.op("Slice", view, [-1], [-LARGEST], [0], [-1])


def some_axes(rng, rank):
    axes = rng.permutation(rank)[: rng.integers(1, rank + 1)]
    return (axes - rank * rng.integers(0, 2, axes.size)).tolist()


def step(net, rng, name, x):
    """Append a random operator, and return its output with the value that NumPy gives it."""
    axis = int(rng.integers(-x.ndim, x.ndim))
    size = x.shape[axis]
    match rng.integers(10):
        case 0:
            order = rng.permutation(x.ndim).tolist()
            return net.op("Transpose", name, perm=order), x.transpose(order)
        case 1:
            return net.op("Flatten", name, axis=axis), x.reshape(np.prod(x.shape[:axis], dtype=int), -1)
        case 2:
            shape = rng.permutation(x.shape).tolist()
            return net.op("Reshape", name, [-1, *shape[1:]]), x.reshape(shape)
        case 3:
            wide = np.expand_dims(x, axis)
            shape = [2 if size == 1 else size for size in wide.shape]
            return net.op("Expand", net.op("Unsqueeze", name, [axis]), shape), np.broadcast_to(wide, shape)
        case 4:
            repeats = rng.integers(1, 3, x.ndim).tolist()
            return net.op("Tile", name, repeats), np.tile(x, repeats)
        case 5:
            other = random_array(rng, x.take([0, 0], axis).shape, x.dtype)
            return net.op("Concat", name, other, name, axis=axis), np.concatenate([x, other, x], axis)
        case 6:
            indices = rng.integers(-size, size, random_shape(rng, 1, 2, 2))
            given = Const(indices) if rng.random() < 0.5 else indices
            return net.op("Gather", name, given, axis=axis), x.take(indices, axis)
        case 7:
            mode, margin = rng.choice(["constant", "edge", "reflect", "wrap"]), rng.integers(0, 7, 2).tolist()
            widths = [margin if a == axis % x.ndim else (0, 0) for a in range(x.ndim)]
            return net.op("Pad", name, margin, None, [axis], mode=str(mode)), np.pad(x, widths, mode)
        case 8:
            cut = int(rng.integers(size))
            parts = net.op("Split", name, [cut, size - cut], axis=axis, outputs=2)
            return parts[1], np.split(x, [cut], axis)[1]
    return net.op("Slice", name, [-1], [-LARGEST], [axis], [-2]), x.take(range(size - 1, -1, -2), axis)


def chain(seed, dtype):
    rng, net = np.random.default_rng(seed), Net()
    x = random_array(rng, random_shape(rng, 1, 8, 3), dtype)
    name = net.name(x)
    for _ in range(4):
        name, x = step(net, rng, name, x)
    return net, name, x


@pytest.mark.parametrize("dtype", ALL_TYPES)
def test_random_chains(dtype):
    for seed in range(25):
        net, name, expected = chain([seed, ALL_TYPES.index(dtype)], dtype)
        assert_matches(net.run_numpy(name), [expected], rtol=0)


@pytest.mark.parametrize(
    ("seed", "dtype"), list(enumerate([np.float32, np.float32, np.float16, np.int64, np.bool_]))
)
def test_random_chains_on_the_device(seed, dtype):
    net, name, expected = chain(seed, dtype)
    check_device(net, name, expected=[expected], rtol=0)


def test_slices():
    rng = np.random.default_rng(0)
    for _ in range(150):
        x, net = random_array(rng, random_shape(rng, 1, 4)), Net()
        axes = some_axes(rng, x.ndim)
        steps = rng.choice([1, 2, 3, -1, -2, 1000, -1000], len(axes)).tolist()
        starts = rng.choice([*range(-7, 8), LARGEST, -LARGEST], len(axes)).tolist()
        ends = [int(rng.choice([*range(-7, 8), LARGEST if s > 0 else -LARGEST - 1])) for s in steps]
        net.op("Slice", scrambled(net, rng, x), starts, ends, axes, steps)
        check(net)


def test_slice_bounds_given_at_run_time():
    x = random_array(np.random.default_rng(1), (6, 7))
    check_device(single("Slice", x, np.int64([-4, -1]), np.int64([LARGEST, 1]), [0, -1], np.int64([1, -2])))


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "wrap"])
def test_pads_may_be_negative(mode):
    rng = np.random.default_rng(2)
    for _ in range(20):
        x, net = random_array(rng, random_shape(rng, 1, 4, 7, 5)), Net()
        pads, fill = rng.integers(-1, 4, (2, x.ndim)), np.float32(1.5)
        net.op("Pad", scrambled(net, rng, x), pads.ravel().tolist(), fill, mode=mode)
        kept = x[tuple(slice(max(-a, 0), n + min(b, 0)) for n, a, b in zip(x.shape, *pads))]
        options = {"constant_values": fill} if mode == "constant" else {}
        assert_matches(net.run_numpy(), [np.pad(kept, pads.clip(0).T, mode, **options)])


@pytest.mark.parametrize("count", [1, 2, 9, 70])
def test_concat_of_many_parts_some_empty(count):
    rng = np.random.default_rng(count)
    parts = [random_array(rng, (2, rng.integers(4), 3)) for _ in range(count)]
    check(single("Concat", *(Const(p) if rng.random() < 0.3 else p for p in parts), axis=-2))


@pytest.mark.parametrize(("joined", "parted"), [((3, 2, 5), (1, 6, 3)), ((4, 1), (2, 2, 1))])
def test_channel_boundaries_inside_a_texel(joined, parted):
    rng, net = np.random.default_rng(3), Net()
    x = net.name(random_array(rng, (2, 3, 4, 5)))
    parts = [net.op("Conv", x, Const(random_array(rng, (n, 3, 1, 1)))) for n in joined]
    pieces = net.op("Split", net.op("Concat", *parts, axis=1), parted, axis=1, outputs=3)
    outputs = [net.op("Conv", p, Const(random_array(rng, (2, n, 1, 1)))) for p, n in zip(pieces, parted)]
    check_device(net, *outputs)


def test_gathers():
    rng = np.random.default_rng(4)
    for _ in range(40):
        x = random_array(rng, random_shape(rng, 1, 5), rng.choice([np.float32, np.int64]))
        axis, net = int(rng.integers(-x.ndim, x.ndim)), Net()
        name, size = scrambled(net, rng, x), x.shape[axis]
        smaller = [7 if a == axis % x.ndim else rng.integers(1, n + 1) for a, n in enumerate(x.shape)]
        batch = int(rng.integers(x.ndim))
        sizes = x.shape[batch : rng.integers(batch, x.ndim) + 1]
        tuples = np.stack([rng.integers(-n, n, (*x.shape[:batch], 3)) for n in sizes], -1)
        outputs = [
            net.op("Gather", name, rng.integers(-size, size, random_shape(rng, 0, 2), np.int32), axis=axis),
            net.op("Gather", name, Const(rng.integers(-size, size)), axis=axis),
            net.op("GatherElements", name, rng.integers(-size, size, smaller), axis=axis),
            net.op("GatherND", name, tuples, batch_dims=batch),
        ]
        check(net, *outputs)


RNG = np.random.default_rng(5)
X = random_array(RNG, (2, 8, 4, 6))
EMPTY = np.zeros((2, 0, 3), np.float32)
AGAINST_ONNXRUNTIME = [
    *(single("DepthToSpace", X, blocksize=2, mode=mode) for mode in ("DCR", "CRD")),
    single("SpaceToDepth", X, blocksize=2),
    *(single("Trilu", X, np.int64(k), upper=upper) for k in (-2, 0, 1, 2**40) for upper in (0, 1)),
    *(single("OneHot", np.int64([[1, -1], [7, -9]]), Const(4), X[0, 0, 0, :2], axis=a) for a in (0, 1, -1)),
    single("ReverseSequence", X, np.int64([3, 8]), batch_axis=0, time_axis=1),
    single("ReverseSequence", X, RNG.integers(1, 3, 8)),
    single("CenterCropPad", X, [3, 9], axes=[1, -1]),
    single("EyeLike", X[0, 0], k=-1, dtype=7),
    single("Shape", X, start=-3, end=9),
    single("Size", X),
    single("Range", Const(10), Const(-3), Const(-4)),
    single("Range", Const(2**60), Const(2**60 + 2**12), Const(2**10)),
    single("Range", *(Const(number, np.float32) for number in (0.5, 3.2, 0.3))),
    single("ConstantOfShape", [2, 3], value=np.int64([2**60 + 1])),
    single("ConstantOfShape", []),
    single("Constant", value_floats=[1.5, 2.0]),
    single("Constant", value_int=3),
    single("Reshape", X, [0, -1, 0]),
    single("Reshape", EMPTY, [0, 5], allowzero=1),
    single("Squeeze", X[:1, :, :1]),
    single("Split", X, axis=1, num_outputs=3, outputs=3),
    single("Split", X, axis=-1, outputs=2, opset=13),
    single("Expand", X[:, :1], [3, 1, 2, 1, 1]),
    single("Tile", X, [1, 0, 2, 1]),
    single("Pad", EMPTY, [0, 1, 0, 0, 1, 0]),
    single("Gather", X, np.zeros((0, 2), np.int64), axis=1),
    single("Transpose", EMPTY),
    single("Squeeze", X[:1, :, :1], axes=[2], opset=7),
    single("Unsqueeze", X, axes=[5, 0], opset=7),
    single("Slice", X, starts=[1, -3], ends=[99, -1], axes=[1, 3], opset=7),
    single("Split", X, split=[3, 5], axis=1, outputs=2, opset=7),
    single("Pad", X, pads=[0, 0, 1, 2, 0, 0, 3, 0], value=2.0, opset=7),
]


@pytest.mark.parametrize("net", AGAINST_ONNXRUNTIME, ids=lambda net: net.nodes[0].op_type)
def test_attributes_and_old_versions(net):
    check(net)


@pytest.mark.parametrize("mode", ["DCR", "CRD"])
def test_space_to_depth_undoes_depth_to_space_with_channels_last(mode):
    net = Net(28)
    x = net.op("Transpose", X.transpose(0, 2, 3, 1).copy(), perm=[0, 3, 1, 2])
    spread = net.op("DepthToSpace", x, blocksize=2, mode=mode)
    back = net.op("SpaceToDepth", spread, blocksize=2, mode=mode)
    expected = single("DepthToSpace", X, blocksize=2, mode=mode).run_onnxruntime()
    assert_matches(net.run_numpy(spread, back), [*expected, X])


@pytest.mark.parametrize(("mode", "starts"), [("linear", [5, 0]), ("circular", [7, 19])])
def test_tensor_scatter(mode, starts):
    update, expected = random_array(np.random.default_rng(6), (2, 3, 4, 6)), X.copy()
    for batch, start in enumerate(starts):
        expected[batch, (start + np.arange(3)) % 8] = update[batch]
    net = single("TensorScatter", X, update, np.int64(starts), axis=1, mode=mode, opset=24)
    assert_matches(net.run_numpy(), [expected])


@pytest.mark.parametrize("index", [2, -3, 2**32, -(2**63)])
@pytest.mark.parametrize(
    ("op", "shape"), [("Gather", 1), ("GatherElements", (1, 1, 1, 1)), ("GatherND", (1, 1))]
)
def test_an_index_out_of_range_is_an_error(op, shape, index):
    net = single(op, X, np.full(shape, index))
    for run in (net.run_numpy, net.run_device):
        with pytest.raises(InputError, match="out of range"):
            run()


def test_an_index_into_a_broadcast_axis_is_checked_too():
    net = Net()
    net.op("Gather", net.op("Expand", X[:1], X.shape), np.int64([2]))
    with pytest.raises(InputError, match="out of range"):
        net.run_device()


@pytest.mark.parametrize(
    ("net", "words"),
    [
        (single("Reshape", X, [-1, -1]), "cannot reshape"),
        (single("Reshape", X, [7, -1]), "cannot reshape"),
        (single("Reshape", X, [-2, -192]), "negative"),
        (single("Squeeze", X, [0]), "size 1"),
        (single("Unsqueeze", X, [1, 1]), "twice"),
        (single("Transpose", X, perm=[0, 1]), "order"),
        (single("Slice", X, [0], [1], [0], [0]), "step"),
        (single("Split", X, [1, 2], outputs=2), "cannot split"),
        (single("Concat", X, X[0], axis=0), "do not join"),
        (single("Pad", X, [1, 1]), "pads"),
        (single("Pad", EMPTY, [0, 1, 0, 0, 0, 0], mode="edge"), "no elements"),
        (single("Gather", X, [2]), "out of range"),
        (single("Gather", EMPTY, np.int64([0]), axis=1), "out of range"),
        (single("Range", Const(0), Const(1), Const(0)), "no end"),
        (single("ConstantOfShape", [2**40]), "elements"),
        (single("DepthToSpace", X, blocksize=3), "blocks"),
    ],
)
def test_refusals(net, words):
    with pytest.raises(ModelError, match=words):
        net.run_numpy()


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("profile", ["desktop", "nvidia"])
def test_a_gpu_joins_channels_with_one_load(profile, precision):
    net, rng = Net(), np.random.default_rng(0)
    x = random_array(rng, (3, 8, 6, 7))
    parts = [net.op("Conv", x, Const(random_array(rng, (n, 8, 1, 1)))) for n in (16, 8, 32, 8)]
    cropped = net.op(
        "Slice",
        net.op("Conv", x, Const(random_array(rng, (8, 8, 1, 1))), pads=[1] * 4),
        [1, 1],
        [7, 8],
        [2, 3],
    )
    names = [
        net.op("MaxPool", net.op("Concat", *these, axis=1), kernel_shape=[2, 2])
        for these in (parts, [parts[0], cropped])
    ]
    results, plan = kernels.run(kernels.engine_for(profile, precision=precision), net, *names)
    kernels.assert_close(results, net.run_onnxruntime(*names), kernels.LIMITS[precision])
    maps = [source for name, source in plan.kernels.items() if name.startswith("map")]
    assert sum("? m1 + clamp_address" in source for source in maps) == 2
