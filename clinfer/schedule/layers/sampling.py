"""Plans FilterLogits and Sample layers."""

from functools import partial

from clinfer.errors import UnsupportedError
from clinfer.ir.filtering import FIELDS, HEAD, MASK, FilterLogits
from clinfer.ir.sampling import UNDEFINED_LOGITS, Sample
from clinfer.ir.tensor import Tensor, ceil_div
from clinfer.schedule.codegen.context import Context
from clinfer.schedule.codegen.expression import use_vector_math, write_expression
from clinfer.schedule.codegen.kernel_builder import KernelBuilder
from clinfer.schedule.codegen.lanes import Space
from clinfer.schedule.staging import DECODING_GROUP
from clinfer.schedule.variants import Variant

_plain = partial(Variant, sample="sampling", shares_memory=False)
FILTER_LOGITS = _plain("filter_logits", "Filtering logits", "Penalties and forbidden tokens")
SAMPLE = _plain("sample", "Sampling", "The next token", stage_in=("decoding",))
_MOST_TOKENS = 1 << 24  # the kernel holds their indices as floats
_FILTERED_SPAN = 2048  # tokens of one group, which keeps six bytes of local memory for each


def _read_rows(context: Context, builder: KernelBuilder, **tensors: Tensor) -> None:
    """Define `<name>_AT(at)`, within the `row` that is in scope."""
    for name, tensor in tensors.items():
        builder.reader(name, context.storage(tensor.value), 1)
        first, stride = (builder.scalar_argument(size) for size in (tensor.offset, tensor.strides[0]))
        builder.macros[f"{name}_AT(at)"] = f"LOAD_{name}({first} + row * {stride} + (at))"


@FILTER_LOGITS.plans(FilterLogits)
def plan_filter_logits(layer: FilterLogits, context: Context) -> None:
    builder, rows = context.start_kernel("filter_logits"), layer.texts.shape[0]
    count = layer.output.cols
    write_expression(context, builder, "logit", layer.logit, Space({"row": rows, "col": count}, "col", 1))
    write_expression(context, builder, "length_of", layer.length, Space({"row": rows}, "row", 1))
    _read_rows(context, builder, TEXT=layer.texts, RULE=layer.rules)
    builder.pointer("RESULT", context.place_output(layer.output), writes=True)
    builder.sizes(count=count)
    builder.define(SPAN=_FILTERED_SPAN, HEAD=HEAD, MASK=MASK, RECORD=len(FIELDS))
    builder.define(**{name: index for index, name in enumerate(FIELDS)})
    builder.grid(rows * ceil_div(count, _FILTERED_SPAN), context.group_size(256))


@SAMPLE.plans(Sample)
def plan_sample(layer: Sample, context: Context) -> None:
    if layer.count > _MOST_TOKENS:
        raise UnsupportedError(f"a vocabulary of {layer.count} tokens is too large")
    builder, device = context.start_kernel("sample"), context.device
    lanes = 16 if device.is_cpu else 4
    if device.is_cpu:
        use_vector_math(builder, lanes)
        builder.can_be_stage = False  # that would cost a compile, and save nothing
    rows = layer.output.size
    space = Space({"row": rows, "col": layer.count}, "col", lanes)
    write_expression(context, builder, "logit", layer.logit, space)
    write_expression(context, builder, "position_of", layer.position, Space({"row": rows}, "row", 1))
    _read_rows(context, builder, SETTING=layer.settings, SEED=layer.seed)
    builder.pointer("FLAGS", context.failure_flag, writes=True)
    builder.pointer("RESULT", context.place_output(layer.output), writes=True)
    builder.sizes(count=layer.count)
    builder.define(LANES=lanes, UNDEFINED=context.check_code(UNDEFINED_LOGITS))
    builder.grid(rows, context.group_size(min(DECODING_GROUP, device.local_memory // 16)))
