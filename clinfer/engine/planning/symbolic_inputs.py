"""Gives lowering a symbolic input for each value that it asks for, and notes what it saw as a signature."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from clinfer.engine.running.values import WHOLE_FLOATS, Read, RunValue, element_code, labels_of, source_of
from clinfer.ir.builder import sizes_tensor
from clinfer.ir.extent import Extent, settled
from clinfer.ir.graph import Graph
from clinfer.ir.size_arithmetic import Element, Ratio
from clinfer.ir.tensor import Tensor, Value, allocate, constant, empty
from clinfer.ir.tracer import Tracer
from clinfer.ir.values import Held, Item, Items
from clinfer.ops.lowering import folded_value
from clinfer.plan.formulas import Register
from clinfer.plan.segment import Constant, Counted, Number, Operand, Source
from clinfer.runtime.memory import RunTensor

_ANY_SIZE, _ANY_ELEMENT = (0, 2**63 - 1), (-(2**63), 2**65)


@dataclass(frozen=True)
class Freedom:
    """Which sizes may become variables: those that have a label, and those that have been seen to vary."""

    varying: Collection[tuple[Source, int]] = ()  # by axis
    fixed: Collection[str] = ()  # labels
    is_exact: bool = False  # none may


@dataclass
class _Input:
    source: Source
    given: RunTensor
    tensor: Tensor
    shape: tuple[Number, ...]
    elements: dict[int, tuple[Number, Element]] = field(default_factory=dict)


class SymbolicInputs(dict[str, Item]):
    """A scope that fills itself on demand, so that a segment depends only on what it reads."""

    def __init__(
        self, graph: Graph, scope: Mapping[str, RunValue], read: Read, freedom: Freedom, opened: str | None
    ) -> None:
        """The elements of the sequence named `opened` are inputs of the plan."""
        super().__init__()
        self.tracer, self.is_exact = Tracer(), freedom.is_exact
        self.inputs: dict[Value, _Input] = {}
        self.taken: dict[str, Item] = {}  # what came from earlier segments
        self.size_labels: set[str] = set()  # of the sizes that are variables
        self.fixed_sizes: dict[str, int] = {}  # and of those that are not
        self._graph, self._scope, self._read = graph, scope, read
        self._freedom, self._opened = freedom, opened
        self._operands: list[Operand | _Input] = []
        self._sizes: dict[tuple[str, int], tuple[Number, int]] = {}

    def __missing__(self, name: str) -> Item:
        if (given := self._scope.get(name)) is None:
            return self.setdefault(name, folded_value(self._graph, name))
        found: Item
        if isinstance(given, RunTensor):
            found = self._tensor((name, None), given)
        elif isinstance(given, Items) and name == self._opened:
            self._operands.append(Operand((name, None), "sequence", shape=(len(given.tensors),)))
            places = [(name, place) for place in range(len(given.tensors))]
            parts = [
                self._tensor(at, x) for at in places if isinstance(x := source_of(self._scope, at), RunTensor)
            ]
            found = Items(tuple(parts), given.dtype)
        else:
            self._operands.append(
                Operand((name, None), "sequence" if isinstance(given, Items) else "nothing")
            )
            found = Held(name) if isinstance(given, Items) else given
        self[name] = self.taken[name] = found
        return found

    def _variable(self, name: str, today: int, bounds: tuple[int, int]) -> tuple[Number, int]:
        return Register(len(self.tracer.variables)), self.tracer.variable(name, today, bounds)

    def _size(self, label: str | None, today: int) -> tuple[Number, int]:
        """As the signature has it, and as lowering does. Equal sizes of one label are one variable."""
        if label is None:
            return today, today
        if today < 2 or self.is_exact or label in self._freedom.fixed:
            self.fixed_sizes[label] = today
            return today, today
        if (label, today) not in self._sizes:
            register, extent = self._variable(label, today, _ANY_SIZE)
            self._sizes[label, today] = register, settled(extent)
            self.size_labels.add(label)
        return self._sizes[label, today]

    def _tensor(self, source: Source, given: RunTensor) -> Tensor:
        if isinstance(origin := given.origin, Constant) and source[1] is None:
            self._operands.append(Operand(source, "constant", key=origin.key))
            return constant(origin.array).expand(origin.shape)
        sizes = [
            self._size(
                label or (f"{source[0]}[{axis}]" if (source, axis) in self._freedom.varying else None), size
            )
            for axis, (label, size) in enumerate(zip(labels_of(given), given.shape))
        ]
        shape, elements = [size for _, size in sizes], {}
        if 0 in given.shape:
            tensor = empty(shape, given.dtype)
        elif isinstance(origin, Counted):
            listed = zip(origin.element_labels, self._read(given).reshape(-1).tolist())
            elements = dict(enumerate(self._size(label, int(size)) for label, size in listed))
            tensor = sizes_tensor([size for _, size in elements.values()], shape, given.dtype)
        else:
            tensor = allocate(shape, given.dtype)
        self._operands.append(found := _Input(source, given, tensor, tuple(n for n, _ in sizes), elements))
        if tensor.value.data is None and tensor.value.formulas is None:
            self.inputs[tensor.value] = found
        return tensor

    def element(self, value: Value, index: int) -> Element:
        """One element of a control input: a variable if it is a whole number, else pinned."""
        found = self.inputs[value]
        if index not in found.elements:
            array = self._read(found.given)
            code = element_code(array, index)
            if value.dtype.kind not in "biu" and not (abs(code) < WHOLE_FLOATS and value.dtype.itemsize >= 4):
                found.elements[index] = code, array.flat[index]
            else:
                bounds = (0, 1) if value.dtype.kind == "b" else _ANY_ELEMENT
                name = f"{found.source[0]}[{index}]" if array.size > 1 else found.source[0]
                register, extent = self._variable(f"the value of {name}", code, bounds)
                if value.dtype.kind == "f":
                    assert -WHOLE_FLOATS < extent < WHOLE_FLOATS  # a guard, which keeps the other codes out
                found.elements[index] = register, Ratio(extent) if value.dtype.kind == "f" else extent
        return found.elements[index][1]

    def pin_element(self, value: Value, index: int) -> object:
        element = self.element(value, index)
        element = element.numerator if isinstance(element, Ratio) else element
        return int(element) if isinstance(element, Extent) else element

    def release(self) -> None:
        """Lowering leaves reference cycles, which must not keep a run's tensors from their pool."""
        self.clear()
        vars(self).clear()

    def operands(self) -> tuple[Operand, ...]:
        def written(found: _Input) -> Operand:
            elements = tuple((index, number) for index, (number, _) in found.elements.items())
            return Operand(found.source, "tensor", found.given.dtype, found.shape, elements=elements)

        return tuple(written(found) if isinstance(found, _Input) else found for found in self._operands)
