"""The phase of a real signal's spectrum, as exports spell it.

ONNX has no atan2. Exports take Atan(y / x), and where x is negative they add π if y is above zero, or else
take it away. At frequency 0, y is zero, which gives -π where the network was trained on π. ONNX Runtime does
give π for a length that is no power of two, since its rounding then leaves y opposite in sign to x.
"""

import math
from dataclasses import replace

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.expr import Expr
from clinfer.ir.layers import Map

_STEPS = ("where", "lt", "add", "sub", "atan", "div")
_DEPTH = 4  # below the last Where: another, a sum, the Atan and the Div


def _as_atan2(g: Builder, root: Expr) -> Expr | None:
    if root.op != "where" or (angle := root.args[2]).op != "atan" or angle.args[0].op != "div":
        return None
    y, x = angle.args[0].args
    zero, pi = (ex.argument(x.dtype.type(number), x.dtype) for number in (0, math.pi))
    is_phase = root is ex.where(x < zero, ex.where(y > zero, angle + pi, angle - pi), angle)
    if not is_phase or not g.uneven_spectra.issuperset(map(ex.source, (y, x))):
        return None
    return ex.where(ex.equal(y, 0), ex.where(x < 0, pi, zero), root)


def settle_phase(g: Builder) -> None:
    """If the latest layer ends that spelling, give it atan2's results where y is zero."""
    steps = {x.output: x.expr for x in g.layers if isinstance(x, Map) and x.expr.op in _STEPS}

    def definition(node: Expr) -> Expr | None:
        return steps.get(node.payload.value) if node.op == "load" and node.payload.is_whole else None

    root = g.layers[-1].expr
    for _ in range(_DEPTH):
        root = ex.rewrite(root, definition)
    if (settled := _as_atan2(g, root)) is not None:
        g.layers[-1] = replace(g.layers[-1], expr=settled)
