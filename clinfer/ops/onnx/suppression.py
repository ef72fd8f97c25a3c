"""NonMaxSuppression. It runs on the host, since the size of its result depends on data."""

from collections.abc import Iterator

import numpy as np

from clinfer.errors import InputError, ModelError
from clinfer.ir.builder import Builder
from clinfer.ir.tensor import Array, Tensor, ceil_div, constant
from clinfer.ops.operands import FLOATS, integer, real, require_choice, require_kind
from clinfer.ops.registry import operator

_ROUND = 128  # boxes that are all compared with one another
_FEW = 64  # classes with no more candidates are suppressed together, since NumPy's calls would cost most
_LATER = ~np.tri(_ROUND, dtype=np.bool_)
_SPARSE = 6  # picking a pair out costs about as much as measuring this many
_PAIRS = 1 << 16  # compared at a time, so that the intermediate arrays stay in cache


def _measured(boxes: Array, centred: int) -> Array:
    """From [..., 4] to [5, ...]: the low corner, the high corner and the area."""
    first, second = np.ascontiguousarray(np.moveaxis(boxes, -1, 0)).reshape(2, 2, *boxes.shape[:-1])
    if centred:
        first, second = first - second / 2, first + second / 2
    low, high = np.minimum(first, second), np.maximum(first, second)
    sides = high - low
    return np.concatenate([low, high, sides[:1] * sides[1:]])


def _overlap(a: Array, b: Array, threshold: float) -> Array:
    """Whether the intersection over union of measured boxes exceeds `threshold`. They are broadcast."""
    sides = np.minimum(a[2:4], b[2:4])
    sides -= np.maximum(a[:2], b[:2])
    np.maximum(sides, 0, out=sides)
    shared, union = sides[0] * sides[1], a[4] + b[4]
    union -= shared
    shared /= union
    result: Array = shared > np.float32(threshold)
    return result


def _overlap_table(a: Array, b: Array, threshold: float, wanted: Array | None = None) -> Array:
    """`_overlap` of each of `a` with each of `b`, where `wanted`. Only boxes that meet are measured."""
    rows, columns = a[:, :, None], b[:, None]
    meet = rows[:2] < columns[2:4]
    meet &= rows[2:4] > columns[:2]
    table: Array = meet[0] & meet[1]
    if wanted is not None:
        table &= wanted
    if _SPARSE * np.count_nonzero(table) > table.size:
        table &= _overlap(rows, columns, threshold)
        return table
    pairs = np.flatnonzero(table)
    row = pairs // b.shape[1]
    table.reshape(-1)[pairs] = _overlap(
        a.take(row, axis=1), b.take(pairs - row * b.shape[1], axis=1), threshold
    )
    return table


def _survivors(kept: Array, order: Array, boxes: Array, threshold: float) -> tuple[Array, Array]:
    """The indices and measures of those `boxes` that overlap none of `kept`."""
    done, beaten = 0, np.zeros(len(order), np.bool_)
    while done < kept.shape[1] and len(order):
        step = ceil_div(_PAIRS, len(order))
        beaten |= _overlap_table(kept[:, done : done + step], boxes, threshold).any(axis=0)
        done += step
        if done >= kept.shape[1] or 4 * np.count_nonzero(beaten) > len(order):
            clear = np.flatnonzero(~beaten)
            order, boxes, beaten = order[clear], boxes.take(clear, axis=1), beaten[clear]
    return order, boxes


def _winners(boxes: Array, threshold: float) -> Array:
    """Which boxes of a round overlap no earlier winner."""
    count = boxes.shape[1]
    beats = _overlap_table(boxes, boxes, threshold, _LATER[:count, :count])
    beaten = np.zeros(count, np.bool_)
    for place in np.flatnonzero(beats.any(axis=1)).tolist():
        if not beaten[place]:
            beaten |= beats[place]
    return ~beaten


def _best_first(scores: Array, candidates: Array, size: int) -> Iterator[Array]:
    """In growing batches, since most are seldom needed. Ties go by index, and NaN comes last."""
    keys = -(scores if len(scores) == len(candidates) else scores.take(candidates))
    while len(keys) > 2 * size and not np.isnan(bound := np.partition(keys, size)[size]):
        is_taken = keys <= bound
        taken = np.flatnonzero(is_taken)
        yield candidates[taken[np.argsort(keys[taken], kind="stable")]]
        candidates, keys, size = candidates[~is_taken], keys[~is_taken], 4 * size
    yield candidates[np.argsort(keys, kind="stable")]


