"""Data that exposes a kernel which mixes foreign values into an element, and the standard for elements."""

import numpy as np

TOLERANCE = 1e-4  # of the sum of the magnitudes of an element's own terms
_LARGEST, _LEAST = np.finfo(np.float32).max, np.finfo(np.float32).tiny


def _sprinkled(rng, x, values, count=3):
    x.flat[rng.integers(0, x.size, count)] = rng.choice(values, count)
    return x


def _regions(rng, shape, values):
    """Each axis is cut in two, and each box gets one of `values`."""
    sides = np.ix_(*((np.arange(size) >= rng.integers(0, size + 1)).astype(int) for size in shape))
    return rng.choice(values, (2,) * len(shape))[sides]


def _along_one_axis(rng, shape, values):
    axis = rng.integers(len(shape))
    return rng.choice(values, [size if at == axis else 1 for at, size in enumerate(shape)])


_POWERS = 10.0 ** np.arange(-12, 13)
KINDS = {
    "ordinary": lambda rng, x: x,
    "outliers": lambda rng, x: _sprinkled(rng, x, [3e2, -1e3, 1e4, -1e5, 1e7, -1e12, 1e20]),
    "the largest": lambda rng, x: _sprinkled(rng, x, [_LARGEST, -_LARGEST], 1),
    "zero regions": lambda rng, x: x * _regions(rng, x.shape, [0, 0, 1]),
    "bright regions": lambda rng, x: np.abs(x) * _regions(rng, x.shape, [1, 30, 1e3, 1e5]),
    "flat regions": lambda rng, x: _regions(rng, x.shape, [0.1, 0.7, 33.3, 1234.5]),
    "sparse": lambda rng, x: x * (rng.random(x.shape) < rng.choice([0.002, 0.05])),
    "wide": lambda rng, x: x * rng.choice(_POWERS, x.shape),
    "wide along an axis": lambda rng, x: x * _along_one_axis(rng, x.shape, _POWERS),
    "tiny": lambda rng, x: _sprinkled(rng, x, [1e6]) * 1e-26,
    "huge": lambda rng, x: _sprinkled(rng, x, [1e6]) * 1e24,
    "an infinity": lambda rng, x: _sprinkled(rng, x, [np.inf, -np.inf], 1),
    "not finite": lambda rng, x: _sprinkled(rng, x, [np.inf, -np.inf, np.nan], 4),
}


def hostile(rng, kind, shape):
    return KINDS[kind](rng, rng.standard_normal(shape)).astype(np.float32)


def varied_filters(rng, *shape):
    """In turn: ordinary, pruned, nearly empty, with outliers, of one sign, of two opposite halves."""
    weights = rng.standard_normal(shape) / 16
    weights[1::7] *= rng.random(weights[1::7].shape) < 0.5
    weights[2::7] *= rng.random(weights[2::7].shape) < 3 / weights[0].size
    weights[3::7] *= np.where(rng.random(weights[3::7].shape) < 3 / weights[0].size, 1e6, 1)
    weights[4::7] = np.abs(weights[4::7])
    weights[5::7] = 0.3
    weights[5::7, shape[1] // 2 :] = -0.3
    return weights.astype(np.float32)


def assert_meets_standard(actual, exact, magnitudes, label, tolerance=TOLERANCE):
    """`exact` is the float64 sum, and `magnitudes` that of its terms' absolute values."""
    assert actual.shape == exact.shape
    is_finite = np.isfinite(exact)
    np.testing.assert_array_equal(actual[~is_finite], exact[~is_finite], label)
    in_range = is_finite & (magnitudes < _LARGEST / 1.001)  # else it depends on the order of the sum
    allowed = (tolerance * magnitudes)[in_range] + 64 * _LEAST * (magnitudes[in_range] > 0)
    errors = np.abs(actual[in_range] - exact[in_range])
    wrong = ~(errors <= allowed)
    assert not wrong.any(), (
        f"{label}: {wrong.sum()} elements, one off by {errors[wrong][0]} for {allowed[wrong][0]}"
    )
