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
HEAD_SIZE = 64  # SmolLM2's, which the builder's graph leaves free


def decoding_steps(session, prompt):
    """A plain loop that feeds the cache back. It yields the last logits, and is sent the next token."""
    ports = {port.name: port for port in session.get_inputs()}
    past = {
        name: np.zeros(
            (1, port.shape[1], 0, port.shape[3] if isinstance(port.shape[3], int) else HEAD_SIZE),
            "f2" if "16" in port.type else "f4",
        )
        for name, port in ports.items()
        if name.startswith("past")
    }
    new, seen = list(prompt), 0
    while True:
        feeds = {
            "input_ids": np.array([new], np.int64),
            "attention_mask": np.ones((1, seen + len(new)), np.int64),
            "position_ids": np.arange(seen, seen + len(new), dtype=np.int64)[None],
        }
        logits, *present = session.run(None, {name: x for name, x in feeds.items() if name in ports} | past)
        past, seen = dict(zip(past, present)), seen + len(new)
        new = [(yield logits[0, -1])]


def decode(session, count: int) -> dict:
    steps, tokens, moments = decoding_steps(session, PROMPT), list(PROMPT), [time.perf_counter()]
    for index in range(count):
        tokens.append(int(steps.send(tokens[-1] if index else None).argmax()))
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
