"""Finds where a decoder's results for earlier tokens depend on the length of the whole text.

LongRoPE compares the length with a constant, and takes other rotary tables beyond it. Dynamic NTK scaling
computes its frequencies from the length. So this follows the length through the graph, from the mask, the
positions and the caches' shapes. A false find costs only time: a text is read again, in longer pieces.
"""

from dataclasses import dataclass

import numpy as np

from clinfer.generation.decoder import Decoder
from clinfer.ir.graph import Graph, Node, all_nodes

_KEEP_VALUES = ("Identity", "Cast", "CastLike", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Expand")
_PARTS = ("Gather", "Slice")
_SCALINGS = ("Mul", "Div", "Pow", "Log", "Sqrt", "Reciprocal")
# Whether a comparison of x with a bound changes its answer as x reaches the bound, or only as x passes it.
_AT_BOUND = {"Greater": False, "LessOrEqual": False, "GreaterOrEqual": True, "Less": True}
_FLOAT_CODES = (1, 10, 11, 16)


@dataclass(frozen=True)
class LengthSwitches:
    limits: tuple[int, ...] = ()  # a text that is longer than one of these is computed in another way
    is_gradual: bool = False  # whether each length beyond the first limit has a way of its own

    def reach(self, length: int) -> int:
        """The shortest text that is computed as one of `length` is; 0 below all limits."""
        if self.is_gradual:
            return length if length > min(self.limits, default=0) else 0
        return max((limit + 1 for limit in self.limits if limit < length), default=0)


@dataclass(frozen=True)
class _Length:
    """A tensor whose largest element is the text's length, plus `offset`."""

    offset: int = 0
    is_single: bool = True  # or else it counts the tokens, as positions do
    is_float: bool = False


class _Tracker:
    def __init__(self, graph: Graph, decoder: Decoder) -> None:
        self._numbers = {name: array for name, array in graph.initializers.items() if array.size == 1}
        self._masks = {decoder.mask.name} if decoder.mask else set()
        counts = (port.name for port in (decoder.positions, decoder.cache_positions) if port)
        self._lengths = dict.fromkeys(counts, _Length(-1, is_single=False))
        # For tensors, and then for their shapes: the axis of the tokens, from the start and from the end.
        self._axes = dict.fromkeys(self._masks, (1, -1))
        for cache in decoder.caches:
            if cache.axis is not None:
                axes = cache.axis, cache.axis - len(cache.empty_shape)
                self._axes |= {cache.past.name: axes, cache.present: axes}
        self._shapes: dict[str, tuple[int, int]] = {}
        self.limits, self.floors, self.is_gradual = set[int](), set[int](), False

    def _number(self, name: str) -> int | None:
        array = self._numbers.get(name)
        is_whole = array is not None and array.dtype.kind in "iuf" and float(array.item()).is_integer()
        return int(array.item()) if array is not None and is_whole else None

    def follow(self, node: Node) -> None:
        op, source, result = node.op, next(iter(node.inputs), ""), next(iter(node.outputs), "")
        length = None
        if op == "Constant":
            value = next(iter(node.attributes.values()), ())
            if np.size(value) == 1:
                self._numbers[result] = np.asarray(value)
        elif op in _KEEP_VALUES and source in self._numbers:
            self._numbers[result] = self._numbers[source]
        elif op in _KEEP_VALUES and source in self._masks:
            self._masks.add(result)
        elif op in ("ReduceSum", "CumSum") and source in self._masks:
            length = _Length(is_single=op == "ReduceSum")
        elif op == "Shape" and source in self._axes:
            axes, start = self._axes[source], node.attributes.get("start", 0)
            length = _Length() if start in axes else None
            self._shapes |= {} if start else {result: axes}
        elif op in _PARTS and source in self._shapes:
            places = [self._number(name) for name in node.inputs[1:2]] or node.attributes.get(
                "starts", [None]
            )
            length = _Length() if places[0] in self._shapes[source] else None
        elif not self._lengths.keys().isdisjoint(node.inputs):
            length = self._computed(node)
        if length:
            self._lengths[result] = length

    def _computed(self, node: Node) -> _Length | None:
        op, inputs = node.op, node.inputs
        place = 1 if op == "Range" else next(at for at, name in enumerate(inputs) if name in self._lengths)
        if (x := self._lengths.get(inputs[place])) is None:
            return None
        other = self._number(inputs[1 - place]) if len(inputs) > 1 > place - 1 else None
        if op in _AT_BOUND and other is not None and x.is_single:
            self.limits.add(other - x.offset - (_AT_BOUND[op] != bool(place)))
        elif op in ("Max", "Clip") and other is not None and x.is_single:
            self.floors.add(other - x.offset)
        self.is_gradual |= op in _SCALINGS and x.is_single and x.is_float
        if op == "Add" or (op == "Sub" and not place and other is not None):
            # What is added to the past's length, if it is no constant, is the number of new tokens.
            offset = x.offset + (other or 0) * (1 if op == "Add" else -1)
            is_single = all(self._lengths.get(name, x).is_single for name in inputs)
            return _Length(offset, is_single, x.is_float)
        if op == "Range":
            return _Length(x.offset - 1, is_single=False)
        if op in ("Max", "Clip") or (op == "Where" and place):
            return x
        if place:
            return None
        if op in ("Cast", "CastLike"):
            return _Length(x.offset, x.is_single, node.attributes.get("to", 1) in _FLOAT_CODES)
        if op == "ReduceMax" or (op in _PARTS and other == -1):
            return _Length(x.offset, True, x.is_float)
        return x if op in _KEEP_VALUES or op in _PARTS else None


def find_length_switches(graph: Graph, decoder: Decoder) -> LengthSwitches:
    tracker = _Tracker(graph, decoder)
    for node in all_nodes(graph):
        tracker.follow(node)
    limits = tracker.limits | tracker.floors if tracker.is_gradual else tracker.limits
    # A comparison with 0 or 1 only asks whether there is a past.
    return LengthSwitches(tuple(sorted(limit for limit in limits if limit > 1)), tracker.is_gradual)
