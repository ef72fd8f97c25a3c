"""clinfer on a CPU device against the faster of ONNX Runtime and OpenVINO: batch 1, fp32, host to host.

python -m benchmarks.cpu [--seeded] [--no-openvino] [--draw COUNT [--seed SEED]] [NAME...]

By default the reference models come first, and then the field models, which are fetched or exported.
Kernels were tuned on those, so the mean of a draw from the wider pool is the better forecast.
"""

import argparse
import statistics
import sys

import numpy as np
import onnxruntime

from benchmarks import field_files, shape_feeds, zoo
from benchmarks.timing import median_ms, print_header, print_row, relative_error
from clinfer.engine.model import Model

# OpenVINO would otherwise compute in bfloat16 where the processor can.
IN_FP32 = {"PERFORMANCE_HINT": "LATENCY", "INFERENCE_PRECISION_HINT": "f32"}
TURNS = 12  # a shared host's slow spells last seconds, and with few turns one side takes them all


def _noise(*shape: int) -> np.ndarray:
    return np.random.default_rng(0).normal(0, 0.5, shape).astype(np.float32)


def _next_token(past: int = 64) -> dict:
    caches = (f"past.{layer}.{part}" for layer in range(6) for part in ("key", "value"))
    return {
        "input_ids": np.array([[464]]),
        "attention_mask": np.ones((1, past + 1), np.int64),
        "position_ids": np.array([[past]]),
        **dict.fromkeys(caches, _noise(1, 12, past, 64)),
    }


FIELD_FEEDS = {
    "silero-vad": lambda: {"input": _noise(1, 576), "state": _noise(2, 1, 128), "sr": np.array(16000)},
    "ppocr-det": lambda: {"x": shape_feeds.picture(480, 736)},
    "whisper-encoder": lambda: {"input_features": _noise(1, 80, 3000)},
    "distilgpt2": _next_token,
    "detr": lambda: {"pixel_values": _noise(1, 3, 320, 416)},
}


def case(name: str, seeded: bool) -> tuple:
    if name in FIELD_FEEDS:
        return field_files.onnx_path(name), FIELD_FEEDS[name]()
    exporter = "published" if "published" in zoo.exporters(name, seeded) else "torchscript"
    return zoo.onnx_path(name, exporter, seeded), zoo.inputs(name, 1)


def openvino_run(path, feeds: dict):
    """Compiled for these shapes, at which it is fastest."""
    import openvino

    core = openvino.Core()
    model = core.read_model(path)
    model.reshape({name: list(array.shape) for name, array in feeds.items()})
    request = core.compile_model(model, "CPU", IN_FP32).create_infer_request()
    return lambda: request.infer(feeds, share_inputs=True)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    zoo.add_choice_of_models(parser)
    parser.add_argument("--seeded", action="store_true", help="random weights for the reference models")
    parser.add_argument("--device", default="cpu", help="clinfer's device")
    parser.add_argument("--seconds", type=float, default=3, help="for each side of each row")
    parser.add_argument("--turns", type=int, default=TURNS, help="of each side, with at least four runs each")
    parser.add_argument("--no-openvino", action="store_true", help="against ONNX Runtime alone")
    options = parser.parse_args()
    peers = {"ONNX Runtime": "onnxruntime"} | ({} if options.no_openvino else {"OpenVINO": "openvino"})
    ratios, worst = [], 0.0
    print_header(["Model", "clinfer, ms", *(f"{peer}, ms" for peer in peers), "Ratio", "Error"])
    for name in zoo.chosen_models(options, [*zoo.ALL_NAMES, *FIELD_FEEDS]):
        path, feeds = case(name, options.seeded)
        ours = Model(path, options.device)
        theirs = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        sides = [
            lambda session=session, feeds=feeds: session.run(None, feeds)[0] for session in (ours, theirs)
        ]
        sides += [] if options.no_openvino else [openvino_run(path, feeds)]
        error = relative_error(sides[0](), sides[1]())
        times = median_ms(sides, options.seconds, pause=0.3, turns=options.turns)
        ratios.append(times[0] / min(times[1:]))
        worst = error if not error <= worst else worst
        print_row([name, *(f"{ms:.2f}" for ms in times), f"{ratios[-1]:.2f}", f"{error:.1e}"])
    print(f"\nGeometric mean {statistics.geometric_mean(ratios):.2f}, worst {max(ratios):.2f}.")
    versions = " and ".join(f"{peer} {sys.modules[module].__version__}" for peer, module in peers.items())
    print(f"clinfer ran on {ours.report()['device']}; {versions} on the CPU.")
    if not worst <= 1e-4:
        sys.exit("an error is above 1e-4")


if __name__ == "__main__":
    main()
