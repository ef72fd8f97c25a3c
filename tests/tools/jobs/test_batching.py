"""The batcher alone, with functions in the place of a model."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from clinfer.errors import ClinferError
from clinfer.tools.jobs.batching import Batcher, Sample


def files(*contents):
    return [Sample("a.npy", b"%d" % n, {"x": np.full((1, 2), n, np.float32)}, ()) for n in contents]


def values(results):
    return [result["y"][0, 0] for result in results]


@pytest.mark.parametrize("groups", [[(5, 1, 5)], [(5, 5, 5), (5, 1, 5)]], ids=["among", "after"])
def test_copies_do_not_witness_for_other_files(groups):
    batcher = Batcher(lambda feeds: {"y": feeds["x"] / feeds["x"].max()}, lambda *_: None, 3, 1e-4)
    with pytest.warns(UserWarning, match="depends on the others"):
        results = [values(batcher.run(files(*group))) for group in groups]
    assert results == [[1, 1, 1]] * len(groups)


def test_a_shape_is_witnessed_once_by_copies_and_once_by_different_files():
    sizes = []

    def run(feeds):
        sizes.append(len(feeds["x"]))
        return {"y": -feeds["x"]}

    batcher = Batcher(run, lambda *_: None, 3, 1e-4)
    for group in ((5, 5, 5), (6, 6, 6), (1, 2, 3), (7, 7, 7), (4, 5, 6)):
        assert values(batcher.run(files(*group))) == [-n for n in group]
    assert sizes == [1, 3, 3, 1, 1, 3, 3, 3]


def test_threads_that_ask_at_once_share_one_proof():
    proofs, has_company = [], threading.Event()

    def prove(feeds, count):
        proofs.append(count)
        if len(proofs) > 1:
            has_company.set()
        has_company.wait(0.2)  # leaves the others room to come in
        raise ClinferError("it mixes files")

    batcher = Batcher(None, prove, 3, 1e-4)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(batcher.objection, files(1, 2, 3, 4))) == ["it mixes files"] * 4
    assert proofs == [3]
