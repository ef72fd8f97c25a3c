"""Tells any attention kernel of its queries, keys, values and scores."""

from math import gcd

from clinfer.ir.expr import FLOAT32
from clinfer.ir.extent import is_free, same
from clinfer.ir.layers import Attention
from clinfer.ir.tensor import Tensor
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.epilogue import write_epilogue
from clinfer.schedule.codegen.expression import write_expression
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.codegen.lanes import Space


def _sharing(layer: Attention, tensor: Tensor) -> int:
    """How many heads of the queries read each head of `tensor`."""
    heads = layer.q.shape[1]
    if is_free(heads) and same(heads, tensor.shape[1]):
        return 1
    return int(heads // tensor.shape[1] if tensor.strides[1] or tensor is layer.q else heads)


def common_sharing(layer: Attention) -> int:
    return gcd(_sharing(layer, layer.k), _sharing(layer, layer.v))


def largest_divisor(number: int, most: int) -> int:
    return max(count for count in range(1, max(most, 1) + 1) if number % count == 0)


def start_attention(
    layer: Attention,
    context: Context,
    template: str,
    score_lanes: int,
    lanes: int,
    along: str = "query",
    in_runs: bool = False,
) -> KernelBuilder:
    """A vector of scores `along` the keys may start at any, unless they come `in_runs` of its length."""
    batch, heads, queries, size = layer.q.shape
    keys = layer.k.shape[2]
    builder = context.start_kernel(template, "attention_operands")
    builder.define(HEAD_SIZE=size, VALUE_SIZE=layer.v.shape[3], ZERO_UNDEFINED=layer.zero_undefined)
    builder.sizes(heads=heads, queries=queries, keys=keys)
    for name, tensor in (("q", layer.q), ("k", layer.k), ("v", layer.v)):
        strides = zip(("batch", "head", "token"), tensor.strides)
        builder.sizes(
            **{f"{name}_offset": tensor.offset}, **{f"{name}_{axis}_stride": s for axis, s in strides}
        )
        storage = context.storage(tensor.value)
        builder.reader(name.upper(), storage, lanes)
        if storage.dtype.kind == "i":  # an 8-bit cache, which only a single query reads as it is
            load = f"LOAD_{name.upper()}(at)"
            builder.macros[load] = f"convert_float{lanes}({builder.macros[load]})"
        builder.define(**{f"{name}_sharing": _sharing(layer, tensor)})
        if along == "key":
            hint = (
                ""
                if not builder.has_pointer(storage)
                else f"PREFETCH({builder.access(storage).name} + (at) + {lanes} * step)"
            )
            builder.macros[f"PREFETCH_{name.upper()}(at, vectors)"] = (
                f"UNROLL for (int step = 0; step < (vectors); step++) {hint}"
            )
    builder.define(SPANNED=bool(layer.span), PAGED=layer.rows is not None)
    if layer.rows is not None:
        builder.reader("PLACE", context.storage(layer.rows.value), 1)
    for name, end in zip(("first_key", "key_end"), layer.span):
        write_expression(
            context, builder, name, end, Space({"head": batch * heads, "query": queries}, "query", 1)
        )
    coordinates = {"head": batch * heads, "query": queries, "key": keys}
    space = Space(coordinates, along, score_lanes, starts_anywhere=along == "key" and not in_runs)
    write_expression(context, builder, "score", layer.score, space, FLOAT32)
    if score_lanes > 1:
        write_expression(context, builder, "one_score", layer.score, Space(coordinates, along, 1), FLOAT32)
    builder.macros["ONE_SCORE(head, query, key, product)"] = (
        f"{'one_score' if score_lanes > 1 else 'score'}(ARGUMENTS, head, query, key, product)"
    )
    write_epilogue(context, builder, layer, layer.v.shape[3], lanes)
    return builder


def cpu_lanes(layer: Attention) -> int:
    return 4 if layer.q.shape[3] % 16 or layer.v.shape[3] % 16 else 16


def read_halves(layer: Attention, context: Context, builder: KernelBuilder) -> None:
    """Define `HALVES_OF_Q(at)` and its kin: the bits of four."""
    for name, tensor in zip("QKV", (layer.q, layer.k, layer.v)):
        storage, bits = context.storage(tensor.value), f"bits_of_halves(LOAD_{name}(at))"
        if not storage.is_image:
            bits = f"(*(__global const uint2 *)({builder.access(storage).address('at')}))"
        builder.macros[f"HALVES_OF_{name}(at)"] = bits
