"""A cache that another process, or an open session, is using."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from clinfer.cache import drivers
from clinfer.cache.store import Store
from tests.support.cached import warm_site
from tests.support.commands import succeed


@contextmanager
def used_elsewhere(store):
    script = "import sys; from clinfer.cache import drivers, store; drivers.settle(store.Store(sys.argv[1]))"
    command = [sys.executable, "-u", "-c", f"{script}; print(); sys.stdin.read()", store.root]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        assert other.stdout.readline()
        yield


@pytest.mark.parametrize("action", ["clear", "trim", "damage"])
def test_a_drivers_cache_is_not_emptied_under_another_process(tmp_path, action):
    store = Store(tmp_path)
    store.make_folder(store.drivers / "nvidia")
    (code := store.drivers / "nvidia" / "12ab").write_bytes(b"machine code")
    drivers.seal(store)
    store.limit = 1
    empty = {"clear": store.clear, "trim": store.trim, "damage": lambda: drivers.discard_damaged(store)}[
        action
    ]
    with used_elsewhere(store):
        code.write_bytes(b"machine c0de")
        empty()
        assert code.exists()
    empty()
    assert not code.exists()


def test_intels_cache_folder_is_made_and_mesas_is_ours(tmp_path):
    site = warm_site(tmp_path)
    prelude = "import atexit, os, sys; atexit.register(lambda: print(os.environ['MESA_SHADER_CACHE_DIR']))"
    said = site.command("run", site.model, site.input, prelude=prelude).stdout
    assert str(Store(site.cache).drivers / "mesa") in said and (Store(site.cache).drivers / "intel").is_dir()


def test_the_cache_is_cleared_under_an_open_session(tmp_path):
    site = warm_site(tmp_path)
    with site.session() as session:
        site.check(session.run(None, {"x": site.x})[0])
        succeed("cache", "clear", "--cache-dir", site.cache)
        assert site.start().planned
        site.check(session.run(None, {"x": site.x})[0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("rows", [None, 2, 1])
def test_closing_unmaps_every_entry(tmp_path, rows):
    site = warm_site(tmp_path, width=600)
    with site.session() as session:
        for _ in range(3 * bool(rows)):
            session.run(None, {"x": site.x[:rows]})
        assert str(site.cache) in Path("/proc/self/maps").read_text()
    assert str(site.cache) not in Path("/proc/self/maps").read_text()
