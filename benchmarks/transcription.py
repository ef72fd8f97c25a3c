"""`clinfer transcribe` beside faster-whisper and whisper.cpp: whole warm processes, with whisper-tiny.

    python -m benchmarks.transcription [--seconds 10 600] [--beams 1] [--language en]

On a CPU faster-whisper has no fp16, and whisper.cpp stops at fp32 weights, so each precision has one peer.
No side decodes a window twice, or reads the text so far. whisper.cpp is the AVX2 build in pywhispercpp,
unless --whisper-cli names another.
"""

import argparse
import compileall
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

from benchmarks import speech_files
from benchmarks.timing import print_header, print_row

FASTER_WHISPER = """
import sys, faster_whisper
model, sound, threads, beams, language = sys.argv[1:]
model = faster_whisper.WhisperModel(model, "cpu", compute_type="float32", cpu_threads=int(threads))
settings = {"beam_size": int(beams), "temperature": 0, "condition_on_previous_text": False}
print(*(x.text for x in model.transcribe(sound, None if language == "auto" else language, **settings)[0]))
"""
WHISPER_CPP = """
import sys, pywhispercpp.model
model, sound, threads, beams, language = sys.argv[1:]
settings = {"n_threads": int(threads), "language": language, "temperature_inc": 0.0, "n_max_text_ctx": 0}
settings |= {"greedy": {"best_of": 1}, "beam_search": {"beam_size": int(beams), "patience": -1.0}}
model = pywhispercpp.model.Model(model, params_sampling_strategy=int(beams != "1"), **settings)
print(*(x.text for x in model.transcribe(sound)))
"""


def commands(options: argparse.Namespace, precision: str, sound: Path) -> dict[str, list[object]]:
    threads, beams, language = options.threads, options.beams, options.language
    ours = [
        options.python,
        "-m",
        "clinfer",
        "transcribe",
        speech_files.for_clinfer(),
        sound,
        "--device",
        "cpu",
    ]
    sides = {"clinfer": [*ours, "--precision", precision, "--beams", beams, "--language", language]}
    settings = [sound, threads, beams, language]
    if precision == "fp32":
        model = speech_files.for_faster_whisper()
        return sides | {"faster-whisper": [sys.executable, "-c", FASTER_WHISPER, model, *settings]}
    model = speech_files.for_whisper_cpp()
    if not options.whisper_cli:
        return sides | {"whisper.cpp": [sys.executable, "-c", WHISPER_CPP, model, *settings]}
    flags = ["-t", threads, "-bs", beams, "-bo", 1, "-l", language, "-nf", "-mc", 0]
    return sides | {"whisper.cpp": [options.whisper_cli, "-m", model, *flags, sound]}


def timed(command: list[object], threads: int) -> tuple[float, float, str]:
    """Its wall time, its CPU time and its text."""
    limits = dict.fromkeys(("POCL_MAX_PTHREAD_COUNT", "OMP_NUM_THREADS"), str(threads))
    environment = os.environ | limits | {"CLINFER_BACKGROUND": "0"}
    before = os.times()
    started = time.perf_counter()
    done = subprocess.run([*map(str, command)], env=environment, capture_output=True, text=True)
    seconds, after = time.perf_counter() - started, os.times()
    if done.returncode:
        sys.exit(done.stderr)
    return seconds, sum(after[2:4]) - sum(before[2:4]), done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--seconds", type=int, nargs="+", default=[10, 600], help="of speech")
    parser.add_argument("--precisions", nargs="+", choices=("fp32", "fp16"), default=["fp32", "fp16"])
    parser.add_argument("--beams", type=int, default=1)
    parser.add_argument("--language", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--python", default=sys.executable, help="that has clinfer")
    parser.add_argument("--whisper-cli", type=Path)
    options = parser.parse_args()
    compileall.compile_dir(Path(__file__).parent.parent / "clinfer", quiet=1)  # as an install would
    print_header(["Speech", "Precision", "Program", "Seconds", "CPU seconds", "Wrong words", "Of the peer's"])
    for precision in options.precisions:
        for command in commands(options, precision, speech_files.speech(10)[0]).values():
            timed(command, options.threads)
        for seconds in options.seconds:
            sound, script = speech_files.speech(seconds)
            sides = commands(options, precision, sound)
            rounds = [[timed(x, options.threads) for x in sides.values()] for _ in range(options.rounds)]
            results = [(*map(statistics.median, [*zip(*runs)][:2]), runs[0][2]) for runs in zip(*rounds)]
            for name, (wall, cpu, text) in zip(sides, results):
                wrong = sum(max(map(len, pair)) for pair in speech_files.differences(script, text))
                cells = f"{seconds} s", precision, name, f"{wall:.2f}", f"{cpu:.2f}", wrong
                print_row([*cells, f"{wall / results[-1][0]:.2f}"])


if __name__ == "__main__":
    main()
