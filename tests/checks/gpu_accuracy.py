"""clinfer's fp32 error on an NVIDIA GPU, beside PyTorch's with TF32 off, both against a CPU's result.

python -m tests.checks.gpu_accuracy [--seeded] [NAME...]

"calibrated" is torchvision's ResNet-50 with seeded weights and measured batch statistics.
It amplifies errors.
"""

import argparse
import sys
from pathlib import Path

import torch
import torchvision

from benchmarks import zoo
from benchmarks.timing import print_header, print_row, relative_error
from clinfer.engine.model import Model

LIMIT, MOST_RATIO = 1e-4, 3


def calibrated() -> tuple[torch.nn.Module, Path]:
    torch.manual_seed(0)
    model = torchvision.models.resnet50()
    for module in model.modules():
        module.momentum = None  # a plain mean over the batches
    model.train()(example := torch.from_numpy(zoo.inputs("resnet50", 8, seed=9)["input"]))
    names = {"input_names": ["input"], "dynamic_axes": {"input": {0: "batch"}}}
    return model.eval(), zoo.made_once(
        "resnet50-calibrated.onnx",
        lambda path: torch.onnx.export(model, (example,), path, dynamo=False, **names),
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=[*zoo.NAMES, "calibrated"])
    parser.add_argument("--seeded", action="store_true", help="random weights; needs no network")
    options, failed = parser.parse_args(), []
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    print_header(["Model", "Batch", "clinfer", "PyTorch", "Ratio"])
    for name in options.names:
        if name == "calibrated":
            model, path = calibrated()
        else:
            model, path = zoo.torch_model(name, options.seeded), zoo.onnx_path(name, seeded=options.seeded)
        session = Model(path, "gpu")
        for batch in (1, 8):
            feeds = zoo.inputs(name.replace("calibrated", "resnet50"), batch)
            tensors = [torch.from_numpy(array) for array in feeds.values()]
            expected = model.cpu()(*tensors).numpy()
            theirs = relative_error(model.cuda()(*(x.cuda() for x in tensors)).cpu().numpy(), expected)
            ours = relative_error(session.run(None, feeds)[0], expected)
            print_row([name, batch, f"{ours:.1e}", f"{theirs:.1e}", f"{ours / theirs:.1f}"])
            failed += [] if ours <= min(LIMIT, MOST_RATIO * theirs) else [f"{name} at batch {batch}"]
    print(f"\nclinfer ran on {session.report()['device']}; PyTorch on {torch.cuda.get_device_name()}.")
    if failed:
        sys.exit(f"the error is above its limit in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
