"""Seeded random graphs whose inputs have free axes, spelled as exporters spell them."""

import numpy as np
import onnx

from tests.support.graphs import Const, Net

EDGES = (0, 1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 31, 32, 33, 48, 63, 64, 65, 101, 127, 128, 129)
WIDTH = 32


def with_free_axes(model, names):
    """`names` has, for each input, a name or None for each axis."""
    proto = onnx.load_from_string(model)
    for port in proto.graph.input:
        for dim, name in zip(port.type.tensor_type.shape.dim, names.get(port.name, ())):
            if name:
                dim.dim_param = name
    return proto.SerializeToString()


def _weight(rng, *shape):
    return Const(rng.standard_normal(shape) / np.sqrt(np.prod(shape[1:]) or 1), np.float32)


def _size(net, x, axis):
    return net.op("Gather", net.op("Shape", x), [axis])


def _counted(net, x, axis):
    count = net.op("Squeeze", _size(net, x, axis))
    return net.op("Range", Const(0, np.int64), count, Const(1, np.int64))


def _attention(net, rng, x):
    split = net.op("Concat", _size(net, x, 0), _size(net, x, 1), [2, WIDTH // 2], axis=0)
    q, k, v = (
        net.op(
            "Transpose",
            net.op("Reshape", net.op("MatMul", x, _weight(rng, WIDTH, WIDTH)), split, allowzero=1),
            perm=order,
        )
        for order in ((0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3))
    )
    places = _counted(net, x, 1)
    hidden = net.op("Greater", places, net.op("Unsqueeze", places, [1]))
    scores = net.op("Where", hidden, Const(-1e4, np.float32), net.op("MatMul", q, k))
    mixed = net.op("Transpose", net.op("MatMul", net.op("Softmax", scores), v), perm=(0, 2, 1, 3))
    return net.op("Add", x, net.op("Reshape", mixed, net.op("Shape", x), allowzero=1))


def _sequence_step(net, rng, x, kind):
    """From [batch, tokens, WIDTH] to the same, perhaps with other tokens."""
    match kind:
        case "attention":
            return _attention(net, rng, x)
        case "dense":
            return net.op("Tanh", net.op("MatMul", x, _weight(rng, WIDTH, WIDTH)))
        case "normalise":
            return net.op("LayerNormalization", x, _weight(rng, WIDTH), _weight(rng, WIDTH))
        case "positions":
            return net.op("Add", x, net.op("Slice", _weight(rng, 2048, WIDTH), [0], _size(net, x, 1)))
        case "scale":
            count = net.op("Cast", _size(net, x, 1), to=1)
            return net.op(
                "Div", x, net.op("Sqrt", net.op("Sqrt", net.op("Add", count, Const(1, np.float32))))
            )
        case "join":
            return net.op("Concat", net.op("Slice", x, [1], [2**62], [1], [2]), net.op("Neg", x), axis=1)
        case "pad":
            return net.op("Pad", x, [0, 2, 0, 0, 1, 0])
        case "across":
            return net.op("Add", x, net.op("Softmax", x, axis=1))
        case "running":
            return net.op(
                "Tanh", net.op("Mul", net.op("CumSum", x, Const(1, np.int64)), Const(0.1, np.float32))
            )
        case "signal":
            padded = net.op("Pad", net.op("Transpose", x, perm=(0, 2, 1)), [0, 0, 1, 0, 0, 2])
            return net.op("Transpose", net.op("Conv", padded, _weight(rng, WIDTH, WIDTH, 3)), perm=(0, 2, 1))
        case "gram":
            gram = net.op(
                "Tanh",
                net.op(
                    "MatMul",
                    net.op("Mul", x, Const(0.03, np.float32)),
                    net.op("Transpose", x, perm=(0, 2, 1)),
                ),
            )
            return net.op("Tanh", net.op("MatMul", net.op("Mul", gram, Const(0.2, np.float32)), x))
    turned = net.op("Transpose", net.op("Pad", x, [0, 1, 0, 0, 0, 0]), perm=(1, 0, 2))
    weights = (_weight(rng, 4 * WIDTH, n).array.reshape(2, -1, n) for n in (WIDTH, WIDTH // 2))
    y = net.op("LSTM", turned, *map(Const, weights), hidden_size=WIDTH // 2, direction="bidirectional")
    return net.op("Reshape", net.op("Transpose", y, perm=(2, 0, 1, 3)), [0, 0, WIDTH])


def _picture_step(net, rng, x, kind):
    """From [batch, WIDTH, height, width] to the same, perhaps at another size."""
    same = {"pads": [1, 1, 1, 1]}
    match kind:
        case "conv":
            return net.op(
                "Relu", net.op("Conv", x, _weight(rng, WIDTH, WIDTH, 3, 3), _weight(rng, WIDTH), **same)
            )
        case "strided":
            return net.op("Conv", x, _weight(rng, WIDTH, WIDTH, 3, 3), strides=[2, 2], auto_pad="SAME_UPPER")
        case "depthwise":
            return net.op("Conv", x, _weight(rng, WIDTH, 1, 3, 3), group=WIDTH, **same)
        case "grouped":
            return net.op("Conv", x, _weight(rng, WIDTH, 8, 3, 3), group=4, **same)
        case "max":
            return net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], **same)
        case "average":
            return net.op("AveragePool", x, kernel_shape=[3, 3], **same)
        case "excite":
            gate = net.op("Conv", net.op("GlobalAveragePool", x), _weight(rng, WIDTH, WIDTH, 1, 1))
            return net.op("Mul", x, net.op("Sigmoid", gate))
        case "nearest":
            return net.op("Resize", x, None, Const([1, 1, 1, 2], np.float32))
        case "back":
            small = net.op("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], **same)
            return net.op("Add", x, net.op("Resize", small, None, None, net.op("Shape", x), mode="linear"))
        case "instance":
            return net.op("InstanceNormalization", x, _weight(rng, WIDTH), _weight(rng, WIDTH), epsilon=0.1)
    return net.op("ConvTranspose", x, _weight(rng, WIDTH, WIDTH, 2, 1), strides=[2, 1])


SEQUENCE_STEPS = (
    "attention",
    "dense",
    "normalise",
    "positions",
    "scale",
    "join",
    "pad",
    "across",
    "running",
    "signal",
    "gram",
    "lstm",
)
PICTURE_STEPS = (
    "conv",
    "strided",
    "depthwise",
    "grouped",
    "max",
    "average",
    "excite",
    "nearest",
    "back",
    "instance",
    "transposed",
)


def free_graph(seed, steps=3):
    """The model, and a function from a generator to feeds at sizes that it draws."""
    rng, net, is_picture = np.random.default_rng(seed), Net(), seed % 2
    x = net.name(np.zeros((1, 3, 1, 1) if is_picture else (1, 1, WIDTH), np.float32))
    if is_picture:
        y = net.op("Conv", x, _weight(rng, WIDTH, 3, 1, 1))
        for kind in rng.choice(PICTURE_STEPS, steps, replace=False):
            y = _picture_step(net, rng, y, kind)
    else:
        y = x
        for kind in rng.choice(SEQUENCE_STEPS, steps, replace=False):
            y = _sequence_step(net, rng, y, kind)
    axes = ("batch", None, "height", "width") if is_picture else ("batch", "tokens", None)

    def feeds(rng, batch, size):
        shape = (batch, 3, rng.choice(EDGES[1:14]), max(size, 1)) if is_picture else (batch, size, WIDTH)
        return {x: rng.standard_normal(shape, np.float32)}

    return with_free_axes(net.model(y), {x: axes}), feeds
