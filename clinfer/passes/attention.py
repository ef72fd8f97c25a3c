"""Finds product, softmax, product, and makes them one layer that never stores the scores."""

from math import prod

from clinfer.ir import expr as ex
from clinfer.ir.attention import can_attend, in_whole_texels
from clinfer.ir.builder import Builder, in_texels
from clinfer.ir.expr import Expr
from clinfer.ir.extent import all_same, divides, same
from clinfer.ir.layers import Attention, Layer, Map, MatMul, Network, Normalize
from clinfer.ir.tensor import Tensor, allocate, same_dims
from clinfer.ir.views import compose
from clinfer.passes.uses import Uses, joined_origins


def _softmax_form(layer: Normalize) -> bool | None:
    """None if it is no softmax; else whether it turns NaN into zero, as PyTorch's exports do."""
    if layer.ops != ("max", "sum"):
        return None
    score = layer.terms[0]
    weight = ex.call("exp", score - ex.statistic(0, score.dtype))
    share = weight / ex.statistic(1, score.dtype)
    if layer.terms[1] is not weight:
        return None
    if layer.expr is share:
        return False
    guard = layer.expr.args if layer.expr.op == "where" else None
    return (
        True
        if guard and guard[0] is ex.is_nan(share) and guard[1].number == 0 and guard[2] is share
        else None
    )


def _without_repeats(tensor: Tensor, copied: Tensor) -> Tensor | None:
    """The heads of `copied`, if the copy repeats each in place, as grouped-query attention is exported."""
    batch, heads, *rest = tensor.shape
    for times in (size for size, stride in copied.dims if same(stride, 0) and divides(size, heads)):
        seen = compose(tensor.viewed((batch, heads // times, times, *rest)), copied)
        if seen is not None and same(seen.strides[2], 0):
            return seen.slice(2, 0, 1).viewed((batch, heads // times, *rest))
    return None


def _peel(
    tensor: Tensor, uses: Uses, scalable: bool, may_repeat: bool = True
) -> tuple[Tensor, float, list[Layer]]:
    """Look through copies, and through constant factors if `scalable`."""
    factor, peeled = 1.0, list[Layer]()
    while isinstance(writer := uses.writer.get(tensor.value), Map):
        root, number = writer.expr, 1.0
        # Any other factor may be there to keep the product in range.
        if scalable and root.op == "mul" and 2**-8 <= abs(found := root.args[1].number or 0) <= 2**8:
            root, number = root.args[0], found
        seen = compose(tensor, root.payload) if root.op == "load" else None
        if seen is None and may_repeat and root.op == "load":
            seen = _without_repeats(tensor, root.payload)
        if seen is None or not in_texels(seen):
            break
        tensor, factor = seen, factor * number
        peeled.append(writer)
    return tensor, factor, peeled


def _with_heads(tensor: Tensor) -> Tensor | None:
    *batch, tokens, size = tensor.shape
    return tensor.view((prod(batch[:1]), prod(batch[1:]), tokens, size))


def _match(second: MatMul, uses: Uses) -> tuple[list[Layer], Layer] | None:
    """The new layers, and the last old one that they replace."""
    softmax = uses.writer.get(second.a.value)
    if not isinstance(softmax, Normalize) or uses.only_reader(softmax.output) is not second:
        return None
    zero_undefined = _softmax_form(softmax)
    if zero_undefined is None or not second.a.is_whole or not same(second.a.shape[-1], softmax.length):
        return None
    reads = [
        n
        for n in ex.walk(softmax.terms[:1])
        if (read := ex.source(n)) and isinstance(uses.writer.get(read), MatMul)
    ]
    if len(reads) != 1 or reads[0].op != "load" or not reads[0].payload.is_whole:
        return None
    first = uses.writer[reads[0].payload.value]
    if not isinstance(first, MatMul) or uses.only_reader(first.output) is not softmax:
        return None
    q, k, v = map(_with_heads, (first.a, first.b.move_axis(first.b.rank - 1, first.b.rank - 2), second.b))
    if q is None or k is None or v is None or not all_same((*q.shape[:2], k.shape[2]), v.shape[:3]):
        return None
    if not can_attend(q, v):
        return None

    (q, q_factor, q_peeled), (k, k_factor, k_peeled) = _peel(q, uses, True, False), _peel(k, uses, True)
    v, _, v_peeled = _peel(v, uses, False)
    own = ex.accumulator(ex.FLOAT32)
    product = own if q_factor * k_factor == 1 else own * ex.argument(q_factor * k_factor, own.dtype)
    scaled = ex.rewrite(first.expr, lambda node: product if node is own else None)
    score = ex.rewrite(softmax.terms[0], lambda node: scaled if node is reads[0] else None)
    if score.dtype != own.dtype:
        return None

    batch, heads, queries, _ = q.shape
    g = Builder()
    g.origins = joined_origins(softmax, first, second, *q_peeled, *k_peeled, *v_peeled)
    size, (q, k, v) = v.shape[3], (in_whole_texels(g, x) for x in (q, k, v))
    result = allocate((batch, heads, queries, v.shape[3]), own.dtype, (0, 2, 1, 3)).slice(3, 0, size)

    def attention(layer: Layer | None, element: Expr) -> Attention:
        output = result.value if layer is None else layer.output
        return Attention(
            output=output,
            expr=element,
            origins=g.origins,
            q=q,
            k=k,
            v=v,
            score=score,
            zero_undefined=zero_undefined,
        )

    if result.is_whole:
        return [*g.layers, attention(second, second.expr)], second
    reader = uses.only_reader(second.output)
    if (
        isinstance(reader, Map)
        and second.expr is own
        and size == v.shape[3]
        and reader.expr.op == "load"
        and not reader.output.has_gaps
    ):
        # Exports transpose the result to just the order in which it is stored.
        transposed = allocate(result.shape, own.dtype).permute((0, 2, 1, 3))
        if same(reader.expr.payload.offset, 0) and same_dims(reader.expr.payload.dims, transposed.dims):
            return [*g.layers, attention(reader, own)], reader
    element = ex.rewrite(second.expr, lambda node: ex.load(result) if node is own else None)
    return [
        *g.layers,
        attention(None, own),
        Map(output=second.output, expr=element, origins=second.origins),
    ], second


def find_attention(network: Network) -> list[Layer]:
    """The layers that this leaves without a reader are for `drop_dead`."""
    uses = Uses(network)
    matches = (_match(layer, uses) for layer in network.layers if isinstance(layer, MatMul))
    replacements = {old: new for new, old in filter(None, matches)}
    return [new for layer in network.layers for new in replacements.get(layer, [layer])]
