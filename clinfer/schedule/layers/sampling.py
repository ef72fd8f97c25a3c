"""Plans Sample layers."""

from clinfer.errors import UnsupportedError
from clinfer.ir.sampling import UNDEFINED_LOGITS, Sample
from clinfer.schedule.codegen.context import Context, plan_layer
from clinfer.schedule.codegen.expression import use_vector_math, write_expression
from clinfer.schedule.codegen.lanes import Space

_MOST_TOKENS = 1 << 24  # the kernel holds their indices as floats


@plan_layer.register
def plan_sample(layer: Sample, context: Context) -> None:
    if layer.count > _MOST_TOKENS:
        raise UnsupportedError(f"a vocabulary of {layer.count} tokens is too large")
    builder, device = context.start_kernel("sample"), context.device
    lanes = 16 if device.is_cpu else 4
    if device.is_cpu:
        use_vector_math(builder, lanes)
    space = Space({"row": 1, "col": layer.count}, "col", lanes, starts_anywhere=True)
    write_expression(context, builder, "logit", layer.logit, space)
    for name, tensor in (("SETTING", layer.settings), ("SEED", layer.seed)):
        builder.reader(name, context.storage(tensor.value), 1)
    builder.pointer("FLAGS", context.failure_flag, writes=True)
    builder.pointer("RESULT", context.place_output(layer.output), writes=True)
    builder.sizes(count=layer.count, position=layer.position)
    builder.define(LANES=lanes, UNDEFINED=context.check_code(UNDEFINED_LOGITS))
    builder.grid(1, context.group_size(min(1024, device.local_memory // 16)))
