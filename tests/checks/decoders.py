"""SmolLM2-135M from optimum and from the builder in 4 bits, beside ONNX Runtime: make decoders.

Where a file lets ONNX Runtime round activations, the reference is the same file without that leave.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime

import clinfer
from benchmarks import field_files
from benchmarks.shape_programs import PROMPT, decoding_steps
from benchmarks.timing import print_header, print_row, relative_error
from clinfer.engine.model import Model
from clinfer.generation.decoder import find_decoder
from clinfer.generation.generator import Generator
from clinfer.generation.sampling import Sampling

TOKENS, LIMIT = 40, 1e-4


def unrounded(path: Path, folder: Path) -> Path:
    model = onnx.load(path)
    for attribute in (a for node in model.graph.node for a in node.attribute if a.name == "accuracy_level"):
        attribute.i = 0
    onnx.save(model, folder / "model.onnx", save_as_external_data=True)
    return folder / "model.onnx"


def logits_along(session, tokens: list[int]) -> np.ndarray:
    steps = decoding_steps(session, PROMPT)
    return np.stack([steps.send(token) for token in (None, *tokens[:-1])])


def check(name: str, device: str | None) -> bool:
    path, is_right = field_files.folder(name) / "model.onnx", True
    with tempfile.TemporaryDirectory() as scratch:
        reference = onnxruntime.InferenceSession(unrounded(path, Path(scratch)))
    steps, tokens = decoding_steps(reference, PROMPT), [None]
    for _ in range(TOKENS):
        tokens.append(int(steps.send(tokens[-1]).argmax()))
    tokens = tokens[1:]
    expected = logits_along(reference, tokens)
    theirs = relative_error(logits_along(onnxruntime.InferenceSession(path), tokens), expected)
    for mem in ("buffer", "image"):
        with clinfer.InferenceSession(path, device, mem, no_host=True) as session:
            error = relative_error(logits_along(session, tokens), expected)
        with Model(path, device, mem, no_host=True) as model:
            generator = Generator(model, find_decoder(model.outline))
            agrees = list(generator.generate(PROMPT, Sampling(), TOKENS)) == tokens
        print_row([name, mem, f"{error:.1e}", f"{theirs:.1e}", agrees, generator.is_in_place])
        is_right &= error <= LIMIT and agrees and generator.is_in_place
    return is_right


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(field_files.FOLDERS))
    parser.add_argument("--device")
    options = parser.parse_args()
    print_header(
        ["File", "Storage", "Error of the logits", "ONNX Runtime's", "Same tokens", "Cache in place"]
    )
    results = [check(name, options.device) for name in options.names]
    sys.exit(not all(results))
