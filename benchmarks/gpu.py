"""clinfer against PyTorch with cuDNN on one NVIDIA GPU, every row's error checked.

    python -m benchmarks.gpu [--seeded] [--portable] [NAME...]

PyTorch runs under CUDA graphs with cudnn.benchmark on, batch norm folded, TF32 off, and channels-last
in fp16. "Host" times go from a host array to a host array; "device" times leave out both transfers.
"""

import argparse
import copy
import statistics
import sys
from collections import defaultdict
from functools import partial
from itertools import pairwise

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from benchmarks import zoo
from benchmarks.timing import launches_alone, median_ms, print_header, print_row, relative_error
from clinfer.engine.model import Model

BATCHES = (1, 32)


def fold_batch_norm(model: nn.Module) -> nn.Module:
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in pairwise(children):
            if isinstance(conv, nn.Conv2d) and isinstance(norm, nn.BatchNorm2d):
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    assert not any(isinstance(module, nn.BatchNorm2d) for module in model.modules())
    return model


class Graphed:
    """A model captured in a CUDA graph, with fp32 at both ends as clinfer has."""

    def __init__(self, model: nn.Module, feeds: dict, half: bool) -> None:
        self.sources = [torch.from_numpy(array) for array in feeds.values()]
        self.inputs = [source.cuda() for source in self.sources]

        def forward() -> torch.Tensor:
            narrowed = (
                x.to(torch.half, memory_format=torch.channels_last) if half and x.is_floating_point() else x
                for x in self.inputs
            )
            return model(*narrowed).float()

        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(2):
                forward()
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = forward()

    def host(self):
        for target, source in zip(self.inputs, self.sources):
            target.copy_(source)
        self.graph.replay()
        return self.output.cpu().numpy()

    def device(self) -> None:
        self.graph.replay()
        torch.cuda.synchronize()


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", default=zoo.NAMES)
    parser.add_argument("--seeded", action="store_true", help="random weights; needs no network")
    parser.add_argument("--portable", action="store_true", help="also time fp32 without tensor cores")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each side of each row")
    options = parser.parse_args()
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False

    peer = f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}"
    ratios, portable, failed = defaultdict(list), [], []
    sides = [f"{who}, {where}" for where in ("host", "device") for who in ("clinfer", "PyTorch", "Ratio")]
    print_header(["Model", "Batch", "Precision", *sides, "Error"])
    for name in options.names:
        path = zoo.onnx_path(name, "torchscript", options.seeded)
        model = fold_batch_norm(zoo.torch_model(name, options.seeded)).cuda()
        feeds, expected = {batch: zoo.inputs(name, batch) for batch in BATCHES}, {}
        for precision in ("fp32", "fp16"):
            if precision == "fp16":
                model = copy.deepcopy(model).half().to(memory_format=torch.channels_last)
            session = Model(path, "gpu", precision=precision)
            for batch in BATCHES:
                theirs = Graphed(model, feeds[batch], precision == "fp16")
                host, device = partial(session.run, None, feeds[batch]), launches_alone(session, feeds[batch])
                reference = expected.setdefault(batch, theirs.host())
                error = relative_error(host()[0], reference)
                limit = (
                    1e-4 if precision == "fp32" else max(1e-2, 2 * relative_error(theirs.host(), reference))
                )
                failed += [] if error <= limit else [f"{name} {batch} {precision}"]
                times, cells = median_ms([host, theirs.host, device, theirs.device], options.seconds), []
                for where, ours_ms, theirs_ms in (("host", *times[:2]), ("device", *times[2:])):
                    ratios[precision, where].append(ours_ms / theirs_ms)
                    cells += [f"{ours_ms:.2f}", f"{theirs_ms:.2f}", f"{ours_ms / theirs_ms:.2f}"]
                print_row([name, batch, precision, *cells, f"{error:.0e}"])
        if options.portable:
            sessions = [Model(path, "gpu", m, tensor_cores=False) for m in ("buffer", "image")]
            for batch in BATCHES:
                runs = [partial(session.run, None, feeds[batch]) for session in sessions]
                error = max(relative_error(run()[0], expected[batch]) for run in runs)
                failed += [] if error <= 1e-4 else [f"{name} {batch} portable"]
                portable.append(
                    [name, batch, *(f"{t:.2f}" for t in median_ms(runs, options.seconds)), f"{error:.0e}"]
                )
    print()
    for (precision, where), values in ratios.items():
        mean = statistics.geometric_mean(values)
        print(f"{precision}, {where}: geometric mean {mean:.2f}, worst {max(values):.2f}")
    if portable:
        print_header(["Model", "Batch", "Portable, buffer", "Portable, image", "Error"])
        for row in portable:
            print_row(row)
    print(f"\nclinfer ran on {session.report()['device']}; {peer}.")
    if failed:
        sys.exit(f"the error is above its limit in: {', '.join(failed)}")


if __name__ == "__main__":
    main()
