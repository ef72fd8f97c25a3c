"""The LSTM that ONNX Runtime's quantiser writes."""

from typing import Any

from clinfer.ir.builder import Builder
from clinfer.ir.tensor import Tensor
from clinfer.ops.microsoft.qlinear import dynamic_quantize_matmul
from clinfer.ops.onnx.matmul import transposed
from clinfer.ops.onnx.movement import join
from clinfer.ops.onnx.quantize import MICROSOFT, real
from clinfer.ops.onnx.recurrence import RECURRING, Product, Recurrence, pick
from clinfer.ops.onnx.recurrent import lstm_cell
from clinfer.ops.operands import float_type, require_shape
from clinfer.ops.registry import operator


@operator("DynamicQuantizeLSTM", domain=MICROSOFT, further=RECURRING)
def dynamic_quantize_lstm(
    g: Builder,
    x: Tensor,
    w: Tensor,
    r: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    initial_h: Tensor | None,
    initial_c: Tensor | None,
    peepholes: Tensor | None,
    w_scale: Tensor,
    w_zero: Tensor,
    r_scale: Tensor,
    r_zero: Tensor,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    float_type(x, bias, initial_h, initial_c, peepholes, w_scale, r_scale)
    net = Recurrence(g, x, lengths, transposed(r), **attributes)
    net.check(4, transposed(w), transposed(r), bias)
    for setting in (w_scale, w_zero, r_scale, r_zero):
        require_shape(setting, "a scale or zero point", (net.directions,), (net.directions, 4 * net.size))

    def product(*weights: Tensor) -> Product:
        return lambda way, rows: dynamic_quantize_matmul(g, rows, *(pick(each, way) for each in weights))

    cell, project = lstm_cell(net, peepholes, input_forget), product(w, w_scale, w_zero)
    bias, initial = net.summed_bias(bias, 4), [initial_h, initial_c]
    if not net.has_kernel:
        return net.unroll(cell, project, [product(r, r_scale, r_zero)], bias, initial)
    rows = g.reshape(net.x, (net.steps * net.batch, net.features))
    inputs = join(g, [project(way, rows) for way in range(net.directions)], 1)
    settings = (each.viewed((net.directions, each.size // net.directions, 1)) for each in (r_scale, r_zero))
    weights = g.map(real, transposed(r), *settings)
    return net.recur(cell, inputs, weights, bias, initial, rounds_vector=True)
