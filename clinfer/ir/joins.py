"""The expression that puts whole values side by side, as a Concat of channels does, and its inverse."""

from collections.abc import Sequence

from clinfer.ir import expr as ex
from clinfer.ir.expr import Expr
from clinfer.ir.extent import is_free
from clinfer.ir.tensor import Value


def side_by_side(parts: Sequence[Value]) -> Expr:
    """They have equally many rows."""
    shape = (parts[0].rows, sum(part.cols for part in parts))
    row, col, start = ex.position(shape, 0), ex.position(shape, 1), parts[0].cols
    result = ex.at(parts[0].whole(), row, col)
    for part in parts[1:]:
        within = col - ex.argument(start)
        result, start = ex.where(within < 0, result, ex.at(part.whole(), row, within)), start + part.cols
    return result


def joined_values(root: Expr) -> list[Value]:
    """Those that `root` puts side by side; none if it does anything else."""
    node, parts = root, list[Value]()
    while node.op == "where" and node.args[2].op == "read":
        node, parts = node.args[1], [node.args[2].payload, *parts]
    if not parts or node.op != "read":
        return []
    parts.insert(0, node.payload)
    if (
        any(x.dtype != root.dtype or x.state or is_free(x.cols) for x in parts)
        or side_by_side(parts) is not root
    ):
        return []
    return parts if all(x.rows == parts[0].rows for x in parts) else []
