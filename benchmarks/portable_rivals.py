"""clinfer's portable kernels beside llama.cpp on Vulkan and ONNX Runtime on WebGPU, on one GPU.

    python -m benchmarks.portable_rivals [MODEL...] [--sides SIDE...] [--batch N...]

Models, all with seeded weights (default: 1b resnet50 vit):
    1b             Llama-3.2-1B's shape in 4 bits
    1b-256x2       the same with heads 256 wide, 2 of them for keys and values; or other numbers
    resnet50, vit  or another picture model of `benchmarks.zoo`

Sides (default: rival portable rounded):
    rival     llama.cpp with its matrix units off, or the WebGPU provider in fp32
    portable  clinfer under --disable matrix,megakernel
    rounded   and with --round-activations; for decoders
    no-local  portable, with local disabled too
    whole     clinfer with nothing disabled

Every case is prepared in a process of its own, all at once. They are then timed one by one.
"Host" times go from a host array to a host array; "device" times leave out the upload.
"""

import argparse
import multiprocessing
import re
import statistics
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks import llama_cpp, webgpu, zoo
from benchmarks.decoder_graphs import SHAPES, Llama, save_decoder
from benchmarks.decoders import Timed
from benchmarks.timing import launches_alone, median_ms, print_header, print_row, relative_error
from clinfer.engine.model import Model

RIVAL = "rival"
SIDES = {
    "portable": {"disable": "matrix,megakernel"},
    "rounded": {"disable": "matrix,megakernel", "round_activations": True},
    "no-local": {"disable": "matrix,megakernel,local"},
    "whole": {},
}
SHORT, LONG, PROMPT, TOKENS = 16, 3000, 512, 100
ERROR_LIMITS = {"fp32": 1e-4, "fp16": 1e-2}


