"""Generates `epilogue`, which every kernel calls to apply the layer's expression and store the result."""

from clinfer.ir.expr import BOOL, FLOAT32
from clinfer.ir.extent import divides, same
from clinfer.ir.layers import Layer
from clinfer.ir.paged import WriteRows
from clinfer.ir.tensor import DType, Value
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.expression import add_function, write_expression
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.codegen.lanes import Space
from clinfer.schedule.codegen.split_access import SplitAccess
from clinfer.schedule.storage import Access, value_type

_MASK_TYPES = {"char": "char", "short": "short", "long": "long", "double": "long"}


def _quad(dtype: DType, lanes: int, first: int) -> str:
    """Lane by lane, since Oclgrind 21.10 takes lane 11 of a swizzle for uninitialised."""
    parts = ", ".join(f"result.s{lane:x}" for lane in range(first, first + 4))
    return "result" if lanes == 4 else f"(({value_type(dtype, 4)})({parts}))"


def _store_texels(access: Access | SplitAccess, lanes: int, ragged: bool) -> list[str]:
    guard = "if (col + {} < pitch) " if ragged else ""
    return [
        guard.format(first)
        + access.store(f"at + {first}", _quad(access.storage.dtype, lanes, first), 4, True)
        for first in range(0, lanes, 4)
    ]


def _store_lanes(access: Access | SplitAccess, dtype: DType, lanes: int) -> list[str]:
    sign = "-" if dtype == BOOL else ""
    if lanes < 16:  # on a GPU, an array that a loop indexes lies in scratch memory
        stores = (access.store(f"at + {lane}", f"{sign}result.s{lane}") for lane in range(lanes))
        return [f"if (col + {lane} < pitch) {store}" for lane, store in enumerate(stores)]
    return [
        f"{value_type(dtype)} results[{lanes}];",
        f"vstore{lanes}(result, 0, results);",
        f"for (int lane = 0; lane < LEAST({lanes}, pitch - col); lane++)",
        "    " + access.store("at + lane", f"{sign}results[lane]"),
    ]


def _define_overflow_check(
    context: Context, builder: KernelBuilder, output: Value, cols: int, lanes: int, suffix: str
) -> None:
    check, report = "0", ""
    if code := context.overflow_code(output):
        builder.use_header("overflow")
        used = "result"
        if not divides(lanes, cols):  # lanes past the end hold anything
            left = f"{builder.scalar_argument(cols)} - (int)(col)"
            used = f"LANE_NUMBERS{lanes} < {left} ? (result) : (float{lanes})0"
        flags = builder.access(context.failure_flag, writes=True).name
        check = f"overflows{lanes}({used})"
        report = f"require(!(seen), {flags}, {builder.scalar_argument(code)})"
    builder.macros |= {f"OVERFLOWS{suffix}(col, result)": check, f"REPORT_OVERFLOW{suffix}(seen)": report}


def _start_at_home(context: Context, builder: KernelBuilder, output: Value, cols: int) -> str:
    """Of the kernel's `row`, which may be a piece of one of the output's."""
    home, argument = context.homes[output], builder.scalar_argument
    offset, pitch = argument(home.offset), argument(home.value.cols)
    if same(cols, output.cols):
        return f"{offset} + row * {pitch}"
    pieces = argument(output.cols // cols)
    return f"{offset} + row / {pieces} * {pitch} + row % {pieces} * count"


def write_epilogue(
    context: Context,
    builder: KernelBuilder,
    layer: Layer,
    cols: int,
    lanes: int,
    own: DType | None = FLOAT32,
    statistics: DType | None = None,
    suffix: str = "",
) -> None:
    """Define `epilogue(ARGUMENTS, row, col, own or statistics)` over the output seen as rows of `cols`.

    It is `store` of `element`, and then `REPORT_OVERFLOW` of `OVERFLOWS`; all these names end in `suffix`.
    A GPU kernel with many results calls them apart and reports once, since a branch would hold up its loads.
    `col` must be a multiple of `lanes` and below `cols`. With one lane, or an unpadded output whose rows
    are not whole texels, the output is a buffer whatever was asked for.
    """
    output = layer.output
    assert not output.has_gaps or cols == output.cols
    pitch = output.pitch if output.has_gaps else cols
    space = Space({"row": output.size // cols, "col": cols}, "col", lanes)
    access = builder.access(
        context.place_output(output, in_texels=lanes > 1 and divides(4, pitch)), writes=True
    )
    write_expression(
        context,
        builder,
        f"element{suffix}",
        layer.expr,
        space,
        own,
        statistics,
        is_for_half=access.storage.is_half,
    )

    result_type = value_type(output.dtype, lanes)
    last = "own" if own is not None else "statistics" if statistics is not None else None
    pitch_name, count_name = builder.scalar_argument(pitch), builder.scalar_argument(cols)
    start = "row * pitch" if output not in context.homes else _start_at_home(context, builder, output, cols)
    if isinstance(layer, WriteRows):
        write_expression(
            context, builder, f"place{suffix}", layer.place, Space({"run": output.rows}, "run", 1)
        )
        parts = layer.width // cols
        start = f"(place{suffix}(ARGUMENTS, row / {parts}) * {parts} + row % {parts}) * pitch"
    lines = [f"const int pitch = {pitch_name}, count = {count_name}, at = {start} + col;"]
    if lanes == 1:
        lines.append(access.store("at", "result"))
        if output.has_gaps:
            zero = access.store("at + spare", f"({result_type})0")
            lines.append(f"for (int spare = 1; col == count - 1 && col + spare < pitch; spare++) {zero}")
    else:
        if output.has_gaps:
            # Whatever the expression made of the spare lanes, a zero weight would not cancel a NaN.
            mask = f"LANE_NUMBERS{lanes} < count - col"
            if mask_type := _MASK_TYPES.get(value_type(output.dtype).removeprefix("u")):
                mask = f"convert_{mask_type}{lanes}({mask})"
            lines.append(f"result = {mask} ? result : ({result_type})0;")
        ragged = not divides(lanes, pitch)
        if access.storage.is_image:
            lines += _store_texels(access, lanes, ragged)
        elif output.dtype == BOOL:
            lines += _store_lanes(access, BOOL, lanes)
        elif not ragged:
            lines.append(access.store("at", "result", lanes, aligned=True))
        else:
            tail = (
                _store_texels(access, lanes, True)
                if divides(4, pitch)
                else _store_lanes(access, output.dtype, lanes)
            )
            lines += [
                f"if (col + {lanes} <= pitch) {{ {access.store('at', 'result', lanes)} return; }}",
                *tail,
            ]
    parameter = f", {value_type(own, lanes)} own" if own is not None else ""
    parameter += f", const {value_type(statistics)} *statistics" if statistics is not None else ""
    add_function(builder, f"void store{suffix}(PARAMETERS, int row, int col, {result_type} result)", lines)
    element = f"element{suffix}(ARGUMENTS, row, col{f', {last}' if last else ''})"
    _define_overflow_check(context, builder, output, cols, lanes, suffix)
    steps = [
        f"const {result_type} result = {element};",
        f"store{suffix}(ARGUMENTS, row, col, result);",
        f"REPORT_OVERFLOW{suffix}(OVERFLOWS{suffix}(col, result));",
    ]
    add_function(builder, f"void epilogue{suffix}(PARAMETERS, int row, int col{parameter})", steps)
    builder.define(LANES=lanes, RESULT=result_type)
