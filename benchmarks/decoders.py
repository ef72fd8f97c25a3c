"""Language models on a CPU device, beside ONNX Runtime and llama.cpp.

    python -m benchmarks.decoders [--llama-cpp] [--round-activations] [NAME...]

A name is smollm2-optimum, smollm2-4bit or a seeded shape, such as 1b-4bit. On SmolLM2, clinfer's and ONNX
Runtime's sessions also run in a plain loop, and onnxruntime-genai runs its builder's folder.
"""

import argparse
import re
import statistics
import time
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from benchmarks import field_files, llama_cpp
from benchmarks.decoder_graphs import seeded_decoder
from benchmarks.shape_programs import decoding_steps
from benchmarks.timing import print_header, print_row
from clinfer import InferenceSession
from clinfer.engine.model import Model
from clinfer.generation.decoder import find_decoder
from clinfer.generation.generator import Generator
from clinfer.generation.sampling import Sampling
from clinfer.runtime.process import usable_cores

PROMPT, TOKENS, LONG_PROMPT, LONG_CONTEXT = 16, 100, 512, 4096


def resident_megabytes() -> float:
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


class Side:
    """Each text is new, so that no cache is of use."""

    _rng = np.random.default_rng(0)

    def tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        raise NotImplementedError

    def start(self, length: int, count: int) -> Iterator[int]:
        return self.tokens(self._rng.integers(100, 40000, length).tolist(), count)

    def prompt_seconds(self, length: int) -> float:
        start = time.perf_counter()
        next(self.start(length, 1))
        return time.perf_counter() - start

    def seconds_a_token(self, length: int, count: int) -> float:
        next(tokens := self.start(length, count + 1))
        start = time.perf_counter()
        made = len(list(tokens))
        return (time.perf_counter() - start) / made


class Timed(Side):
    LONG_CONTEXT_TITLES = ("Weights over file", f"Time at {LONG_CONTEXT:,} tokens", "Bytes to read")

    def __init__(self, path: Path, device: str, precision: str = "fp32", **options: object) -> None:
        self.path, self.model = path, Model(path, device, precision=precision, **options)
        self.decoder = find_decoder(self.model.outline)
        self.generator = Generator(self.model, self.decoder)

    def tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        return self.generator.generate(prompt, Sampling(), count)

    def bytes_a_token(self, context: int) -> int:
        """The weights of the products, and the cache."""
        graph = self.model.outline
        names = {name for node in graph.nodes if "MatMul" in node.op for name in node.inputs}
        weights = sum(array.nbytes for name, array in graph.initializers.items() if name in names)
        rows = (np.prod([s for s in c.empty_shape if s]) * c.past.dtype.itemsize for c in self.decoder.caches)
        return weights + context * sum(rows)


class PlainLoop(Side):
    def __init__(self, session: object) -> None:
        self._session = session

    def tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        steps, token = decoding_steps(self._session, prompt), None
        for _ in range(count):
            yield (token := int(steps.send(token).argmax()))


class GenAI(Side):
    def __init__(self, path: Path) -> None:
        import onnxruntime_genai

        self._library, self._model = onnxruntime_genai, onnxruntime_genai.Model(str(path.parent))

    def tokens(self, prompt: list[int], count: int) -> Iterator[int]:
        settings = self._library.GeneratorParams(self._model)
        settings.set_search_options(min_length=len(prompt) + count, max_length=len(prompt) + count)
        generator = self._library.Generator(self._model, settings)
        generator.append_tokens(prompt)
        for _ in range(count):
            generator.generate_next_token()
            yield generator.get_next_tokens()[0]


class LlamaCpp(Side):
    """On seeded Q4_0 weights of that shape."""

    def __init__(self, size: str) -> None:
        self._bench = partial(llama_cpp.bench, llama_cpp.seeded(size), "-t", usable_cores(), "-r", 1)

    def prompt_seconds(self, length: int) -> float:
        return length / self._bench("-p", length, "-n", 0)[0]["rate"]

    def seconds_a_token(self, length: int, count: int) -> float:
        return 1 / self._bench("-p", 0, "-d", length, "-n", count)[0]["rate"]


def sides_for(name: str, options: argparse.Namespace) -> dict[str, Side]:
    is_seeded, settings = name not in field_files.FOLDERS, {"round_activations": options.round_activations}
    path = seeded_decoder(name) if is_seeded else field_files.folder(name) / "model.onnx"
    sides: dict[str, Side] = {"clinfer": Timed(path, "cpu", **settings)}
    if not is_seeded:
        import onnxruntime

        sides["clinfer, plain loop"] = PlainLoop(InferenceSession(path, "cpu", **settings))
        sides["ONNX Runtime"] = PlainLoop(onnxruntime.InferenceSession(path))
    if find_spec("onnxruntime_genai") and path.with_name("genai_config.json").exists():
        sides["onnxruntime-genai"] = GenAI(path)
    if options.llama_cpp and name.endswith("4bit"):
        sides["llama.cpp"] = LlamaCpp(name.split("-")[0] if is_seeded else "135m")
    return sides


def long_context_cells(timed: Timed) -> list[str]:
    """The last two are against a short context."""
    turns = [[timed.seconds_a_token(n, TOKENS) for n in (PROMPT, LONG_CONTEXT)] for _ in range(3)]
    short, long = map(statistics.median, zip(*turns))
    read = timed.bytes_a_token(LONG_CONTEXT + TOKENS // 2) / timed.bytes_a_token(PROMPT + TOKENS // 2)
    files = [timed.path, *(timed.path.parent / name for name in timed.model.outline.external_files)]
    weights = sum(block.memory.capacity for block in set(timed.model.engine.weights.values()))
    return [
        f"{weights / sum(file.stat().st_size for file in files):.2f}",
        f"{long / short:.3f}",
        f"{read:.3f}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(field_files.FOLDERS))
    parser.add_argument("--llama-cpp", action="store_true", help="llama-bench must be on the PATH")
    parser.add_argument("--round-activations", action="store_true")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--long", action="store_true", help=f"also time a token at {LONG_CONTEXT} of context")
    options, long_rows = parser.parse_args(), []
    print_header(["File", "Runtime", "Tokens/s", f"Prompt of {LONG_PROMPT}, tokens/s"])
    for name in options.names:
        timed = (sides := sides_for(name, options))["clinfer"]
        times = {runtime: [] for runtime in sides}
        for _ in range(options.turns + 1):
            for runtime, side in sides.items():
                time.sleep(0.3)  # the last side's threads stop spinning
                times[runtime].append(
                    (side.seconds_a_token(PROMPT, TOKENS), side.prompt_seconds(LONG_PROMPT))
                )
        for runtime, turns in times.items():
            token, prompt = map(statistics.median, zip(*turns[1:]))
            print_row([name, runtime, f"{1 / token:.1f}", f"{LONG_PROMPT / prompt:.0f}"])
        long_rows += [[name, *long_context_cells(timed)]] if options.long else []
    if long_rows:
        print_header(["File", *Timed.LONG_CONTEXT_TITLES])
    for row in long_rows:
        print_row(row)
    print(f"\nclinfer ran on {timed.model.report()['device']}.")


if __name__ == "__main__":
    main()
