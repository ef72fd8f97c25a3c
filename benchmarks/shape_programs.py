"""The programs that `benchmarks.shapes` starts, each in a process that loads only one runtime.

python -m benchmarks.shape_programs RUNTIME DEVICE PROGRAM MODEL COUNT
"""

import json
import re
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np

from benchmarks.shape_feeds import phonemes

PROMPT = (1, 4093, 198, 19161, 253, 986, 1977, 563, 253, 8085, 30, 2, 198, 1, 520, 9531, 198)


def decode(session, count: int) -> dict:
    """Greedy, as a plain loop that feeds the cache back."""
    ports = [port for port in session.get_inputs() if port.name.startswith("past")]
    past = [np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32) for port in ports]
    tokens, moments = list(PROMPT), [time.perf_counter()]
    for _ in range(count):
        seen = past[0].shape[2]
        feeds = {
            "input_ids": np.array([tokens[seen:]], np.int64),
            "attention_mask": np.ones((1, len(tokens)), np.int64),
            "position_ids": np.arange(seen, len(tokens), dtype=np.int64)[None],
        }
        logits, *past = session.run(None, feeds | {port.name: x for port, x in zip(ports, past)})
        tokens.append(int(logits[0, -1].argmax()))
        moments.append(time.perf_counter())
    times = 1e3 * np.diff(moments)
    # getrusage would give the parent's peak, if that is higher.
    peak = int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6
    return {"tokens": tokens, "prompt_ms": times[0], "token_ms": times[1:].mean(), "peak_mb": peak}


def speak(session, count: int) -> dict:
    return {"samples": session.run(None, phonemes(count))[0].size}


if __name__ == "__main__":
    runtime, device, program, model, count = sys.argv[1:]
    opened = import_module(runtime).InferenceSession(model, *[device] * (runtime == "clinfer"))
    print(json.dumps({"decode": decode, "speak": speak}[program](opened, int(count))))
