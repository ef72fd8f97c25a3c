"""Builds small ONNX models, and runs them on onnxruntime, on the NumPy evaluator and on the device."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import clinfer
from clinfer.ir.reference import evaluate_network
from clinfer.loader import load_graph
from clinfer.ops.lowering import lower

STORAGES = ("buffer", "image")
L2_LIMITS = {"fp32": 1e-4, "fp16": 1e-2}
FLOATS = (np.float16, np.float32, np.float64)
SIGNED = (np.int8, np.int16, np.int32, np.int64)
UNSIGNED = (np.uint8, np.uint16, np.uint32, np.uint64)
ALL_TYPES = (np.bool_, *SIGNED, *UNSIGNED, *FLOATS)


def type_code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def random_array(rng, shape, dtype=np.float32):
    """Normal floats, or integers from the type's whole range."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.standard_normal(shape), dtype)
    low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return np.asarray(rng.integers(low, high, shape, dtype, endpoint=True))


def random_shape(rng, min_rank=0, max_rank=5, max_size=5, min_size=1):
    rank = rng.integers(min_rank, max_rank + 1)
    return tuple(rng.integers(min_size, max_size + 1, rank).tolist())


class Const:
    """Marks an operand as an initializer. A bare array is a run-time input."""

    def __init__(self, value, dtype=None):
        self.array = np.asarray(value, dtype)


class Net:
    """A model under construction, with the arrays to feed it.

    net = Net()
    y = net.op("Add", net.op("Relu", x), Const(bias))
    assert_matches(net.run_numpy(y), net.run_onnxruntime(y))

    An operand is a name, an array (fed at run time), a Const, a list (an int64 constant) or None.
    """

    def __init__(self, opset=21):
        self.opset = opset
        self.nodes = []
        self.feeds = {}
        self.initializers = []

    def name(self, operand):
        if operand is None or isinstance(operand, str):
            return operand or ""
        if isinstance(operand, list | tuple):
            operand = Const(operand, np.int64)
        if isinstance(operand, Const):
            self.initializers.append(numpy_helper.from_array(operand.array, f"c{len(self.initializers)}"))
            return self.initializers[-1].name
        name = f"x{len(self.feeds)}"
        self.feeds[name] = np.asarray(operand)
        return name

    def op(self, op, *operands, outputs=1, domain="", **attributes):
        """The output's name, or a list of names when there are several. None omits an attribute."""
        names = [f"{op.lower()}{len(self.nodes)}_{index}" for index in range(outputs)]
        node = helper.make_node(op, [self.name(operand) for operand in operands], names, domain=domain)
        for key, value in attributes.items():
            if isinstance(value, np.ndarray):
                value = numpy_helper.from_array(value)
            if isinstance(value, list | tuple) and not value:
                node.attribute.append(helper.make_attribute(key, [], attr_type=onnx.AttributeProto.INTS))
            elif value is not None:
                node.attribute.append(helper.make_attribute(key, value))
        self.nodes.append(node)
        return names[0] if outputs == 1 else names

    def model(self, *outputs):
        """The serialised model. Its outputs default to those of the last node."""
        inputs = [
            helper.make_tensor_value_info(n, type_code(a.dtype), a.shape) for n, a in self.feeds.items()
        ]
        results = [helper.make_empty_tensor_value_info(name) for name in outputs or self.nodes[-1].output]
        graph = helper.make_graph(self.nodes, "test", inputs, results, self.initializers)
        others = sorted({node.domain for node in self.nodes} - {""})
        opsets = [helper.make_opsetid("", self.opset), *(helper.make_opsetid(name, 1) for name in others)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()

    def run_numpy(self, *outputs):
        return run_numpy(self.model(*outputs), self.feeds)

    def run_onnxruntime(self, *outputs):
        return run_onnxruntime(self.model(*outputs), self.feeds)

    def run_onnx_reference(self, *outputs):
        from onnx.reference import ReferenceEvaluator

        with np.errstate(all="ignore"):
            return ReferenceEvaluator(self.model(*outputs)).run(None, self.feeds)

    def run_device(self, *outputs, **options):
        return clinfer.InferenceSession(self.model(*outputs), **options).run(None, self.feeds)


def single(op, *operands, opset=21, outputs=1, **attributes):
    """A Net of one node."""
    net = Net(opset)
    net.op(op, *operands, outputs=outputs, **attributes)
    return net


def microsoft(op, *operands, **attributes):
    """A Net of one of ONNX Runtime's own nodes."""
    return single(op, *operands, domain="com.microsoft", **attributes)


def run_numpy(model, feeds):
    """Lowers the model and evaluates its layers, with no passes and no device."""
    graph = load_graph(model)
    wanted = [port.name for port in graph.outputs]
    network = lower(graph, {name: (array.shape, array.dtype) for name, array in feeds.items()}, wanted)
    results = evaluate_network(network, feeds)
    return [results[name] for name in wanted]


def run_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options, ["CPUExecutionProvider"]).run(None, feeds)


def assert_matches(actual, expected, rtol=None, atol=None):
    """Compares lists of arrays: shapes and types, integers exactly, and floats to suit their width."""
    for got, wanted in zip(actual, map(np.asarray, expected), strict=True):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if got.dtype.kind == "f":
            relative = {2: 4e-3, 4: 1e-4, 8: 1e-7}[got.itemsize] if rtol is None else rtol
            np.testing.assert_allclose(got, wanted, relative, relative / 10 if atol is None else atol)
        else:
            np.testing.assert_array_equal(got, wanted)


def check(net, *outputs, **tolerances):
    """The NumPy evaluator agrees with onnxruntime."""
    assert_matches(net.run_numpy(*outputs), net.run_onnxruntime(*outputs), **tolerances)


def check_device(net, *outputs, expected=None, **tolerances):
    """Under both storages, the device agrees with `expected`, or else with onnxruntime."""
    expected = net.run_onnxruntime(*outputs) if expected is None else expected
    for mem in STORAGES:
        assert_matches(net.run_device(*outputs, mem=mem), expected, **tolerances)


def assert_within(actual, expected, precision):
    """Integers are exact, and floats are within a relative L2 error."""
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.dtype.kind == "f":
        wide = expected.astype(np.float64)
        assert np.linalg.norm(actual - wide) <= L2_LIMITS[precision] * np.linalg.norm(wide)
    else:
        np.testing.assert_array_equal(actual, expected)
