"""Many more of the neural-network operators' random graphs, on the device. Run by `make test-networks`."""

from functools import partial

import pytest

from tests.ops import test_attention as attention
from tests.ops import test_conv as conv
from tests.ops import test_matmul as product
from tests.ops import test_normalization as normalization
from tests.ops import test_pool as pool
from tests.ops import test_resize as resize
from tests.support.graphs import assert_matches
from tests.support.kernels import engine_for, run

MAKERS = {
    **{make.__name__: make for make in (*conv.MAKERS, *attention.MAKERS, resize.random_resize)},
    **{op: partial(pool.random_pool, op) for op in ("MaxPool", "AveragePool", "LpPool")},
    **{op: partial(pool.random_regions, op) for op in ("RoiAlign", "MaxRoiPool")},
    **{op: partial(attention.random_recurrent, op) for op in attention.RECURRENT},
    **{kind: partial(normalization.random_normalization, kind) for kind in normalization.OPS},
    "Einsum": lambda seed: product.random_einsum(seed)[0],
}
TARGETS = [("cpu", "buffer"), ("desktop", "buffer"), ("cpu", "image"), ("mobile", "image")]


@pytest.mark.slow
@pytest.mark.parametrize(("profile", "mem"), TARGETS)
@pytest.mark.parametrize("name", MAKERS)
def test_kernels_agree_with_numpy(name, profile, mem):
    """Each family's own tests hold the NumPy evaluator to an outside reference."""
    engine, first = engine_for(profile, mem=mem), 10 + 3 * TARGETS.index((profile, mem))
    for seed in range(first, first + 3):
        net = MAKERS[name](seed)
        assert_matches(run(engine, net)[0], net.run_numpy(), atol=1e-4)
