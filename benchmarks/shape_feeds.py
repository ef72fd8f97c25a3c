"""Inputs of a given size for the benchmarks of changing shapes. Importing it loads only numpy."""

import numpy as np

_SIDES = range(320, 961, 32)
PAGES = len(_SIDES) ** 2


def sentence(tokens: int) -> dict:
    ids = np.random.default_rng(tokens).integers(1000, 30000, (1, tokens))
    return {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}


def picture(height: int, width: int) -> np.ndarray:
    """Lines of random dark strokes on a light ground, which a text detector responds to."""
    rng = np.random.default_rng(height)
    strokes = (rng.random((height // 2, width // 2)) < 0.4).repeat(2, 0).repeat(2, 1)
    rows, cols = np.indices((height, width))
    ink = strokes & (rows % 40 > 22) & (cols % 11 < 8) & (cols > 16) & (cols < width - 16)
    return (np.where(ink, -0.9, 0.9) + rng.normal(0, 0.02, (1, 3, height, width))).astype(np.float32)


def page(number: int) -> dict:
    return {"x": picture(*(_SIDES[index] for index in divmod(number, len(_SIDES))))}


def phonemes(count: int) -> dict:
    """With a blank between each two, as Piper has them, and no noise, so that two runtimes agree."""
    ids = np.zeros((1, count), np.int64)
    ids[0, ::2] = np.random.default_rng(count).integers(14, 60, (count + 1) // 2)
    return {"input": ids, "input_lengths": np.array([count]), "scales": np.array([0, 1, 0], np.float32)}


def frames(steps: int, batch: int, features: int) -> dict:
    return {"x": np.random.default_rng(steps).standard_normal((steps, batch, features), np.float32)}


def lstm(features: int, width: int) -> bytes:
    """A model of one LSTM node."""
    from onnx import TensorProto, helper, numpy_helper

    rng = np.random.default_rng(0)
    shapes = {"w": (1, 4 * width, features), "r": (1, 4 * width, width), "b": (1, 8 * width)}
    weights = [
        numpy_helper.from_array(rng.standard_normal(shape, np.float32) / shape[-1] ** 0.5, name)
        for name, shape in shapes.items()
    ]
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, ("steps", "batch", features))
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ("steps", 1, "batch", width))
    node = helper.make_node("LSTM", ["x", *shapes], ["y"], hidden_size=width)
    graph = helper.make_graph([node], "lstm", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)
    return model.SerializeToString()
