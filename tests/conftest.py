"""Keeps the tests out of the user's own cache, and lets them press Ctrl-C."""

import atexit
import os
import shutil
import signal
import sys
import tempfile

import pytest

# A shell starts a background job with Ctrl-C ignored, and children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# On a GPU, each test with a cache of its own would otherwise measure.
os.environ.setdefault("CLINFER_CALIBRATE", "0")

# Which kernels run, and what is printed, would otherwise depend on the clock.
os.environ.setdefault("CLINFER_BACKGROUND", "0")
os.environ.setdefault("CLINFER_AWAIT_MEGAKERNELS", "1")
os.environ.setdefault("CLINFER_PROGRESS", "0")

# Set on import, before any test starts a driver. Workers and child processes inherit it.
if not os.environ.get("CLINFER_CACHE_DIR"):
    os.environ["CLINFER_CACHE_DIR"] = tempfile.mkdtemp(prefix="clinfer-tests-")
    atexit.register(shutil.rmtree, os.environ["CLINFER_CACHE_DIR"], ignore_errors=True)


def pytest_addoption(parser):
    parser.addoption("--kernels", help="run every session on these: generic, generic-gpu or swapped")


def pytest_configure(config):
    from tests.support.emulation import PosedPrograms

    PosedPrograms.optimises = config.getoption("markexpr") != "not slow"


@pytest.fixture(autouse=True)
def chosen_kernels(request):
    if not (mode := request.config.getoption("--kernels")):
        yield
        return
    from tests.support.tiers import held_back

    with held_back(mode, request.node.name):
        yield


def pytest_runtest_setup(item):
    if sys.platform == "win32" and item.get_closest_marker("posix"):
        pytest.skip("needs a POSIX system")
