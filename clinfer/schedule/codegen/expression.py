"""Writes an expression as a kernel function that computes several neighbouring elements at once."""

from collections import Counter
from collections.abc import Sequence
from math import prod

import numpy as np

from clinfer.ir.expr import BOOL, FLOAT_FUNCTIONS, INT32, Expr
from clinfer.ir.extent import divides
from clinfer.ir.tensor import POSITIONS, Tensor
from clinfer.schedule.codegen.c_syntax import c_literal, c_operation, repeats_arguments
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.codegen.lanes import Space, Spread, find_spreads, known_factor
from clinfer.schedule.codegen.shortcuts import with_shortcuts
from clinfer.schedule.storage import Access, stored_type, value_type

_LONGEST_INLINE = 200  # characters; compilers limit how deeply brackets nest
_OWN_VECTOR_MATH = ("exp", "bounded_exp", "erf", "tanh")
_APPROXIMATE = FLOAT_FUNCTIONS - {"floor", "ceil", "rint", "trunc"} | {"pow"}
# Fused, a product would have other bits in a sum than where it is compared or computed again.
_NO_CONTRACTION = "#pragma OPENCL FP_CONTRACT OFF"


class _Body:
    """The statements of one function."""

    def __init__(
        self, context: Context, builder: KernelBuilder, space: Space, spreads: dict[Expr, Spread]
    ) -> None:
        self.context, self.builder, self.space, self.spreads = context, builder, space, spreads
        self.lines: list[str] = []
        self._named: dict[Expr, str] = {}
        self._uses: Counter[Expr] = Counter()
        for node in spreads:
            self._uses.update(node.args * (2 if repeats_arguments(node) else 1))

    def text(self, node: Expr) -> str:
        """What is used once is written in place, so that `where` evaluates only the side it takes."""
        if node in self._named:
            return self._named[node]
        text = self._source(node)
        if node.op not in ("literal", "argument", "size") and (
            self._uses[node] > 1 or len(text) > _LONGEST_INLINE
        ):
            text = self._named[node] = self._declare(value_type(node.dtype, self._lanes(node)), text)
        return text

    def vector(self, node: Expr) -> str:
        text, spread, lanes = self.text(node), self.spreads[node], self.space.lanes
        if spread is Spread.VARYING or lanes == 1:
            return text
        if spread is Spread.LINEAR:
            return f"({text} + LANE_NUMBERS{lanes})"
        return f"(({value_type(node.dtype, lanes)})({'-' if node.dtype == BOOL else ''}{text}))"

    def _lanes(self, node: Expr) -> int:
        return self.space.lanes if self.spreads[node] is Spread.VARYING else 1

    def _declare(self, c_type: str, text: str) -> str:
        name = f"t{len(self.lines)}"
        self.lines.append(f"const {c_type} {name} = {text};")
        return name

    def _source(self, node: Expr) -> str:
        self.context.require_type(node.dtype)
        lanes = self._lanes(node)
        match node.op:
            case "literal":
                return c_literal(node.payload.item(), node.dtype)
            case "argument":
                return self._argument(node)
            case "size":
                return self.builder.scalar_argument(node.payload)
            case "accumulator":
                return "own"
            case "operand":
                return f"operands[{node.payload}]"
            case "statistic":
                return f"statistics[{node.payload}]"
            case "load":
                return self._load(node.payload, lanes)
            case "read":
                return self._read(node, lanes)
            case "check":
                flags = self.builder.access(self.context.failure_flag, writes=True).name
                code = self.context.check_code(node.payload)
                return (
                    f"(require({self.text(node.args[1])}, {flags}, {code}), {self._as(node.args[0], lanes)})"
                )
        if node.op == "where" and lanes > 1 and not self.builder.device.is_cpu and self._is_chosen_read(node):
            return self._chosen_read(node, lanes)
        args = (
            [self._as(arg, lanes) for arg in node.args] if node.op != "where" else self._choice(node, lanes)
        )
        if self.builder.device.is_cpu and value_type(node.dtype) == "float":
            # A driver's scalar and vector functions may differ in the last bit.
            if node.op in _OWN_VECTOR_MATH:
                use_vector_math(self.builder, lanes)
                return (
                    f"vector_{node.op}({args[0]})"
                    if lanes > 1
                    else f"vector_{node.op}((FLOATS)({args[0]})).s0"
                )
            if node.op in _APPROXIMATE and lanes < (width := self.space.agrees_with):
                return c_operation(node, [f"(float{width})({arg})" for arg in args], width) + ".s0"
        if node.op in ("sin", "cos", "tan") and lanes > 1 and self.builder.device.quirks.mixes_angles:
            self.builder.use_header("trigonometry")
            return f"{node.op}_apart{lanes}({args[0]})"
        if (
            node.op in ("min", "max")
            and value_type(node.dtype) == "float"
            and self.builder.device.capabilities.ptx >= 80
        ):
            return f"{node.op}_or_nan{lanes}({', '.join(args)})"
        return c_operation(node, args, lanes)

    def _as(self, node: Expr, lanes: int) -> str:
        return self.vector(node) if lanes > 1 else self.text(node)

    def _choice(self, node: Expr, lanes: int) -> list[str]:
        return [self.text(node.args[0]), self._as(node.args[1], lanes), self._as(node.args[2], lanes)]

    def _argument(self, node: Expr) -> str:
        number = np.array([node.payload], np.int32 if node.payload.itemsize < 4 else None)
        words = [self.builder.scalar_argument(word) for word in number.view(np.int32).tolist()]
        name = value_type(node.dtype)
        if len(words) == 2:
            return f"as_{name}((int2)({words[0]}, {words[1]}))"
        return f"as_float({words[0]})" if name == "float" else f"(({name}){words[0]})"

    def _address(self, tensor: Tensor) -> str:
        groups, scalar_argument = self.space.groups(tensor), self.builder.scalar_argument
        if groups is None:
            names = list(self.space.coordinates)
            flat = names[0]
            for name in names[1:]:
                flat = f"({flat} * {scalar_argument(self.space.coordinates[name])} + {name})"
            groups = {flat: tensor.dims}
        terms = [scalar_argument(tensor.offset)]
        for coordinate, dims in groups.items():
            for index, (size, stride) in enumerate(dims):
                if stride == 0:
                    continue
                inner = prod(count for count, _ in dims[index + 1 :])
                digit = f"(uint){coordinate}" + (f" / (uint){scalar_argument(inner)}" if inner > 1 else "")
                digit += f" % (uint){scalar_argument(size)}" if index else ""
                digit = f"(int)({digit})" if len(dims) > 1 else coordinate
                terms.append(digit if stride == 1 else f"{digit} * {scalar_argument(stride)}")
        return " + ".join(terms)

    def _load(self, tensor: Tensor, lanes: int) -> str:
        address = self._address(tensor)
        if tensor.value is POSITIONS:
            return f"({address})" if lanes == 1 else self._lane_by_lane(address, INT32)
        access = self.builder.access(self.context.storage(tensor.value))
        if lanes == 1:
            return access.load(address)
        if self.space.lane_stride(tensor) == 1:
            return access.load(address, lanes, self.space.address_factor(tensor) >= 4)
        if tensor.dtype.kind == "f" and (runs := self.space.interleaved(tensor)):
            (count, stride), first = runs, self._declare("int", address)
            apart = self.builder.scalar_argument(stride)
            places = (f"{first} + {lane % count} * {apart} + {lane // count}" for lane in range(lanes))
            return f"(({value_type(tensor.dtype, lanes)})({', '.join(map(access.load, places))}))"
        return self._lane_by_lane(access.load(address), tensor.dtype)

    def _lane_by_lane(self, element: str, dtype: np.dtype[np.generic]) -> str:
        along, lanes, name = self.space.along, self.space.lanes, f"t{len(self.lines)}"
        coordinate = f"{name}_first + lane"
        if self.space.is_ragged:
            coordinate = (
                f"LEAST({coordinate}, {self.builder.scalar_argument(self.space.coordinates[along] - 1)})"
            )
        # No array, which Mesa's compilers would keep in scratch memory.
        names = ", ".join(f"{name}_{lane}" for lane in range(lanes))
        self.lines += [f"{value_type(dtype)} {names};", f"const int {name}_first = {along};"]
        value = f"{'-' if dtype == BOOL else ''}{element}"
        self.lines += [
            f"{{ const int lane = {lane}, {along} = {coordinate}; {name}_{lane} = {value}; }}"
            for lane in range(lanes)
        ]
        return from_lanes(f"{name}_{{}}", dtype, lanes)

    def _is_whole_read(self, node: Expr) -> bool:
        """Whether no vector can straddle the end of its tensor."""
        lanes = self.space.lanes
        return known_factor(node.args[0], self.space) == lanes and divides(lanes, node.payload.extent)

    def _alternatives(self, node: Expr) -> list[Expr]:
        """What `node` is one of, in all its lanes alike."""
        if node.op != "where" or self.spreads[node.args[0]] is not Spread.UNIFORM:
            return [node]
        return self._alternatives(node.args[1]) + self._alternatives(node.args[2])

    def _is_chosen_read(self, node: Expr) -> bool:
        leaves = self._alternatives(node)
        if not all(x.op == "read" and self._lanes(x) > 1 and self._is_whole_read(x) for x in leaves):
            return False
        storages = [self.context.storage(leaf.payload) for leaf in leaves]
        return all(x.dtype == storages[0].dtype and self.builder.has_pointer(x) for x in storages)

    def _chosen_read(self, node: Expr, lanes: int) -> str:
        """A concatenation chooses its address, and then loads once."""

        def pointer(part: Expr) -> str:
            if part.op == "where":
                return f"({self.text(part.args[0])} ? {pointer(part.args[1])} : {pointer(part.args[2])})"
            last = self.builder.scalar_argument(part.payload.extent - lanes)
            name = self.builder.access(self.context.storage(part.payload)).name
            return f"{name} + clamp_address({self.text(part.args[0])}, {last})"

        storage = self.context.storage(self._alternatives(node)[0].payload)
        name = self._declare(f"__global {stored_type(storage.dtype)} *", pointer(node))
        return Access(name, storage, self.builder.device.is_cpu).load("0", lanes, aligned=True)

    def _read(self, node: Expr, lanes: int) -> str:
        """Addresses are clamped, so that a bad index never reaches another tensor."""
        access = self.builder.access(self.context.storage(node.payload))
        last = self.builder.scalar_argument(node.payload.extent - 1)
        address = self.text(node.args[0])
        if lanes == 1:
            return access.load(f"clamp_address({address}, {last})")
        factor = known_factor(node.args[0], self.space)
        if self._is_whole_read(node):
            return access.load(f"clamp_address({address}, {last} - {lanes - 1})", lanes, aligned=True)
        first = self._declare("int", address)
        element = ("-" if node.dtype == BOOL else "") + access.load(f"clamp_address({first} + {{}}, {last})")
        is_inside = f"{first} >= 0 && {first} <= {last} - {lanes - 1}"
        whole, apart = access.load(first, lanes, factor >= 4), from_lanes(element, node.dtype, lanes)
        return f"({is_inside} ? {whole} : {apart})"