@dataclass(frozen=True)
class Case:
    model: str
    side: str
    precision: str
    batch: int = 1

    @property
    def shape(self) -> Llama | None:
        if not (found := re.fullmatch(r"(1b|135m)(?:-(\d+)x(\d+))?", self.model)):
            return None
        shape = SHAPES[found[1]]
        size, kv_heads = int(found[2] or shape.head_size), int(found[3] or shape.kv_heads)
        return replace(shape, head_size=size, heads=shape.width // size, kv_heads=kv_heads)

    @property
    def runtime(self) -> str:
        if self.side != RIVAL:
            return f"clinfer, {self.side}"
        return "llama.cpp, Vulkan" if self.shape else "ONNX Runtime, WebGPU"


@dataclass
class Result:
    device: str
    figures: list[float]  # tokens/s when short, when long and on the prompt; or host and device ms
    logits: np.ndarray | None = None


def file_of(case: Case) -> Path:
    if not (shape := case.shape):
        return zoo.onnx_path(case.model, seeded=True)
    if case.side == RIVAL:
        return zoo.made_once(f"llama-{case.model}-q4_0.gguf", partial(llama_cpp.save_seeded, shape=shape))

    def save(folder: Path) -> None:
        folder.mkdir()
        save_decoder(folder / "model.onnx", shape, "builder", np.float16, 4)

    return zoo.made_once(f"llama-{case.model}-4bit", save) / "model.onnx"


def prepare_llama_cpp(path: Path) -> Callable[[], Result]:
    def rows(prompt: int, tokens: int, depths: str, repetitions: int) -> list[dict]:
        options = ["-fa", 1, "-ngl", 99, "-p", prompt, "-n", tokens, "-d", depths, "-r", repetitions]
        found = llama_cpp.bench(path, *options, environment=llama_cpp.WITHOUT_MATRIX_UNITS)
        if "Vulkan" not in found[0]["backends"] or not found[0]["gpu_info"]:
            raise RuntimeError(f"llama.cpp found no GPU through Vulkan: it ran on {found[0]['backends']}")
        return found

    def measure() -> Result:
        """A process's first rows are slow, so the short ones run twice, and the better counts."""
        found = rows(PROMPT, TOKENS, f"0,{LONG},0", 5)
        rates = [
            max(row["rate"] for row in found if (row["n_gen"], row["n_depth"]) == test)
            for test in ((TOKENS, 0), (TOKENS, LONG), (0, 0))
        ]
        return Result(f"{found[0]['gpu_info']} ({found[0]['backends']})", rates)

    rows(PROMPT, 4, f"0,{LONG}", 1)  # fills the driver's cache of pipelines
    return measure


def prepare_decoder(path: Path, case: Case, device: str) -> Callable[[], Result]:
    timed = Timed(path, device, case.precision, **SIDES[case.side])

    def measure() -> Result:
        turns = [[timed.seconds_a_token(length, TOKENS) for length in (SHORT, LONG)] for _ in range(3)]
        prompt = statistics.median(timed.prompt_seconds(PROMPT) for _ in range(5))
        rates = [1 / statistics.median(seconds) for seconds in zip(*turns)]
        return Result(timed.model.report()["device"], [*rates, PROMPT / prompt])

    for length in (LONG, PROMPT, SHORT):
        timed.seconds_a_token(length, TOKENS)
    return measure


def prepare_pictures(path: Path, case: Case, options: argparse.Namespace) -> Callable[[], Result]:
    feeds = zoo.inputs(case.model, case.batch)
    if case.side == RIVAL:
        device, captured = webgpu.vulkan_device(), webgpu.Captured(path, feeds["input"])
        host, alone = captured.host, captured.device
        device += "" if captured.is_captured else f", {case.model} without graph capture"
    else:
        session = Model(path, options.device, precision=case.precision, **SIDES[case.side])
        device, alone = session.report()["device"], launches_alone(session, feeds)

        def host() -> np.ndarray:
            return session.run(None, feeds)[0]

    for _ in range(3):
        host()
    return lambda: Result(device, median_ms([host, alone], options.seconds), host())


def run(case: Case, options: argparse.Namespace, making, turn, all_ready) -> Result:
    try:
        with making:
            path = file_of(case)
        if not case.shape:
            measure = prepare_pictures(path, case, options)
        elif case.side == RIVAL:
            measure = prepare_llama_cpp(path)
        else:
            measure = prepare_decoder(path, case, options.device)
    finally:
        all_ready.wait()
    with turn:
        result = measure()
    print(case, [round(figure, 2) for figure in result.figures], file=sys.stderr, flush=True)
    return result


def _ratios(result: Result, other: Result | None) -> list[str]:
    if other is None or other is result:
        return [""] * len(result.figures)
    return [f"{own / theirs:.2f}" for own, theirs in zip(result.figures, other.figures)]


def report_decoders(results: dict[Case, Result]) -> None:
    tests = ["Short", f"At {LONG:,}", f"Prompt of {PROMPT}"]
    titles = [*(f"{x}, tokens/s" for x in tests), *(f"{x}, over the rival" for x in tests)]
    print_header(["Model", "Runtime", *titles, "A long token over a short"])
    for case, result in results.items():
        rates, rival = result.figures, results.get(replace(case, side=RIVAL))
        cells = [*(f"{rate:.0f}" for rate in rates), *_ratios(result, rival), f"{rates[0] / rates[1]:.2f}"]
        print_row([case.model, case.runtime, *cells])


def report_pictures(results: dict[Case, Result]) -> list[str]:
    """The faults: each error is against the first fp32 side."""
    bases = ["ms", "over the rival", "over fp32"]
    titles = [f"{place}, {base}" for base in bases for place in ("Host", "Device")]
    print_header(["Model", "Batch", "Runtime", "Precision", *titles, "Error"])
    faults, references = [], {}
    for case, result in results.items():
        rival, fp32 = (results.get(replace(case, side=side, precision="fp32")) for side in (RIVAL, case.side))
        if case.precision == "fp32":
            references.setdefault((case.model, case.batch), result)
        reference = references.get((case.model, case.batch), result)
        error = relative_error(result.logits, reference.logits)
        cells = [*(f"{ms:.2f}" for ms in result.figures), *_ratios(result, rival), *_ratios(result, fp32)]
        cells.append("" if reference is result else f"{error:.0e}")
        print_row([case.model, case.batch, case.runtime, case.precision, *cells])
        if not error <= ERROR_LIMITS[case.precision]:
            faults.append(f"{case}: the error is above {ERROR_LIMITS[case.precision]:.0e}")
    return faults


def cases_of(options: argparse.Namespace) -> list[Case]:
    cases = []
    for model in options.models:
        if Case(model, RIVAL, "").shape:
            cases += [Case(model, side, options.decoder_precision) for side in options.sides]
            continue
        cases += [
            Case(model, side, precision, batch)
            for batch, side in product(options.batch, options.sides)
            for precision in (["fp32"] if side == RIVAL else options.precision)
            if side != "rounded"
        ]
    return cases


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", nargs="*", default=["1b", "resnet50", "vit"], metavar="MODEL")
    parser.add_argument("--sides", nargs="+", choices=[RIVAL, *SIDES], default=[RIVAL, "portable", "rounded"])
    parser.add_argument("--batch", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--precision", nargs="+", choices=ERROR_LIMITS, default=list(ERROR_LIMITS))
    parser.add_argument("--decoder-precision", choices=ERROR_LIMITS, default="fp16")
    parser.add_argument("--seconds", type=float, default=0.1, help="for each time of a picture model")
    parser.add_argument("--device", default="gpu", help="clinfer's")
    options = parser.parse_args()
    if not (cases := cases_of(options)):
        parser.error("these sides have none of these models")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        files = [(case.model, bool(case.shape) and case.side == RIVAL) for case in cases]
        making, shared = (
            {file: manager.Lock() for file in files},
            [manager.Lock(), manager.Barrier(len(cases))],
        )
        futures = {x: pool.submit(run, x, options, making[file], *shared) for x, file in zip(cases, files)}
        errors = {case: error for case, future in futures.items() if (error := future.exception())}
    results = {case: future.result() for case, future in futures.items() if case not in errors}
    faults = [f"{case}: {str(error.__cause__ or error)[-1500:]}" for case, error in errors.items()]
    if decoders := {case: result for case, result in results.items() if case.shape}:
        report_decoders(decoders)
    if pictures := {case: result for case, result in results.items() if not case.shape}:
        faults += report_pictures(pictures)
    print()
    for runtime, device in sorted({(case.runtime.split(",")[0], x.device) for case, x in results.items()}):
        print(f"{runtime} ran on {device}.")
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
