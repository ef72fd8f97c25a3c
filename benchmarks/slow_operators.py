"""TopK, the scatters and NonMaxSuppression beside ONNX Runtime, host array to host array.

python -m benchmarks.slow_operators [--all] [--only TEXT] [--device gpu]
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

from benchmarks.timing import median_ms, print_header, print_row
from clinfer.engine.model import Model

MILLION = 1_000_000
Case = tuple[bytes, dict[str, np.ndarray]]


def one_node(op: str, fed: list[np.ndarray], settings: list[np.ndarray], results: list, **attributes) -> Case:
    """`results` are the outputs' types."""
    feeds = {f"x{index}": array for index, array in enumerate(fed)}
    weights = [numpy_helper.from_array(array, f"c{index}") for index, array in enumerate(settings)]

    def port(name: str, dtype: np.dtype, shape: tuple[int, ...] | None = None):
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)

    inputs = [port(name, array.dtype, array.shape) for name, array in feeds.items()]
    outputs = [port(f"y{index}", dtype) for index, dtype in enumerate(results)]
    node = helper.make_node(op, [*feeds, *(w.name for w in weights)], [y.name for y in outputs], **attributes)
    graph = helper.make_graph([node], op, inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    return model.SerializeToString(), feeds


def top_k(shape: tuple[int, ...], k: int, axis: int = -1, change: Callable = np.asarray) -> Case:
    x = change(np.random.default_rng(0).standard_normal(shape, np.float32))
    return one_node("TopK", [x], [np.array([k])], [x.dtype, np.int64], axis=axis)


def scatter(
    op: str, shape: tuple[int, ...], count: int, reduction: str, change: Callable = np.asarray
) -> Case:
    rng = np.random.default_rng(0)
    x, updates = (rng.standard_normal((rows, *shape[1:]), np.float32) for rows in (shape[0], count))
    indices = change(rng.integers(0, shape[0], (count, 1) if op == "ScatterND" else updates.shape))
    if op == "ScatterND":
        # ONNX Runtime's threads race on a repeated row.
        indices = rng.permutation(shape[0])[:count, None]
    return one_node(op, [x, indices, updates], [], [x.dtype], reduction=reduction)


def suppression(count: int, side: float, most: int, classes: int = 1, least_score: float = 0) -> Case:
    """Boxes of up to `side`, in a unit square."""
    rng = np.random.default_rng(0)
    low, sides = rng.random((2, 1, count, 2), np.float32)
    boxes = np.concatenate([low, low + side * (0.2 + 0.8 * sides)], axis=2)
    settings = [np.array([most]), *np.array([[0.5], [least_score]], np.float32)]
    return one_node(
        "NonMaxSuppression", [boxes, rng.random((1, classes, count), np.float32)], settings, [np.int64]
    )


elements = partial(scatter, "ScatterElements")
MAIN = {
    "TopK, 100 of a million": partial(top_k, (MILLION,), 100),
    "TopK, all of a million": partial(top_k, (MILLION,), MILLION),
    "ScatterElements, add, a million": partial(elements, (MILLION,), MILLION, "add"),
    "NonMaxSuppression, 20,000 boxes": partial(suppression, 20_000, 0.1, 20_000),
}
OTHERS = {
    "TopK, 100 of a million, rising": partial(top_k, (MILLION,), 100, change=np.sort),
    "TopK, 100 of a million, falling": partial(top_k, (MILLION,), 100, change=lambda x: -np.sort(x)),
    "TopK, 100 of a million, constant": partial(top_k, (MILLION,), 100, change=np.ones_like),
    "TopK, 100 of a million, float64": partial(top_k, (MILLION,), 100, change=np.float64),
    "TopK, 100 of a million, int64": partial(top_k, (MILLION,), 100, change=lambda x: np.int64(x * 1e12)),
    "TopK, 1 of a million": partial(top_k, (MILLION,), 1),
    "TopK, 50,000 of a million": partial(top_k, (MILLION,), 50_000),
    "TopK, all of a million, rising": partial(top_k, (MILLION,), MILLION, change=np.sort),
    "TopK, all of a million, constant": partial(top_k, (MILLION,), MILLION, change=np.ones_like),
    "TopK, 50 of 50,257, 32 rows": partial(top_k, (32, 50_257), 50),
    "TopK, 5 of 1,000, 1,000 rows": partial(top_k, (1000, 1000), 5),
    "TopK, 5 of 1,000, 1,000 columns": partial(top_k, (1000, 1000), 5, 0),
    "TopK, 2 of 8, 100,000 rows": partial(top_k, (100_000, 8), 2),
    "TopK, all of 100, 10,000 rows": partial(top_k, (10_000, 100), 100),
    **{
        f"ScatterElements, {reduction}, a million": partial(elements, (MILLION,), MILLION, reduction)
        for reduction in ("none", "mul", "max")
    },
    "ScatterElements, add, a million, sorted": partial(elements, (MILLION,), MILLION, "add", np.sort),
    "ScatterElements, add, a million to one": partial(elements, (MILLION,), MILLION, "add", np.zeros_like),
    "ScatterElements, add, a million to 100": partial(elements, (100,), MILLION, "add"),
    "ScatterElements, add, 1,000 by 1,000": partial(elements, (1000, 1000), 1000, "add"),
    "ScatterND, add, a million": partial(scatter, "ScatterND", (MILLION,), MILLION, "add"),
    "ScatterND, add, 20,000 rows of 64": partial(scatter, "ScatterND", (20_000, 64), 20_000, "add"),
    "ScatterND, none, 20,000 rows of 64": partial(scatter, "ScatterND", (20_000, 64), 20_000, "none"),
    "NonMaxSuppression, 20,000 small boxes": partial(suppression, 20_000, 0.01, 20_000),
    "NonMaxSuppression, 20,000 large boxes": partial(suppression, 20_000, 3, 20_000),
    "NonMaxSuppression, 1,000 of 20,000": partial(suppression, 20_000, 0.1, 1000),
    "NonMaxSuppression, 100 of 20,000": partial(suppression, 20_000, 0.1, 100),
    "NonMaxSuppression, 80 classes, 100 of 8,400": partial(suppression, 8400, 0.3, 100, 80),
    "NonMaxSuppression, 80 classes, few pass": partial(suppression, 8400, 0.3, 100, 80, 0.998),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--all", action="store_true", help="also other shapes, types and orders of data")
    parser.add_argument("--only", default="", help="the rows whose name holds this text")
    parser.add_argument("--device")
    parser.add_argument("--seconds", type=float, default=1)
    options = parser.parse_args()
    cases = MAIN | OTHERS if options.all or options.only else MAIN
    if not (names := [name for name in cases if options.only in name]):
        parser.error(f"no row's name holds {options.only!r}")
    print_header(["Operator", "clinfer, ms", "ONNX Runtime, ms", "Ratio"])
    for name in names:
        source, feeds = cases[name]()
        with Model(source, options.device) as model:
            sides = [partial(side.run, None, feeds) for side in (model, onnxruntime.InferenceSession(source))]
            if not all(np.array_equal(a, b) for a, b in zip(sides[0](), sides[1](), strict=True)):
                sys.exit(f"{name}: the answers differ")
            own, theirs = median_ms(sides, options.seconds, 0.1)
            print_row([name, f"{own:.2f}", f"{theirs:.2f}", f"{own / theirs:.2f}"])
            device = model.report()["device"]
    print(f"\nclinfer ran on {device}.")


if __name__ == "__main__":
    main()