def from_lanes(element: str, dtype: np.dtype[np.generic], lanes: int) -> str:
    return f"(({value_type(dtype, lanes)})({', '.join(element.format(lane) for lane in range(lanes))}))"


def use_vector_math(builder: KernelBuilder, lanes: int) -> None:
    """A scalar goes through vectors of the kernel's width, or of four if it has no others."""
    if lanes > 1:
        assert builder.macros.get("MATH_LANES", str(lanes)) == str(lanes)
        builder.define(MATH_LANES=lanes)
    if "vector_math" not in builder.includes:
        builder.includes.append("vector_math")


def add_function(builder: KernelBuilder, signature: str, lines: Sequence[str]) -> None:
    builder.functions.append(f"INLINE {signature} {{\n" + "".join(f"    {line}\n" for line in lines) + "}\n")


def write_expression(
    context: Context,
    builder: KernelBuilder,
    name: str,
    root: Expr,
    space: Space,
    own: np.dtype[np.generic] | None = None,
    statistics: np.dtype[np.generic] | None = None,
    has_operands: bool = False,
    is_for_half: bool = False,
) -> None:
    """Define `name(ARGUMENTS, coordinates..., own or statistics)`. Lanes past the end hold anything."""
    lanes = space.lanes
    head = f"{value_type(root.dtype, lanes)} {name}(PARAMETERS" + "".join(
        f", int {c}" for c in space.coordinates
    )
    head += "" if own is None else f", {value_type(own, lanes)} own"
    head += "" if statistics is None else f", const {value_type(statistics)} *statistics"
    head += f", const {value_type(root.dtype, lanes)} *operands" if has_operands else ""
    root = with_shortcuts(root, context.device, is_for_half)
    spreads = find_spreads(root, space)
    if spreads is not None:
        body = _Body(context, builder, space, spreads)
        result = body.vector(root)
        add_function(builder, head + ")", [_NO_CONTRACTION, *body.lines, f"return {result};"])
        return
    assert not has_operands
    one_lane = Space(space.coordinates, space.along, 1, 1 if statistics is None else lanes)
    write_expression(context, builder, f"{name}_lane", root, one_lane, own, statistics)
    last = builder.scalar_argument(space.coordinates[space.along] - 1)

    def call(lane: object, own_lane: str) -> str:
        moved = f"LEAST({space.along} + {lane}, {last})"
        arguments = ["ARGUMENTS", *(moved if c == space.along else c for c in space.coordinates)]
        arguments += [] if own is None else [f"{'-' if own == BOOL else ''}{own_lane}"]
        arguments += [] if statistics is None else ["statistics"]
        return f"{'-' if root.dtype == BOOL else ''}{name}_lane({', '.join(arguments)})"

    if not context.device.is_cpu:  # where a loop's arrays may lie in scratch memory
        calls = ", ".join(call(lane, f"own.s{lane:x}") for lane in range(lanes))
        add_function(builder, head + ")", [f"return ({value_type(root.dtype, lanes)})({calls});"])
        return
    lines = [f"{value_type(root.dtype)} results[{lanes}];"]
    if own is not None:
        lines += [f"{value_type(own)} owns[{lanes}];", f"vstore{lanes}(own, 0, owns);"]
    lines += [
        f"for (int lane = 0; lane < {lanes}; lane++) results[lane] = {call('lane', 'owns[lane]')};",
        f"return vload{lanes}(0, results);",
    ]
    add_function(builder, head + ")", lines)
