"""Starts a helper process, talks to it, and ends it.

Not through multiprocessing, whose children import the main program again and outlive a killed parent.
"""

import os
import pickle
import subprocess
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import IO, cast

from clinfer.errors import DeviceError
from clinfer.runtime.process import python_command
from clinfer.tools.jobs.helper_process import Reply, Request, serve
from clinfer.tools.jobs.job_files import JobFiles
from clinfer.tools.jobs.slots import map_slots, new_memory


class Helper:
    """It answers requests in their order."""

    def __init__(self, files: JobFiles) -> None:
        with new_memory() as handle:
            self.slots = map_slots(handle)
            self._process = subprocess.Popen(
                python_command(serve.__module__, serve.__name__),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},  # or each starts a thread for every core
                pass_fds=[handle] if isinstance(handle, int) else [],
                # Ctrl-C is for the main process alone.
                process_group=0,
                creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
            )
        self._requests = cast(IO[bytes], self._process.stdin)
        self._replies = cast(IO[bytes], self._process.stdout)
        self._receiver = ThreadPoolExecutor(1, "clinfer-reply")
        self._send((files, handle))

    def _send(self, message: object) -> None:
        with suppress(OSError):  # it has died, which its reply will say
            self._requests.write(pickle.dumps(message))
            self._requests.flush()

    def ask(self, request: Request) -> Future[Reply]:
        self._send(request)
        return self._receiver.submit(self._receive)

    def _receive(self) -> Reply:
        try:
            reply: Reply | Exception = pickle.load(self._replies)
        except (EOFError, pickle.UnpicklingError):
            status = self._end()
            end = f"was killed by signal {-status}" if status < 0 else f"ended with status {status}"
            raise DeviceError(
                f"a process that reads and writes the files {end}; run the job again to resume"
            ) from None
        if isinstance(reply, Exception):
            raise reply
        return reply

    def kill(self) -> None:
        self._process.kill()

    def _end(self) -> int:
        self.kill()
        return self._process.wait()

    def close(self) -> None:
        self._end()
        with suppress(OSError):  # a request may be left unsent
            self._requests.close()
        self._receiver.shutdown(cancel_futures=True)
        self._replies.close()
