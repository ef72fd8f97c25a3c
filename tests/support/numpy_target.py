"""Runs a graph's segments with NumPy: all of lowering and its guards, with no device and no compiler."""

from dataclasses import dataclass, fields, replace
from math import prod

import numpy as np

from clinfer.engine.planning.supplier import SegmentSupplier
from clinfer.engine.running.loaded_segment import OnHost
from clinfer.engine.running.runner import Runner
from clinfer.ir import expr as ex
from clinfer.ir.extent import Extent
from clinfer.ir.layers import Layer, Network, Window
from clinfer.ir.tensor import POSITIONS, Tensor, Value
from clinfer.loader import load_graph
from clinfer.ops.lowering import has_lowering
from clinfer.passes import optimise

_OPERATIONS = {"div": lambda a, b: a // b, "min": min, "max": max, "exceeds": lambda a, b: int(a > b)}


def evaluator(tracer, variables):
    """From an extent to its value at these variables, without the formulas that plans carry."""

    def atom(index):
        found = tracer.atoms[index]
        if found.op == "variable":
            return variables[tracer.variables[index]]
        return _OPERATIONS[found.op](*map(polynomial, found.operands))

    def polynomial(terms):
        return sum(times * prod(map(atom, monomial)) for monomial, times in terms)

    return lambda size: polynomial(size.terms) if isinstance(size, Extent) else size


def at_sizes(network, size):
    values = {POSITIONS: POSITIONS}

    def fixed(item):
        if isinstance(item, Value):
            if item not in values:
                values[item] = replace(item, rows=size(item.rows), cols=size(item.cols), formulas=None)
            return values[item]
        if isinstance(item, ex.Expr):
            return ex.rewrite(item, leaf)
        if isinstance(item, Layer | Tensor | Window):
            return replace(item, **{field.name: fixed(getattr(item, field.name)) for field in fields(item)})
        return tuple(map(fixed, item)) if type(item) is tuple else size(item)

    def leaf(node):
        if node.op == "size":
            return ex.argument(size(node.payload))
        return (
            ex.Expr(node.op, node.dtype, node.args, fixed(node.payload))
            if node.op in ("load", "read")
            else None
        )

    inputs, outputs = (
        {name: fixed(x) for name, x in ports.items()} for ports in (network.inputs, network.outputs)
    )
    return Network(fixed(network.layers), inputs, outputs)


@dataclass
class _Work:
    network: Network
    tracer: object
    plan = None

    def submit(self, stream, variables, inputs):
        return OnHost(at_sizes(self.network, evaluator(self.tracer, variables))).submit(
            stream, variables, inputs
        )


class NumpyTarget:
    """`check` sees each network after the passes, and its tracer."""

    def __init__(self, lacking=(), passes=False, check=None):
        self.lacking, self._passes, self._check = lacking, passes, check

    def needs_exact_sizes(self):
        return False

    def compile(self, network, tracer):
        network = optimise(network) if self._passes else network
        if self._check:
            self._check(network, tracer)
        return _Work(network, tracer)


def on_numpy(model, lacking=(), passes=False, check=None, no_host=False, **settings):
    """The runner, and a function from feeds to all outputs. `model` is serialised, or a graph."""
    graph = load_graph(model, has_lowering) if isinstance(model, bytes) else model
    supplier = SegmentSupplier(NumpyTarget(lacking, passes, check), **settings)
    runner = Runner(lambda: graph, graph.inputs, supplier, no_host=no_host)
    wanted = [port.name for port in graph.outputs]

    def run(feeds, trace=None):
        arrays = {name: np.asarray(x) if isinstance(x, np.generic) else x for name, x in feeds.items()}
        return runner.start(arrays, wanted, None, trace).outputs()

    return runner, run
