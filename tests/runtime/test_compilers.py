"""Programs that are built apart, here or in other processes."""

import sys
from dataclasses import replace

import numpy as np
import pyopencl as cl
import pytest

from clinfer.cache.store import Store
from clinfer.runtime import programs
from clinfer.runtime.devices import choose_device
from clinfer.runtime.drivers import compilers
from clinfer.runtime.drivers.compilers import Compilers, useful_processes
from clinfer.runtime.programs import BuildError, Programs
from tests.support.commands import wait_until

KERNELS = {f"k{n}": f"__kernel void k{n}(__global int *out) {{ *out = {n * n}; }}" for n in range(1, 8)}


@pytest.fixture
def device(monkeypatch):
    monkeypatch.setattr(programs, "useful_processes", lambda _: 1)
    monkeypatch.setattr(programs, "_MOST_KERNELS", 2)
    return choose_device()


@pytest.fixture
def built_here(monkeypatch):
    sources, build = [], Programs._build
    monkeypatch.setattr(Programs, "_build", lambda own, source: sources.append(source) or build(own, source))
    return sources


@pytest.fixture
def all_elsewhere(device, monkeypatch):
    """This process takes no job back, and so waits for the other."""
    monkeypatch.setattr(Compilers, "_take_back", lambda _: None)


def programs_compiled(device, names, store=None):
    """Checks each kernel's answer."""
    built = Programs(device, store)
    built.prepare({name: KERNELS[name] for name in names})
    queue, out = cl.CommandQueue(device.context), cl.Buffer(device.context, cl.mem_flags.READ_WRITE, 4)
    for name in names:
        result = np.zeros(1, np.int32)
        (kernel := built.kernel(name)).set_arg(0, out)
        cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
        cl.enqueue_copy(queue, result, out)
        assert result[0] == int(name[1]) ** 2
    return built.compiled


def test_programs_built_apart_are_found_by_kernel(device, tmp_path):
    requests = [list(KERNELS)[:6], ["k2", "k5"], KERNELS, KERNELS]
    assert [programs_compiled(device, names, Store(tmp_path)) for names in requests] == [3, 0, 1, 0]


def test_another_process_builds_programs_that_run_and_are_kept(device, all_elsewhere, built_here, tmp_path):
    assert [programs_compiled(device, KERNELS, Store(tmp_path)) for _ in range(2)] == [4, 0]
    assert built_here == []


def test_a_source_that_fails_there_is_reported_here(device, all_elsewhere):
    built = Programs(device)
    with built.sharing_work(), pytest.raises(BuildError, match="planted"):
        built.prepare({"bad": "#error planted"})


def test_a_binary_that_does_not_load_is_compiled_again(device, built_here, monkeypatch):
    monkeypatch.setattr(Compilers, "share", lambda _, sources: enumerate([b"no binary"] * len(sources)))
    assert programs_compiled(device, KERNELS) == len(built_here) == 4


def test_a_process_that_cannot_start_leaves_the_work_here(device, built_here, monkeypatch, tmp_path):
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    assert programs_compiled(device, KERNELS) == len(built_here) == 4


def test_a_process_that_finds_another_device_ends(device):
    others = Compilers(device.handle, replace(device.info, name="another"), b"", 1)
    wait_until(lambda: others._processes[0].returncode is not None)
    assert others._processes[0].returncode == 1 and list(others.share(["a", "b"])) == [(0, None), (1, None)]


def test_no_process_outlives_its_work(device):
    built = Programs(device)
    with built.sharing_work():
        (process,) = built._compilers._processes
        assert process.poll() is None
    wait_until(lambda: process.returncode is not None and process.stdout.closed)


def test_among_gpus_only_a_roomy_one_of_nvidias_starts_processes(device, monkeypatch):
    def count(vendor, memory):
        info = replace(
            device.info, kind="gpu", name="", platform=f"{vendor} CUDA", global_memory=memory << 30
        )
        return useful_processes(info)

    monkeypatch.setattr(compilers, "usable_cores", lambda: 16)
    assert [count("NVIDIA", 80), count("NVIDIA", 8), count("NVIDIA", 2), count("AMD", 80)] == [4, 2, 0, 0]
    monkeypatch.setattr(sys, "executable", "/opt/studio/studio")
    assert count("NVIDIA", 80) == 0
