"""Folder jobs on a real Dask scheduler and workers, each a process of its own on loopback."""

import json
import os
import socket
import subprocess
import sys

import pytest

from tests.support.commands import (
    DIGITS,
    TIME_CAP,
    Result,
    assert_digit_results,
    assert_refused,
    capped,
    clinfer,
    command,
    digit_folder,
    wait_until,
)

pytest.importorskip("distributed")

# A worker that meets a file named `*.trap.npy` kills itself, if it is the first to claim the trap.
PRELOAD = """
import os, signal
from clinfer.tools.jobs.worker import JobWorker
def dask_setup(worker):
    read = JobWorker._read
    def read_or_die(runner, name):
        if name.endswith(".trap.npy"):
            try:
                os.remove(runner.job.source.parent / "armed")
                os.kill(os.getpid(), signal.SIGKILL)
            except FileNotFoundError:
                pass
        return read(runner, name)
    JobWorker._read = read_or_die
"""


@pytest.fixture
def cluster(tmp_path_factory):
    """The address, then the scheduler and two workers. With no nanny, a lost worker stays lost."""
    folder, processes = tmp_path_factory.mktemp("cluster"), []
    (folder / "trap.py").write_text(PRELOAD)

    def start(role, *arguments):
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        with (folder / f"{len(processes)}.log").open("w") as log:
            line = [sys.executable, "-m", "dask", role, *arguments, *local]
            processes.append(subprocess.Popen(line, cwd=folder, stdout=log, stderr=log))

    def logged(index, text):
        log = (folder / f"{index}.log").read_text()
        assert processes[index].poll() is None, log
        return text in log

    try:
        start("scheduler", "--port", "0", "--scheduler-file", "scheduler.json")
        for _ in range(2):
            limits = ["--nthreads", "2", "--no-nanny", "--local-directory", str(folder)]
            start("worker", "--scheduler-file", "scheduler.json", "--preload", "trap.py", *limits)
        wait_until(
            lambda: logged(0, "Scheduler at") and logged(1, "Registered to") and logged(2, "Registered to")
        )
        yield json.loads((folder / "scheduler.json").read_text())["address"], processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)  # not the workers' folder, so relative paths must be resolved for them


def test_a_cluster_finishes_a_job_and_survives_a_lost_worker_but_not_a_lost_scheduler(cluster, tmp_path):
    address, (scheduler, *workers) = cluster
    expected = digit_folder(tmp_path / "in", 300)
    (tmp_path / "in/bad.npy").touch()
    (tmp_path / "m.onnx").write_bytes(DIGITS.read_bytes())
    options = ["in", "--scheduler", address, "--batch", 8, "--json"]

    assert_refused(capped("run", "absent.onnx", *options, "-o", "out"), "absent.onnx")
    result = capped("run", "m.onnx", *options, "-o", "out")
    assert_refused(result, "bad.npy: the file is empty")
    report = json.loads(result.out)
    assert report["files"]["done"] == 300 and len(report["devices"]) == 2  # a session a worker, not a thread
    assert_digit_results(tmp_path / "out", expected)
    os.remove("in/bad.npy")
    assert json.loads(clinfer("run", "m.onnx", "in", "-o", "out", "--json").out)["files"]["up_to_date"] == 300

    os.rename("in/150.npy", "in/150.trap.npy")
    expected["150.trap.npy"] = expected.pop("150.npy")
    (tmp_path / "armed").touch()
    result = capped("run", "m.onnx", *options, "-o", "again")
    assert result.status == 0, result.err
    assert sorted(worker.poll() is None for worker in workers) == [False, True]
    assert_digit_results(tmp_path / "again", expected)

    for worker in workers:
        worker.kill()
    log = tmp_path / "log"
    with log.open("w") as err:
        client = subprocess.Popen(command("run", "m.onnx", *options, "-o", "never"), stderr=err)
    try:
        wait_until(lambda: "no worker yet" in log.read_text())
        scheduler.kill()
        assert_refused(Result(client.wait(TIME_CAP), "", log.read_text()), "to resume", status=3)
    finally:
        client.kill()


def test_a_scheduler_that_does_not_answer_is_a_system_failure(tmp_path, monkeypatch):
    digit_folder(tmp_path / "in", 1)
    monkeypatch.setenv("DASK_DISTRIBUTED__COMM__TIMEOUTS__CONNECT", "1s")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = capped("run", DIGITS, "in", "-o", "out", "--scheduler", f"127.0.0.1:{deaf.getsockname()[1]}")
    assert_refused(result, "no Dask scheduler answers", status=3)


def test_without_dask_the_error_names_the_extra(tmp_path):
    digit_folder(tmp_path / "in", 1)
    arguments = ["run", DIGITS, "in", "-o", "out", "--scheduler", "127.0.0.1:0"]
    line = command(*arguments, prelude="import sys; sys.modules['distributed'] = None")
    done = subprocess.run(line, capture_output=True, text=True, timeout=TIME_CAP)
    assert done.returncode == 2 and "clinfer[cluster]" in done.stderr
