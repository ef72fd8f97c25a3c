"""How the nodes of an expression vary over the lanes of a vector."""

from dataclasses import dataclass
from enum import Enum

from clinfer.ir.expr import BOOL, FLOAT16, FLOAT32, INT32, Expr, compute_type, walk
from clinfer.ir.extent import divides
from clinfer.ir.tensor import POSITIONS, Dims, Tensor, split_dims


@dataclass(frozen=True)
class Space:
    """The coordinates of an element, outermost first. Vector lanes run along the one named `along`."""

    coordinates: dict[str, int]
    along: str
    lanes: int
    agrees_with: int = 1  # scalars must get the bits that another function's vectors of this width do
    starts_anywhere: bool = False  # or else the first lane is at a multiple of `lanes`

    @property
    def is_ragged(self) -> bool:
        return not divides(self.lanes, self.coordinates[self.along])

    def groups(self, tensor: Tensor) -> dict[str, Dims] | None:
        """The tensor's dimensions for each coordinate."""
        groups = split_dims(tensor.dims, list(self.coordinates.values()))
        return None if groups is None else dict(zip(self.coordinates, groups))

    def lane_stride(self, tensor: Tensor) -> int | None:
        """How far apart the lanes of a vector lie; None if that varies."""
        if (groups := self.groups(tensor)) is None:
            return None
        if not (dims := groups[self.along]):
            return 0
        return dims[-1][1] if len(dims) == 1 or self.factor(dims[-1][0]) == self.lanes else None

    def interleaved(self, tensor: Tensor) -> tuple[int, int] | None:
        """If the lanes take turns among a few contiguous runs: their number, and how far apart they lie."""
        dims = (self.groups(tensor) or {}).get(self.along, [])
        if self.starts_anywhere or len(dims) != 2 or dims[0][1] != 1 or not divides(dims[1][0], self.lanes):
            return None
        return int(dims[1][0]), dims[1][1]

    def address_factor(self, tensor: Tensor) -> int:
        """Of the first lane's address, if the lanes lie side by side or all in one place."""
        groups = self.groups(tensor) or {"": tensor.dims}
        outer = [s for name, dims in groups.items() for _, s in (dims[:-1] if name == self.along else dims)]
        return min(map(self.factor, (tensor.offset, *outer)))

    def factor(self, number: int) -> int:
        """The larger of `lanes` and 4 that divides it, or else 1."""
        factors = () if self.starts_anywhere else (self.lanes, 4)
        return next((factor for factor in factors if divides(factor, number)), 1)


class Spread(Enum):
    UNIFORM = 0  # the same in every lane: a scalar
    LINEAR = 1  # counts up from lane to lane: the first lane's scalar
    VARYING = 2


_KEEPS_LINEAR = {
    ("add", Spread.LINEAR, Spread.UNIFORM),
    ("add", Spread.UNIFORM, Spread.LINEAR),
    ("sub", Spread.LINEAR, Spread.UNIFORM),
}
_CUTS_BETWEEN_VECTORS = {("lt", Spread.LINEAR, Spread.UNIFORM), ("le", Spread.UNIFORM, Spread.LINEAR)}


def known_factor(root: Expr, space: Space) -> int:
    """`Space.factor` of an int32 that is uniform or linear, in the first lane."""
    factors: dict[Expr, int] = {}
    for node in walk([root]):
        args, factors[node] = [factors[arg] for arg in node.args], 1
        if node.dtype != INT32:
            continue
        if node.op in ("literal", "argument", "size"):
            factors[node] = space.factor(node.payload if node.op == "size" else int(node.payload))
        elif node.op == "load" and node.payload.value is POSITIONS:
            factors[node] = space.address_factor(node.payload)
        elif node.op in ("add", "sub", "mul"):
            factors[node] = max(args) if node.op == "mul" else min(args)
    return factors[root]


def find_spreads(root: Expr, space: Space) -> dict[Expr, Spread] | None:
    """None if some node has no vector form."""
    spreads: dict[Expr, Spread] = {}
    for node in walk([root]):
        args = [spreads[arg] for arg in node.args]
        spread = Spread.UNIFORM if all(arg is Spread.UNIFORM for arg in args) else Spread.VARYING
        if space.lanes == 1:
            pass
        elif node.op in ("accumulator", "operand"):
            spread = Spread.VARYING
        elif node.op == "load" and (stride := space.lane_stride(node.payload)) != 0:
            spread = Spread.LINEAR if stride == 1 and node.payload.value is POSITIONS else Spread.VARYING
        elif (node.op, *args) in _KEEPS_LINEAR:
            spread = Spread.LINEAR
        elif (node.op, *args) in _CUTS_BETWEEN_VECTORS and all(
            known_factor(arg, space) == space.lanes for arg in node.args
        ):
            spread = Spread.UNIFORM
        if spread is Spread.VARYING and not _has_vector_form(node, args):
            return None
        spreads[node] = spread
    return spreads


def _has_vector_form(node: Expr, args: list[Spread]) -> bool:
    types = {compute_type(n.dtype) for n in (node, *node.args)}
    if any(dtype.itemsize > 4 for dtype in types):
        return False
    if node.op == "read":
        return args == [Spread.LINEAR]
    if node.op == "check":
        return args[1] is Spread.UNIFORM
    if node.op == "cast":
        if node.dtype == FLOAT16:
            return types == {FLOAT32}
        return node.dtype != BOOL or types <= {BOOL, FLOAT32, INT32}
    if node.op == "bitcast":
        return {node.dtype, node.args[0].dtype} <= {FLOAT32, INT32}
    if node.op in ("div", "rem") and node.dtype == INT32:
        return False
    if node.op in ("lt", "le") and node.args[0].dtype == BOOL:
        return False
    return node.op == "load" or types <= {BOOL, FLOAT32, INT32}
