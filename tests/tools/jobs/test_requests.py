import numpy as np
import pytest

from clinfer.engine.model import Model
from clinfer.errors import InputError
from clinfer.tools.jobs.requests import RequestBatcher
from tests.support.servers import TABLE, tensor_models

XS = np.random.default_rng(0).standard_normal((8, 1, 8), np.float32)


def test_requests_share_a_run_only_where_that_is_proved(tmp_path):
    rows, centred, _ = tensor_models(tmp_path)
    with Model(centred) as session:
        batcher = RequestBatcher(session)
        assert batcher.group_size(batcher.sample({"x": XS[0]}), 8) == 1
    with Model(rows, disable=["megakernel"]) as session:
        batcher = RequestBatcher(session)
        group = [batcher.sample({"x": x, "index": np.array([n])}) for n, x in enumerate(XS)]
        assert [batcher.group_size(group[0], waiting) for waiting in (1, 3, 9)] == [1, 2, 8]
        batcher.run(group)  # which compares some with lone runs
        runs, results = batcher.runs, batcher.run(group)
        assert batcher.runs == runs + 1
        np.testing.assert_allclose([result["y"] for result in results], XS + TABLE[:8, None], 1e-6)
        good, bad = batcher.run([group[3], batcher.sample({"x": XS[0], "index": np.array([99])})])
        assert isinstance(bad, InputError) and good["y"] == pytest.approx(XS[3] + TABLE[3])
