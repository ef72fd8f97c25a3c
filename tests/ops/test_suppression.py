"""NonMaxSuppression."""

import numpy as np
import pytest

from tests.support.graphs import FLOATS, Const, assert_matches, single


def check(net):
    assert_matches(net.run_device(), net.run_onnxruntime())


def random_boxes(rng, samples, count, side):
    low, sides = rng.random((2, samples, count, 2), np.float32)
    return np.concatenate([low, low + side * sides], axis=2)


def suppression(boxes, scores, most, overlap, *least_score, **attributes):
    settings = (Const([number], np.float32) for number in (overlap, *least_score))
    return single("NonMaxSuppression", boxes, scores, [most], *settings, **attributes)


@pytest.mark.parametrize("side", [0.02, 0.3, 5])
@pytest.mark.parametrize("most", [0, 1, 200, 2**62])
def test_many_boxes_with_tied_scores(side, most):
    rng = np.random.default_rng(0)
    boxes, scores = random_boxes(rng, 2, 1500, side), rng.random((2, 2, 1500), np.float32).round(2)
    check(suppression(boxes, scores, most, 0.3))
    check(suppression(boxes, scores, most, 0.3, 0.5, center_point_box=1))


@pytest.mark.parametrize("most", [1, 5, 500])
def test_classes_with_few_or_many_candidates(most):
    rng = np.random.default_rng(1)
    scores = (rng.random((2, 60, 400)) ** np.geomspace(1, 3000, 60)[:, None]).astype(np.float32).round(1)
    check(suppression(random_boxes(rng, 2, 400, 0.8), scores, most, 0.2, 0.45))


def one_at_a_time(boxes, scores, threshold):
    low, high = np.minimum(boxes[:, :2], boxes[:, 2:]), np.maximum(boxes[:, :2], boxes[:, 2:])
    areas, kept = (high - low).prod(1), []
    for box in np.argsort(-scores, kind="stable"):
        shared = np.maximum(np.minimum(high[box], high[kept]) - np.maximum(low[box], low[kept]), 0).prod(1)
        if not (shared / (areas[box] + areas[kept] - shared) > np.float32(threshold)).any():
            kept.append(box)
    return kept


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("count", [20, 900])
def test_empty_boxes_and_nan(dtype, count):
    rng = np.random.default_rng(2)
    boxes, scores = rng.integers(0, 12, (count, 4)).astype(dtype), rng.random(count).astype(dtype)
    boxes[::17, 1], boxes[::19, 2], scores[rng.random(count) < 0.7] = np.nan, np.inf, np.nan
    with np.errstate(all="ignore"):
        kept = one_at_a_time(boxes, scores, 0.25)
    for most in (3, 100, count):
        net = suppression(boxes[None], scores[None, None], most, 0.25)
        assert_matches(net.run_device(), [np.array([(0, 0, box) for box in kept[:most]])])


@pytest.mark.parametrize("shape", [(0, 2, 3), (2, 0, 3), (2, 3, 0)])
def test_nothing_to_choose_from(shape):
    net = suppression(np.ones((shape[0], shape[2], 4), np.float32), np.ones(shape, np.float32), 5, 0.5)
    assert_matches(net.run_device(), [np.empty((0, 3), np.int64)])
