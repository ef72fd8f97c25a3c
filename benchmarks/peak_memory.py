"""The peak memory of cold and warm starts, mapped files included, over the size of the model's files.

    python -m benchmarks.peak_memory [--gigabytes 2.6] [fp32] [fp16] [4-bit] [tied] [one-file] [-- OPTION...]

The models are seeded Llamas. `tied` is in fp16, and has one table for embeddings and logits. `one-file` is in
fp32, and stays below 2 GB. Further options go to clinfer.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from benchmarks.decoder_graphs import SHAPES, save_decoder
from benchmarks.timing import print_header, print_row
from tests.support.decoders import byte_tokenizer, write_json

LIMIT = 1.3
_BYTES_A_WEIGHT = {"fp32": 4, "fp16": 2, "4-bit": 0.5625, "tied": 2, "one-file": 4}
_ONE_FILE = 1.9e9


def _tie(model: onnx.ModelProto) -> None:
    graph = model.graph
    table = next(node.input[0] for node in graph.node if node.input[1:] == ["input_ids"])
    graph.initializer.remove(next(x for x in graph.initializer if x.name == graph.node[-1].input[1]))
    graph.node[-1].input[1] = "transposed"
    graph.node.append(onnx.helper.make_node("Transpose", [table], ["transposed"]))


def save_folder(folder: Path, kind: str, nbytes: float) -> None:
    """The tables take as large a share as in small Llamas: a fifth, if there is one."""
    nbytes, shape = min(nbytes, _ONE_FILE) if kind == "one-file" else nbytes, SHAPES["1b"]
    if nbytes < 1e9:
        shape = replace(shape, width=1024, heads=16, hidden=2048)
    s, each, itemsize = shape, _BYTES_A_WEIGHT[kind], max(_BYTES_A_WEIGHT[kind], 2)
    vocabulary = int(nbytes / 5 / itemsize / s.width) // 64 * 64
    left = nbytes * 0.8 - (0 if kind == "tied" else vocabulary * s.width * each)
    layer = s.width * (2 * (s.heads + s.kv_heads) * s.head_size + 3 * s.hidden) * each
    shape = replace(s, layers=round(left / layer), vocabulary=vocabulary)
    dtype, path = np.float32 if each == 4 else np.float16, folder / "model.onnx"
    folder.mkdir()
    save_decoder(path, shape, "attention", dtype, 4 if kind == "4-bit" else 0)
    write_json(folder, tokenizer=byte_tokenizer(), tokenizer_config={})
    if kind == "tied":
        _tie(model := onnx.load(path, load_external_data=False))
        onnx.save(model, path)
        os.truncate(data := path.with_suffix(".data"), data.stat().st_size - vocabulary * s.width * 2)
    if kind == "one-file":
        onnx.save(onnx.load(path), path)
        path.with_suffix(".data").unlink()


def peak_bytes(*arguments: object) -> int:
    """What `/usr/bin/time` reports. A child starts with its parent's peak, so this one must stay small."""
    command = [sys.executable, "-m", "clinfer", *map(str, arguments)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
        errors = process.stderr.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(errors)
    return usage.ru_maxrss << 10


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kinds", nargs="*", default=list(_BYTES_A_WEIGHT))
    parser.add_argument("--gigabytes", type=float, default=2.6)
    parser.add_argument("--commands", default="run,generate")
    parser.add_argument("--tokens", type=int, default=4, help="enough of them outlast the generic kernels")
    words = sys.argv[1:] if "--" in sys.argv else [*sys.argv[1:], "--"]
    options, further = parser.parse_args(words[: words.index("--")]), words[words.index("--") + 1 :]
    print_header(["Model", "Files, GB", "Command", "Cold, GB", "Warm, GB", "Larger, over files"])
    worst = 0.0
    for kind in options.kinds:
        with tempfile.TemporaryDirectory() as scratch:
            folder, cache = Path(scratch, "model"), Path(scratch, "cache")
            with ProcessPoolExecutor(1) as maker:
                maker.submit(save_folder, folder, kind, options.gigabytes * 1e9).result()
            size = sum(file.stat().st_size for file in folder.glob("model.*"))
            commands = {
                "run": [folder / "model.onnx"],
                "generate": [folder, "Why?", "--max-tokens", options.tokens],
            }
            for name in options.commands.split(","):
                shutil.rmtree(cache, ignore_errors=True)
                peaks = [peak_bytes(name, *commands[name], "--cache-dir", cache, *further) for _ in range(2)]
                worst = max(worst, ratio := max(peaks) / size)
                sizes = [f"{nbytes / 1e9:.2f}" for nbytes in (size, *peaks)]
                print_row([kind, sizes[0], f"`{name}`", *sizes[1:], f"{ratio:.2f}"])
    sys.exit(f"A start took over {LIMIT} times the files' size." if worst > LIMIT else 0)


if __name__ == "__main__":
    main()
