"""Damaged copies of small valid models give a result or a ClinferError, and nothing else."""

import resource
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import clinfer
from clinfer.engine.feeds import check_feeds
from clinfer.errors import ClinferError
from clinfer.loader import load_graph
from clinfer.ops.lowering import has_lowering
from clinfer.ops.registry import OPERATORS
from clinfer.plan.options import Options
from clinfer.runtime.devices import choose_device
from clinfer.schedule.scheduler import schedule
from tests.engine.running.test_dynamic import CASES
from tests.support.graphs import Const, Net, random_array
from tests.support.numpy_target import on_numpy

ODD_NUMBERS = (0, 1, -1, 2, 3, -7, 100, 2**31, -(2**31), 2**40, 2**63 - 1, -(2**63))


def originals():
    rng = np.random.default_rng(0)
    vision, text = Net(), Net()
    weight, bias = Const(random_array(rng, (4, 3, 3, 3))), Const(random_array(rng, 4))
    y = vision.op(
        "Conv", random_array(rng, (1, 3, 8, 8)), weight, bias, pads=[1] * 4, strides=[1, 1], group=1
    )
    y = vision.op("MaxPool", vision.op("Relu", y), kernel_shape=[2, 2], strides=[2, 2], dilations=[1, 1])
    y = vision.op(
        "Resize", vision.op("Pad", y, [0, 0, 1, 0, 0, 0, 0, 1]), None, None, [1, 4, 3, 3], mode="linear"
    )
    vision.op("Gemm", vision.op("Flatten", y, axis=1), Const(random_array(rng, (5, 36))), transB=1)
    y = text.op("Gather", Const(random_array(rng, (9, 8))), rng.integers(0, 9, (2, 3)), axis=0)
    y = text.op(
        "Reshape", text.op("LayerNormalization", y, Const(random_array(rng, 8)), axis=-1), [2, 3, 2, 4]
    )
    y = text.op("Softmax", text.op("MatMul", y, text.op("Transpose", y, perm=[0, 1, 3, 2])), axis=-1)
    y = text.op("Tile", text.op("Slice", y, [1], [3], [1], [1]), [1, 2, 1, 1])
    text.op("TopK", text.op("ReduceSum", y, [0], keepdims=0), [2], axis=0, outputs=2)
    plain = [(net.model(), net.feeds) for net in (vision, text, vision, text)]
    return plain + [(model, feeds[0]) for model, feeds in CASES.values()]


def mutated(content, rng):
    def pick(items):
        return items[rng.integers(len(items))]

    if rng.random() < 0.3:
        damaged = bytearray(content)
        for _ in range(rng.integers(1, 4)):
            damaged[rng.integers(len(damaged))] = rng.integers(256)
        return bytes(damaged)
    model = onnx.load_from_string(content)
    graphs = [model.graph]
    for graph in graphs:
        graphs += [a.g for node in graph.node for a in node.attribute if a.HasField("g")]
    graph = pick(graphs)
    node, number = pick(graph.node), pick(ODD_NUMBERS)
    tensors = [*graph.initializer, *(a.t for n in graph.node for a in n.attribute if a.HasField("t"))]
    names = ["", *(name for other in graph.node for name in (*other.input, *other.output))]
    match rng.integers(9):
        case 0:
            node.op_type = pick(sorted(op for domain, op in OPERATORS if not domain))
        case 1 if node.input:
            node.input[rng.integers(len(node.input))] = pick(names)
        case 2 | 3 if node.attribute:
            attribute = pick(node.attribute)
            if attribute.ints:
                attribute.ints[rng.integers(len(attribute.ints))] = number
            else:
                attribute.CopyFrom(helper.make_attribute(attribute.name, number))
        case 4 | 5 if tensors:
            tensor = pick(tensors)
            array = numpy_helper.to_array(tensor).copy()
            array.flat[rng.integers(array.size)] = number
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
        case 6 if tensors:
            tensor = pick(tensors)
            array = numpy_helper.to_array(tensor)
            with np.errstate(over="ignore"):
                changed = pick([array.ravel(), array[None], array.ravel()[:0], array.astype(pick("?bilefd"))])
            tensor.CopyFrom(numpy_helper.from_array(changed, tensor.name))
        case 7:
            model.opset_import[0].version = rng.integers(1, 32)
        case _:
            del pick([graph.node, graph.input, graph.output, node.input, node.output, node.attribute])[-1:]
    return model.SerializeToString()


def outcomes(seed, count, run):
    rng, models, tally = np.random.default_rng(seed), originals(), Counter()
    for index in range(count):
        content, feeds = models[index % len(models)]
        try:
            run(mutated(content, rng), feeds)
            tally["result"] += 1
        except ClinferError as error:
            assert error.exit_status == 2, error  # running out of memory is not a refusal
            tally["refusal"] += 1
    return tally


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setenv("CLINFER_MAX_TENSOR_BYTES", str(1 << 22))
    monkeypatch.setenv("CLINFER_MAX_LOOP_TRIPS", "20")


@pytest.fixture
def memory_cap():
    """A mutant that slips past the limits then fails the test, and does not exhaust the machine."""
    choose_device(None)
    before = resource.getrlimit(resource.RLIMIT_AS)
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + (1 << 30), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_AS, before)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 12))])
def test_as_far_as_the_plan(seed, memory_cap):
    """Everything but the driver, which is what makes many mutants affordable."""
    device = choose_device(None).info

    def planned(network, tracer):
        for content in schedule(network, device, Options(), None, tracer).contents.values():
            content()

    def run(model, feeds):
        graph = load_graph(model, has_lowering)
        on_numpy(graph, passes=True, check=planned)[1](check_feeds(graph.inputs, graph.initializers, feeds))

    tally = outcomes(seed, 800, run)
    assert min(tally["result"], tally["refusal"]) > 40


@pytest.mark.slow
def test_on_the_device(tmp_path):
    tally = outcomes(
        100, 200, lambda model, feeds: clinfer.InferenceSession(model, cache_dir=tmp_path).run(None, feeds)
    )
    assert min(tally["result"], tally["refusal"]) > 10
