"""Whatever happens to the cache, the answer is right."""

import ctypes
import errno
import os
import stat
import subprocess
import sys
import time
import warnings

import numpy as np
import pytest

from clinfer.cache import drivers, sharing, store
from clinfer.cache.store import KINDS, Store
from clinfer.runtime.devices import choose_device
from tests.support.cached import Site, warm_site


def flipped(content, at):
    return content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :]


DAMAGE = {
    "emptied": lambda content: b"",
    "halved": lambda content: content[: len(content) // 2],
    "flipped in the header": lambda content: flipped(content, 40),
    "flipped in the middle": lambda content: flipped(content, len(content) // 2),
    "flipped near the end": lambda content: flipped(content, len(content) * 9 // 10),
}


@pytest.fixture
def site(tmp_path):
    return warm_site(tmp_path)


def is_whole(site, path):
    return Store(site.cache).read(path.parent.name, path.name) is not None


@pytest.mark.parametrize("damage", DAMAGE)
def test_each_damaged_file_is_rebuilt(site, damage):
    first = site.start().output
    assert {path.parent.name for path in site.files()} == set(KINDS)
    for path in site.files():
        # Stamped with an old time, so that only the files which this start uses are expected to mend.
        os.utime(path, (1, 1))
    site.start()
    used = [path for path in site.files() if path.stat().st_mtime > 1]
    assert {path.parent.name for path in used} == set(KINDS)
    for path in used:
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
        assert not is_whole(site, path)
        assert site.start().output.tobytes() == first.tobytes()
        if path.parent.name == "graphs":  # its weights are read only to make a plan
            for plan in site.files("plans") + site.files("weights"):
                plan.unlink()
            assert site.start().output.tobytes() == first.tobytes()
        assert is_whole(site, path), path
    again = site.start()
    assert not again.planned and again.compiled == 0


def test_a_new_process_survives_damage_to_every_file_at_once(tmp_path):
    site = Site(tmp_path)
    first = site.run()
    for path in site.cache.rglob("*"):
        if path.is_file() and path.stat().st_size:
            path.write_bytes(DAMAGE["flipped in the middle"](path.read_bytes()))
    second = site.run()
    assert second["programs_compiled"] >= 1 and second["output"].tobytes() == first["output"].tobytes()
    assert site.run()["programs_compiled"] == 0


def test_a_binary_that_the_driver_rejects_is_compiled_again(site):
    for path in site.files("programs"):
        Store(site.cache).write("programs", path.name, {}, [b"no driver's binary" * 64])
    assert site.start().compiled >= 1
    assert site.start().compiled == 0


def test_a_binary_that_lacks_the_kernel_is_compiled_again(site):
    programs = site.files("programs")
    site.start(precision="fp16")
    other = next(path for path in site.files("programs") if path not in programs)
    cache = Store(site.cache)
    for program in programs:
        cache.write("programs", program.name, {}, [cache.read("programs", other.name).payload])
    assert site.start().compiled >= 1


KILL_IN_MID_WRITE = """
import os
from clinfer.cache import store
write = store.write_private
def dying(path, pieces):
    def half():
        yield from pieces[:-1]
        yield bytes(pieces[-1])[: len(pieces[-1]) // 2] + bytes(1 << 16)
        os.kill(os.getpid(), 9)
    write(path, half() if path.parent.name == {kind!r} else pieces)
store.write_private = dying
"""


@pytest.mark.parametrize("kind", ["graphs", "weights", "programs"])
def test_a_kill_in_mid_write_blocks_nobody(tmp_path, kind):
    site = Site(tmp_path)
    prelude = KILL_IN_MID_WRITE.format(kind=kind)
    killed = site.command("run", site.model, site.input, prelude=prelude, env={"TMPDIR": str(tmp_path)})
    assert abs(killed.returncode) == 9
    (draft,) = site.files(kind)
    assert draft.name.startswith(".draft-") and draft.stat().st_size > 0
    site.start()
    assert not site.start().planned

    (scratch,) = tmp_path.glob("clinfer-scratch-*")
    for leftover in (draft, scratch):
        os.utime(leftover, (time.time() - 7200,) * 2)
    Store(site.cache).trim()
    drivers._sweep(tmp_path)
    assert not draft.exists() and not scratch.exists()


def test_a_scratch_folder_is_swept_only_once_nobody_holds_it(tmp_path):
    (folder := tmp_path / "clinfer-scratch-old").mkdir()
    sweep = "import sys, pathlib, clinfer.cache.drivers as d; d._sweep(pathlib.Path(sys.argv[1]))"
    sharing.hold(folder)
    for is_held in (True, False):
        os.utime(folder, (time.time() - 7200,) * 2)
        subprocess.run([sys.executable, "-c", sweep, tmp_path], check=True)
        assert folder.exists() == is_held
        sharing.release(folder)


def test_four_processes_start_on_one_empty_cache(tmp_path):
    site = Site(tmp_path)
    results = [tmp_path / f"{index}.npy" for index in range(4)]
    for process in [site.launch("run", site.model, site.input, "-o", result) for result in results]:
        _, messages = process.communicate(timeout=300)
        assert (process.returncode, messages) == (0, "")
    site.check(np.load(results[0]))
    assert len({result.read_bytes() for result in results}) == 1
    assert all(is_whole(site, path) for path in site.files())
    assert site.start(require_cache=True).compiled == 0


def obey_permissions():
    """Root ignores a file's mode, unless the child gives up that capability."""
    drop_from_bounding_set, override_permissions = 24, 1
    if os.geteuid() == 0:
        ctypes.CDLL(None).prctl(drop_from_bounding_set, override_permissions, 0, 0, 0)


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_an_unwritable_directory_costs_one_warning(tmp_path):
    site = Site(tmp_path)
    site.cache.mkdir(0o500)
    report = site.run(preexec_fn=obey_permissions)
    assert report["stderr"].count("warning") == 1 and "Permission denied" in report["stderr"]
    assert list(site.cache.iterdir()) == []


@pytest.mark.skipif(sys.platform != "linux", reason="needs prctl")
def test_a_read_only_cache_still_gives_a_warm_start(site):
    for path in (site.cache, *site.cache.rglob("*")):
        path.chmod(0o500 if path.is_dir() else 0o400)
    try:
        assert site.run("--require-cache", preexec_fn=obey_permissions)["stderr"] == ""
    finally:
        for path in (site.cache, *site.cache.rglob("*")):
            path.chmod(0o700)


def test_a_file_in_place_of_the_directory_costs_one_warning(tmp_path):
    site = Site(tmp_path)
    site.cache.write_text("mine")
    with pytest.warns(UserWarning, match="cannot use the cache") as caught:
        site.start()
        site.start()
    assert len(caught) == 1 and site.cache.read_text() == "mine"


@pytest.mark.posix
def test_a_limit_on_file_size_costs_one_warning(tmp_path):
    import resource

    site = Site(tmp_path, width=1024)
    report = site.run(preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (3 << 20,) * 2))
    assert report["stderr"].count("warning") == 1 and "too large" in report["stderr"]
    assert site.files("graphs") == [] and all(is_whole(site, path) for path in site.files())
    assert site.start().compiled == 0


def test_a_disk_that_fills_in_mid_write_costs_one_warning(tmp_path, monkeypatch):
    def until_full(pieces):
        yield pieces[0]
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write, site = store.write_private, Site(tmp_path)
    monkeypatch.setattr(store, "write_private", lambda path, pieces: write(path, until_full(pieces)))
    with pytest.warns(UserWarning, match="No space left") as caught:
        site.start()
    assert len(caught) == 1 and site.files() == []


@pytest.mark.posix
def test_the_cache_is_private(tmp_path):
    site = Site(tmp_path)
    site.cache.mkdir()
    site.cache.chmod(0o777)
    site.start()
    assert {stat.S_IMODE(path.stat().st_mode) for path in (site.cache, *site.files())} == {0o700, 0o600}


@pytest.mark.posix
def test_a_binary_that_others_could_have_written_is_not_run(site):
    for path in site.files("programs"):
        path.chmod(0o666)
    with pytest.warns(UserWarning, match="another user"):
        assert site.start().compiled >= 1


def test_a_limit_below_the_model_costs_one_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("CLINFER_CACHE_LIMIT", "5K")
    site = Site(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        site.start()
    assert len(caught) == 1 and "CLINFER_CACHE_LIMIT" in str(caught[0].message)
    assert sum(path.stat().st_size for path in site.files()) <= 5 << 10


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("victim", ["code", "checksums"])
def test_damage_in_a_drivers_cache_empties_it(tmp_path, damage, victim):
    cache = Store(tmp_path)
    code, index = cache.drivers / "nvidia" / "0" / "a" / "12ab", cache.drivers / "nvidia" / "index"
    cache.make_folder(code.parent)
    code.write_bytes(np.random.default_rng(0).bytes(999))
    index.write_bytes(b"one")
    drivers.seal(cache)
    index.write_bytes(b"two")
    drivers.discard_damaged(cache)
    assert code.exists() and index.exists()

    path = code if victim == "code" else cache.path("notes", drivers.SEALS)
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    drivers.discard_damaged(cache)
    assert list(cache.driver_files()) == []

    cache.make_folder(code.parent)
    code.write_bytes(b"compiled anew")
    drivers.seal(cache)
    drivers.discard_damaged(cache)
    assert code.exists()


SHOW_SETTINGS = """
import atexit, os, sys
atexit.register(lambda: print(os.environ["CUDA_CACHE_PATH"], os.environ["POCL_CACHE_DIR"], file=sys.stderr))
"""


def test_drivers_keep_their_caches_under_ours_unless_the_user_says_otherwise(site, monkeypatch):
    choose_device()  # so that the children inherit this process's own settings
    if "CUDA_CACHE_PATH" not in os.environ["CLINFER_DRIVER_SETTINGS"]:
        monkeypatch.delenv("CUDA_CACHE_PATH")
    nvidia, _ = site.run(prelude=SHOW_SETTINGS)["stderr"].split()
    assert nvidia == str(site.cache / "entries-v1" / "drivers" / "nvidia")
    theirs = {"CUDA_CACHE_PATH": str(site.folder / "cuda"), "POCL_CACHE_DIR": str(site.folder / "pocl")}
    report = site.run(prelude=SHOW_SETTINGS, env=theirs)
    assert report["stderr"].split() == list(theirs.values()) and report["programs_compiled"] == 0
