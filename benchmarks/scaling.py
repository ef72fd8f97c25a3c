"""How time and activation memory grow with the batch, the pixels and the length of attention.

python -m benchmarks.scaling [--device DEVICE]
"""

import argparse
from functools import partial

import numpy as np
import onnx
from onnx import helper

from benchmarks.timing import median_ms, print_header, print_row, replay_of
from clinfer.engine import builtin
from clinfer.engine.model import Model


def any_picture_size(name: str) -> bytes:
    model = onnx.load_from_string(builtin.build(name))
    for axis, dim in enumerate(model.graph.input[0].type.tensor_type.shape.dim[2:]):
        dim.dim_param = f"side{axis}"
    return model.SerializeToString()


def attention() -> bytes:
    nodes = [
        helper.make_node("Transpose", ["x"], ["keys"], perm=(0, 1, 3, 2)),
        helper.make_node("MatMul", ["x", "keys"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["weights"]),
        helper.make_node("MatMul", ["weights", "x"], ["y"]),
    ]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, (1, 12, "n", 64)) for name in "xy")
    graph = helper.make_graph(nodes, "attention", [x], [y])
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device")
    options = parser.parse_args()
    grown = {"batch ×10": (10, 3, 224, 224), "pixels ×10": (1, 3, 704, 704)}
    cases = [(name, any_picture_size(name), (1, 3, 224, 224), grown) for name in ("resnet50", "mobilenetv2")]
    cases.append(("attention", attention(), (1, 12, 256, 64), {"length ×10": (1, 12, 2560, 64)}))
    print_header(["Model", "Change", "Work", "Time", "Memory"])
    for name, model, base, changes in cases:
        session = Model(model, options.device)
        for change, shape in changes.items():
            rng = np.random.default_rng(0)
            pair = [{session.inputs[0].name: rng.standard_normal(s, np.float32) / 4} for s in (base, shape)]
            times = median_ms([partial(session.run, None, feeds) for feeds in pair], 0.5)
            plans = [replay_of(session, feeds).plan for feeds in pair]
            work = [sum(layer.flops for layer in plan.layers) for plan in plans]
            memory = [plan.working_bytes for plan in plans]
            print_row([name, change, *(f"×{after / before:.1f}" for before, after in (work, times, memory))])
    print(f"\nclinfer ran on {session.report()['device']}.")


if __name__ == "__main__":
    main()
