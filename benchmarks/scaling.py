"""How time and activation memory grow with the batch, the pixels, attention and the graph's size.

python -m benchmarks.scaling [--device DEVICE]
"""

import argparse
import time
from functools import partial

import numpy as np
import onnx
import onnx.parser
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


def _parsed(text: str) -> bytes:
    return onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]>' + text).SerializeToString()


def gathering_loop(rows: int) -> tuple[bytes, dict]:
    text = """m (float[n, 256] x, int64 trips, float[256] first) => (float[256] total) {
        total = Loop(trips, , first) <
            body = b (int64 i, bool go, float[256] so_far) => (bool on, float[256] more) {
            on = Identity(go)  row = Gather(x, i)  more = Add(so_far, row) }> }"""
    x = np.random.default_rng(0).standard_normal((rows, 256), np.float32)
    return _parsed(text), {"x": x, "trips": np.array(rows), "first": x[0]}


def many_outputs(count: int) -> tuple[bytes, dict]:
    ports = ", ".join(f"float[4] y{n}" for n in range(count))
    nodes = " ".join(f"k{n} = Constant<value_float = {n}.5>() y{n} = Add(x, k{n})" for n in range(count))
    return _parsed(f"m (float[4] x) => ({ports}) {{ {nodes} }}"), {"x": np.arange(4, dtype=np.float32) / 3}


def chain_of_ifs(count: int) -> tuple[bytes, dict]:
    links = "".join(
        f"""s{n} = ReduceSum<keepdims = 0>(v{n})  c{n} = Greater(s{n}, edge)
        v{n + 1} = If(c{n}) <then_branch = a () => (float[] t) {{ t = Sin(v{n}) }},
            else_branch = b () => (float[] t) {{ t = Cos(v{n}) }}>"""
        for n in range(count)
    )
    text = f"m (float[4] v0) => (float[] v{count}) <float edge = {{2.5}}> {{ {links} }}"
    return _parsed(text), {"v0": np.arange(4, dtype=np.float32) / 3}


def graph_growth(device: str | None) -> None:
    print_header(["Ten times the", "First run", "Later runs"])
    for name, build, count in (
        ("trips of a Loop that gathers a row", gathering_loop, 500),
        ("outputs", many_outputs, 500),
        ("Ifs in a chain", chain_of_ifs, 50),
    ):
        firsts, runs = [], []
        for model, feeds in map(build, (count // 2, count, 10 * count)):  # the first compiles the kernels
            start = time.perf_counter()
            runs.append(run := partial(Model(model, device).run, None, feeds))
            run()
            firsts.append(time.perf_counter() - start)
        pairs = (firsts[1:], median_ms(runs[1:], 2))
        print_row([f"{name}, from {count}", *(f"×{after / before:.1f}" for before, after in pairs)])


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
            times = median_ms([partial(session.run, None, feeds) for feeds in pair], 2, turns=10)
            plans = [replay_of(session, feeds).plan for feeds in pair]
            work = [sum(layer.flops for layer in plan.layers) for plan in plans]
            memory = [plan.working_bytes for plan in plans]
            print_row([name, change, *(f"×{after / before:.1f}" for before, after in (work, times, memory))])
    graph_growth(options.device)
    print(f"\nclinfer ran on {session.report()['device']}.")


if __name__ == "__main__":
    main()
