"""Compiles in further processes, since NVIDIA's compiler and PoCL's build one program at a time in each.

They only save time. This process takes whatever they are too slow for or fail at, and reports any error.
"""

import subprocess
from collections.abc import Iterator, Sequence
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread

import pyopencl as cl

from clinfer.plan.device_info import DeviceInfo
from clinfer.runtime.drivers.compiler_process import compile_sources
from clinfer.runtime.drivers.direct import entry_point, loader_path
from clinfer.runtime.helpers import HelperProcess
from clinfer.runtime.process import can_start_python, usable_cores

_MOST_PROCESSES = 4
_MEMORY_A_PROCESS = 4 << 30  # each opens a context, which takes some hundred MiB of the device's memory

Answer = tuple[int, bytes | None]
_Job = tuple[int, str, SimpleQueue[Answer]]


def useful_processes(info: DeviceInfo) -> int:
    if not (info.quirks.compiles_in_parallel and can_start_python()) or entry_point("clBuildProgram") is None:
        return 0
    room = info.compute_units - 1 if info.is_cpu else info.global_memory // _MEMORY_A_PROCESS
    return min(usable_cores() - 1, room, _MOST_PROCESSES)


class Compilers:
    """Call `close` when there is no more to compile."""

    def __init__(self, handle: cl.Device, info: DeviceInfo, options: bytes, count: int) -> None:
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._processes: list[HelperProcess] = []
        self.count = count
        version = info.version if info.quirks.is_embedded else ""
        platform = handle.platform
        place = (cl.get_platforms().index(platform), platform.get_devices().index(handle))
        arguments = loader_path(), *place, info.name, options, version
        with suppress(OSError, RuntimeError):  # the system may allow no more processes or threads
            for _ in range(count):
                process = HelperProcess(compile_sources, *arguments, is_bare=True, stderr=subprocess.DEVNULL)
                self._processes.append(process)
                Thread(target=self._feed, args=(process,), name="clinfer-build", daemon=True).start()

    def _feed(self, process: HelperProcess) -> None:
        with suppress(Exception), process:  # the caller then compiles, and reports what is wrong
            process.receive()
            while job := self._jobs.get():
                (index, source, answers), binary = job, None
                try:
                    process.send(source)
                    binary = process.receive()
                finally:
                    answers.put((index, binary))

    def share(self, sources: Sequence[str]) -> Iterator[Answer]:
        """Each source's index once: with its binary, or with None if the caller is to compile it."""
        while self._take_back():  # what an earlier caller left
            pass
        answers: SimpleQueue[Answer] = SimpleQueue()
        for index, source in enumerate(sources):
            self._jobs.put((index, source, answers))
        for _ in sources:
            job = self._take_back()
            yield (job[0], None) if job else answers.get()

    def _take_back(self) -> _Job | None:
        try:
            return self._jobs.get_nowait()
        except Empty:
            return None

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            self._jobs.put(None)  # its thread then reaps it
