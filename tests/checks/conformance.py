"""Runs the installed onnx package's node cases, and prints the pass rate, the refusals and the failures.

    python -m tests.checks.conformance [--jobs N] [--numpy] [--all] [PATTERN...]

The exit status is 1 if under 97% pass, or if a case fails without a reason in `REASONS`.
"""

import argparse
import multiprocessing
import re
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner as OnnxRunner

from clinfer.engine.model import Model
from clinfer.errors import UnsupportedError
from clinfer.ops.operands import ELEMENT_TYPES
from tests.support.numpy_target import on_numpy
from tests.support.tiers import MODES, held_back

TARGET = 0.97
# Why the expected value cannot be met, by the pattern of the case's name.
REASONS = {
    r"test_bernoulli": "it expects one particular random draw, and the specification names no generator",
    r"test_logsoftmax_small_log_probability.*_expanded": (
        "the expanded graph takes the logarithm of a sum that rounds to one; the operator itself passes"
    ),
    r"test_dft_inverse(_opset19)?$": "it expects NumPy's rounding noise where the exact result is zero",
    r"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True$": (
        "it counts taps beyond the input and its padding; ONNX Runtime gives clinfer's result"
    ),
    r"test_attention_4d_(causal_fp16_expanded|gqa_with_past_and_present_fp16)$": (
        "it expects float16 rounding at every step, which is further from the exact result than clinfer's"
    ),
}
if tuple(map(int, onnx.__version__.split(".")[:2])) < (1, 24):
    REASONS[r"test_maxunpool_export_with_output_shape|test_resize_downsample_scales_\w+_align_corners$"] = (
        "onnx 1.24 corrected the case; ONNX Runtime gives clinfer's result"
    )


@dataclass(frozen=True)
class Case:
    name: str
    model: onnx.ModelProto
    data_sets: list
    rtol: float
    atol: float

    @property
    def operator(self):
        nodes = self.model.graph.node
        return nodes[0].op_type if len(nodes) == 1 else "(several)"

    @property
    def is_counted(self):
        """Whether it has only tensors of NumPy's number and bool types, and is not about training."""
        ports = [*self.model.graph.input, *self.model.graph.output]
        is_training = "training" in self.name or any("training" in o.domain for o in self.model.opset_import)
        return not is_training and all(port.type.tensor_type.elem_type in ELEMENT_TYPES for port in ports)


def _stored(folder, kind, ports):
    """Some versions of onnx ship their cases as files."""
    values = []
    for index in range(len(list(folder.glob(f"{kind}_*.pb")))):
        message, convert = {
            "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
            "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
        }.get(ports[index].type.WhichOneof("value"), (onnx.TensorProto, numpy_helper.to_array))
        values.append(convert(message.FromString((folder / f"{kind}_{index}.pb").read_bytes())))
    return values


def _plain(value):
    if isinstance(value, list):
        return [_plain(item) for item in value]
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    return None if value is None else np.asarray(value)


def load_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        found = load_model_tests(kind="node")
    cases = []
    for case in found:
        model, data_sets = case.model, case.data_sets
        if model is None:
            model = onnx.load(Path(case.model_dir, "model.onnx"))
            data_sets = [
                (_stored(folder, "input", model.graph.input), _stored(folder, "output", model.graph.output))
                for folder in sorted(Path(case.model_dir).glob("test_data_set_*"))
            ]
        data_sets = [(_plain(list(inputs)), _plain(list(outputs))) for inputs, outputs in data_sets]
        cases.append(Case(case.name, model, data_sets, case.rtol, case.atol))
    return sorted(cases, key=lambda case: case.name)


def reason(name):
    return next((text for pattern, text in REASONS.items() if re.match(pattern, name)), None)


def _compare(actual, expected, case):
    if isinstance(expected, list):
        assert isinstance(actual, list) and len(actual) == len(expected), "the sequences differ in length"
        for pair in zip(actual, expected):
            _compare(*pair, case)
    elif expected is None:
        assert actual is None
    else:
        OnnxRunner.assert_similar_outputs([expected], [actual], case.rtol, case.atol)


def run_case(case, numpy=False, kernels=None, **options):
    """The verdict (passed, host, refused or failed) and a message."""
    if kernels:
        with held_back(kernels, case.name):
            return run_case(
                replace(case, data_sets=case.data_sets * (4 if kernels == "swapped" else 1)), **options
            )
    try:
        model = case.model.SerializeToString()
        session = None if numpy else Model(model, use_cache=False, **options)
        runner, run = on_numpy(model) if numpy else (None, None)
        for inputs, expected in case.data_sets:
            feeds = dict(zip((port.name for port in case.model.graph.input), inputs))
            outputs = run(feeds) if numpy else session.run(None, feeds)
            _compare(outputs, expected, case)
        return "host" if (runner.host_nodes if numpy else session.report()["host_nodes"]) else "passed", ""
    except UnsupportedError as error:
        return "refused", str(error)
    except Exception as error:
        return "failed", f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"


def report(cases, results):
    """Print the outcome, and say whether it is acceptable."""
    groups = defaultdict(lambda: defaultdict(list))
    for case, (verdict, message) in zip(cases, results):
        if verdict == "failed" and reason(case.name):
            verdict, message = "cannot be met", reason(case.name)
        groups[verdict][case.operator].append((case.name, message))
    counts = {verdict: sum(map(len, group.values())) for verdict, group in groups.items()}
    for verdict in ("refused", "cannot be met", "failed"):
        for operator, entries in sorted(groups[verdict].items()):
            print(f"{verdict}: {operator} ({len(entries)})")
            for name, message in entries:
                print(f"    {name}: {message}")
    hosted = ", ".join(f"{operator} ({len(entries)})" for operator, entries in sorted(groups["host"].items()))
    print(f"passed with a node on the host: {hosted or 'none'}")
    passed = counts.get("passed", 0) + counts.get("host", 0)
    rest = ", ".join(
        f"{counts.get(verdict, 0)} {verdict}" for verdict in ("refused", "cannot be met", "failed")
    )
    print(f"onnx {onnx.__version__}: {passed} of {len(cases)} passed ({passed / len(cases):.2%}); {rest}")
    return passed / len(cases), counts.get("failed", 0)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="only the cases whose name matches")
    parser.add_argument("--jobs", type=int, default=1, help="processes")
    parser.add_argument("--numpy", action="store_true", help="evaluate the layers in NumPy, with no device")
    parser.add_argument("--all", action="store_true", help="also sequences, other types and training")
    parser.add_argument("--kernels", choices=MODES, help="default: the final ones")
    parser.add_argument("--device")
    parser.add_argument("--mem", default="auto")
    options = parser.parse_args()
    cases = [
        case
        for case in load_cases()
        if (options.all or case.is_counted) and any(re.search(p, case.name) for p in options.patterns or [""])
    ]
    if not cases:
        parser.error("no case matches")
    run = partial(
        run_case, numpy=options.numpy, kernels=options.kernels, device=options.device, mem=options.mem
    )
    results = []
    # Spawned, because no OpenCL driver survives a fork.
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        for case, result in zip(cases, pool.map(run, cases, chunksize=4)):
            results.append(result)
            if result[0] == "failed" or len(results) % 100 == 0:
                print(f"{len(results)}/{len(cases)} {case.name}: {result[0]}", file=sys.stderr, flush=True)
    rate, failures = report(cases, results)
    return int(failures > 0 or (rate < TARGET and not (options.patterns or options.all)))


if __name__ == "__main__":
    sys.exit(main())
