"""`enable_profiling`: a trace in the shape of ONNX Runtime's."""

import copy
import json
import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clinfer.api.compat import PROVIDER
from clinfer.engine.model import Model


class Recording:
    def __init__(self, prefix: str) -> None:
        self.start_ns = time.time_ns()
        self._path = Path(f"{prefix}_{time.strftime('%Y-%m-%d_%H-%M-%S')}_{self.start_ns % 10**9}.json")
        self._events: list[dict[str, Any]] = []
        self._feeds: Mapping[str, Any] | None = None

    def _add(self, kind: str, name: str, start_us: float, length_us: float, **facts: str) -> None:
        place = {"pid": os.getpid(), "tid": threading.get_native_id(), "ph": "X"}
        times = {"ts": round(start_us), "dur": round(length_us)}
        self._events.append({"cat": kind, "name": name, **place, **times, "args": facts})

    def note(self, name: str, since_ns: int, feeds: Mapping[str, Any] | None = None) -> None:
        self._add("Session", name, (since_ns - self.start_ns) / 1e3, (time.time_ns() - since_ns) / 1e3)
        self._feeds = copy.deepcopy(feeds)

    def finish(self, model: Model) -> str:
        """The layers are timed now, on the latest run's inputs, so that timestamps slow no real run."""
        from clinfer.tools.bench.profile import Profiler, uses_of_a_run

        if self._feeds is not None:
            profiler = Profiler(model.engine, uses_of_a_run(model, self._feeds))
            profiler.run()
            profiler.forget()
            profiler.run()
            at = (time.time_ns() - self.start_ns) / 1e3
            for layer in profiler.profile().layers:
                ops = "+".join(layer.ops)
                self._add(
                    "Node", f"{layer.name}_kernel_time", at, 1e3 * layer.ms, op_name=ops, provider=PROVIDER
                )
                at += 1e3 * layer.ms
        self._path.write_text(json.dumps(self._events, indent=0))
        return str(self._path)