def _suppress(boxes: Array, centred: int, batches: Iterator[Array], most: int, threshold: float) -> Array:
    """The first `most` boxes of the batches that overlap no earlier kept one."""
    kept: list[int] = []
    winners, tries = np.empty((5, 0), boxes.dtype), 0
    for batch in batches:
        while len(batch) and len(kept) < most:
            # A few more than are missing; and ever more, while that proves too few.
            size, tries = ((most - len(kept)) * 9 // 8 + 16) << tries, tries + 1
            order, batch = batch[:size], batch[size:]
            order, waiting = _survivors(
                winners, order, _measured(boxes.take(order, axis=0), centred), threshold
            )
            while len(order) and len(kept) < most:
                won = np.flatnonzero(_winners(waiting[:, :_ROUND], threshold))
                newest = waiting.take(won, axis=1)
                winners = np.concatenate([winners, newest], axis=1)
                kept += order[won].tolist()
                order, waiting = _survivors(newest, order[_ROUND:], waiting[:, _ROUND:], threshold)
        if len(kept) >= most:
            break
    return np.array(kept[:most], np.int64)


def _suppress_together(boxes: Array, most: int, threshold: float) -> Array:
    """Which are kept of measured boxes [5, rank, class]."""
    kept = np.ones(boxes.shape[1:], np.bool_)
    step = ceil_div(_PAIRS // 4, kept.size)
    for first in range(0, len(kept), step):
        spares = ~_overlap(boxes[:, first : first + step, None], boxes[:, None, first:], threshold)
        for rank, row in enumerate(spares, first):
            kept[rank + 1 :] &= row[rank + 1 - first :] | ~kept[rank]
    result: Array = kept & (kept.cumsum(axis=0) <= most)
    return result


def _select(boxes: Array, centred: int, scores: Array, passed: Array, most: int, threshold: float) -> Array:
    """Those of the candidates `passed` that are kept. Both are flat indices into `scores`."""
    samples, classes, count = scores.shape
    flat, bounds = scores.reshape(-1), np.searchsorted(passed, np.arange(samples * classes + 1) * count)
    sizes, kept = np.diff(bounds), [passed[:0]]
    few = np.flatnonzero((sizes > 0) & (sizes <= _FEW))
    if len(few) > 1 and 4 * len(few) > (longest := sizes[few].max()):
        ranks = np.arange(longest)[:, None]
        is_real, places = ranks < sizes[few], passed.take(bounds[few] + ranks, mode="clip")
        order = np.argsort(
            np.where(is_real, -flat[places], np.nan), axis=0, kind="stable"
        )  # padding stays last
        places = np.take_along_axis(places, order, axis=0)
        measured = _measured(boxes[places // (classes * count), places % count], centred)
        kept.append(places.T[(_suppress_together(measured, most, threshold) & is_real).T])
        sizes[few] = 0
    for row in np.flatnonzero(sizes).tolist():
        start = row * count
        candidates = passed[bounds[row] : bounds[row + 1]] - start
        batches = _best_first(flat[start : start + count], candidates, 2 * most + _ROUND)
        kept.append(start + _suppress(boxes[row // classes], centred, batches, most, threshold))
    joined = np.concatenate(kept)
    return joined[np.argsort(joined // count, kind="stable")]


@operator("NonMaxSuppression", 10, role="host")
def non_max_suppression(
    g: Builder,
    boxes: Tensor,
    scores: Tensor,
    most: Tensor | None = None,
    overlap: Tensor | None = None,
    least_score: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    require_kind(FLOATS, boxes, scores)
    require_choice("center_point_box", center_point_box, 0, 1)
    if scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ModelError(f"boxes {list(boxes.shape)} do not go with scores {list(scores.shape)}")
    count = integer(g, most) if most and most.size else 0
    threshold = real(g, overlap) if overlap and overlap.size else 0.0
    if not 0 <= threshold <= 1:
        raise InputError(f"iou_threshold is {threshold}, and must lie between 0 and 1")
    corners, ranked = g.value(boxes), g.value(scores)
    if count <= 0 or not ranked.size:
        return constant(np.empty((0, 3), np.int64))
    passed = (
        np.flatnonzero(ranked > real(g, least_score))
        if least_score and least_score.size
        else np.arange(ranked.size)
    )
    kept = _select(corners, center_point_box, ranked, passed, count, threshold)
    return constant(np.stack(np.unravel_index(kept, ranked.shape), axis=1), np.int64)
