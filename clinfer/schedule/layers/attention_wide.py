"""Plans Attention layers whose heads are too wide for registers, on the kernels of ordinary products."""

from collections.abc import Iterator, Sequence

from clinfer.ir import expr as ex
from clinfer.ir.attention import fits_kernels
from clinfer.ir.expr import FLOAT16, FLOAT32, INT32, Expr
from clinfer.ir.layers import Attention, Layer, Map, MatMul, Normalize
from clinfer.ir.tensor import DType, Tensor, allocate, coalesce
from clinfer.schedule.codegen.context import Context, plan_layer
from clinfer.schedule.layers.attention_tensor import TENSOR, fits_tensor_cores
from clinfer.schedule.oversized import plan_within_limit
from clinfer.schedule.query_slices import query_slices, seen_values, softmax_of

_HALF_GAIN = 2.0**14  # so that the shares of thousands of keys are not subnormal


def _steps(layer: Attention, context: Context) -> Iterator[Layer]:
    (batch, heads, queries, _), keys, size = layer.q.shape, layer.k.shape[2], layer.v.shape[3]
    q, k, v, own = layer.q, layer.k.permute((0, 1, 3, 2)), layer.v, ex.accumulator(FLOAT32)

    def scratch(shape: Sequence[int], dtype: DType, padded: bool = False) -> Tensor:
        tensor = allocate(shape, dtype, padded=padded)
        context.bind(tensor.value, context.scratch(dtype, tensor.value.extent))
        return tensor

    def product(a: Tensor, b: Tensor, result: Tensor, element: Expr) -> MatMul:
        """Neighbouring heads may share one of `b`."""
        lead = (batch, b.shape[1], heads // b.shape[1])
        b = b.viewed((*lead[:2], 1, *b.shape[2:])).expand((*lead, *b.shape[2:]))
        a = a.viewed((*lead, *a.shape[2:]))
        return MatMul(output=result.value, expr=element, a=a, b=b, origins=layer.origins)

    if len(coalesce(zip(q.shape[:2], q.strides))) > 1:
        q = scratch(q.shape, context.storage(q.value).dtype)
        yield Map(output=q.value, expr=ex.load(layer.q))
    if layer.span:
        ends, v = scratch(q.shape[:3], INT32), scratch(v.shape, context.storage(v.value).dtype)
        yield Map(output=ends.value, expr=layer.span[1])
        yield Map(output=v.value, expr=seen_values(layer, ends))
    is_half = context.wants_half(layer) and context.storage(v.value).is_half
    gain, mixed = _HALF_GAIN if is_half else 1, scratch((batch * heads, queries * size), FLOAT32)
    for start, count, score in query_slices(layer, context.device):
        scores = scratch((batch, heads, count, keys), FLOAT32)
        yield product(q.slice(2, start, count), k, scores, score)
        terms, share = softmax_of(layer, ex.load(scores))
        shares = scratch(scores.shape, FLOAT16 if is_half else FLOAT32, padded=True)
        yield Normalize(output=shares.value, expr=share * gain, ops=("max", "sum"), terms=terms, length=keys)
        part = allocate((batch * heads, count * size), FLOAT32)
        context.house(part.value, mixed.slice(1, start * size, count * size))
        yield product(shares, v, part, own * (1 / gain))
    result = ex.load(mixed.viewed((batch, heads, queries, size)).move_axis(1, 2))
    yield Map(output=layer.output, expr=ex.rewrite(layer.expr, {own: result}.get))


@plan_layer.register
def plan_attention(layer: Attention, context: Context) -> None:
    if fits_kernels(layer.q, layer.v) or (context.allows(TENSOR) and fits_tensor_cores(layer, context)):
        plan_layer.dispatch(Layer)(layer, context)
        return
    steps = list(_steps(layer, context))
    for step in steps:
        plan_within_limit(step, context)
    context.report.slices = sum(isinstance(step, Normalize) for step in steps)
    context.report.kernel, context.report.problem = "products in slices", ""
