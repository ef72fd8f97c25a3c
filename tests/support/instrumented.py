"""A small model, a way to plant faults in its kernels, and the command line run in this process."""

import json
import re
from dataclasses import replace

import numpy as np
import onnx
import pytest

from clinfer.ir import expr as ex
from clinfer.schedule import scheduler
from tests.support.commands import clinfer
from tests.support.graphs import Const, Net, random_array


def named(net):
    """Each node takes the name of its first output, with `node_` before it."""
    for node in net.nodes:
        node.name = f"node_{node.output[0]}"
    return net


def three_convolutions(gains=(1, 1, 1)):
    """Its layers' nodes are node_conv0_0, node_conv2_0 and node_conv4_0; all three share one kernel."""
    rng, net = np.random.default_rng(0), Net()
    y = random_array(rng, (1, 8, 6, 6))
    for gain in gains:
        weight = random_array(rng, (8, 8, 3, 3)) * np.float32(gain / 6)
        y = net.op("Relu", net.op("Conv", y, Const(weight), pads=[1] * 4))
    return named(net)


def save(net, folder):
    """The paths of the model and of its inputs."""
    model = onnx.load_from_string(net.model())
    for output in model.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    onnx.save(model, folder / "model.onnx")
    np.savez(folder / "inputs.npz", **net.feeds)
    return folder / "model.onnx", folder / "inputs.npz"


def plant(monkeypatch, applies, error=50.0):
    """Add `error` to one element of each layer for which `applies(layer, context)` holds."""
    plan_layer = scheduler.plan_within_limit

    def faulty(layer, context):
        if applies(layer, context):
            here = ex.equal(ex.position((layer.output.size,), 0), 101)
            layer = replace(layer, expr=ex.where(here, layer.expr + error, layer.expr))
        plan_layer(layer, context)

    monkeypatch.setattr(scheduler, "plan_within_limit", faulty)


class Command:
    def __call__(self, *arguments):
        """The exit status, and what went to standard output; `errors` has the rest."""
        result = clinfer(*arguments)
        self.errors = result.err
        return result.status, result.out

    def json(self, *arguments):
        status, output = self(*arguments, "--json")
        assert output, self.errors
        return status, json.loads(output, parse_constant=pytest.fail)


def fits_terminal(text):
    """A path is never broken, so the length of the temporary folder's does not count."""
    lines = re.sub(r"\S+/(?=model\.onnx|tunings)", "", text).splitlines()
    return max(map(len, lines)) <= 80 and "\x1b" not in text
