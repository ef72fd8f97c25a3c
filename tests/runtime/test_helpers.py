"""Helper processes: their answers, and each way in which they end."""

import os

import pytest

from clinfer.errors import InputError
from clinfer.runtime.helpers import HelperEndedError, HelperProcess
from tests.runtime.helper_work import serving


@pytest.fixture
def helper():
    with HelperProcess(serving, is_bare=True) as process:
        process.send(large := bytes(1 << 20))
        assert process.receive() == (large, 1)
        yield process


@pytest.mark.parametrize(
    ("order", "patience", "error", "words"),
    [
        ("hang", 0.05, HelperEndedError, "no answer in 0.05 s"),
        ("crash", None, HelperEndedError, "status 7"),
        ("refuse", None, InputError, "planted"),
    ],
)
def test_a_failure_is_raised_for_the_request_in_hand(helper, order, patience, error, words):
    helper.send(order)
    with pytest.raises(error, match=words):
        helper.receive(patience)
    assert helper.returncode is not None


def test_a_busy_helper_ends_when_its_parent_lets_go(helper):
    helper.send("hang")
    helper.stdin.close()
    assert helper.wait(60) == 1


@pytest.mark.posix
def test_the_terminals_ctrl_c_does_not_reach_it(helper):
    assert os.getpgid(helper.pid) != os.getpgrp()
