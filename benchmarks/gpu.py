"""clinfer against PyTorch at its best on one NVIDIA GPU, every row's error checked.

    python -m benchmarks.gpu [--seeded] [--portable] [--draw COUNT [--seed SEED]] [NAME...]

PyTorch's time is the least of eager and `torch.compile` with freezing, each under a CUDA graph, with
pinned or ordinary transfers. cudnn.benchmark is on, batch norm folded, TF32 off, and fp16 channels-last.
"Host" times go from a host array to a host array; "device" times leave out both transfers.

Each model and precision compiles in a process of its own, several at once. They are then timed one by one.
Stable Diffusion's batches are capped, since 32 pictures would exceed a tensor's limit.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import pairwise, product

import torch
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from benchmarks import zoo
from benchmarks.timing import launches_alone, median_ms, print_header, print_row, relative_error
from benchmarks.zoo_torch import OneOutput
from clinfer.engine.model import Model

BATCHES = (1, 32)
LARGEST_BATCHES = {"sd_unet": 8, "sd_decoder": 2}
PRECISIONS = ("fp32", "fp16")
PLACES = ("host", "device")


def fold_batch_norm(model: nn.Module) -> nn.Module:
    """Those that follow a convolution; DenseNet has others."""
    for parent in list(model.modules()):
        children = list(parent.named_children())
        for (conv_name, conv), (norm_name, norm) in pairwise(children):
            if isinstance(conv, nn.Conv2d) and type(norm) is nn.BatchNorm2d:
                setattr(parent, conv_name, fuse_conv_bn_eval(conv, norm))
                setattr(parent, norm_name, nn.Identity())
    return model


def drop_needless_mask(model: nn.Module) -> nn.Module:
    """In a CUDA graph, transformers 5.17 gives pictures a mask whose strides rule out fused attention."""
    if isinstance(model, OneOutput) and model.model.config._attn_implementation == "sdpa":
        AttentionInterface.register("unmasked", sdpa_attention_forward)  # an unknown name gets no mask
        model.model.set_attn_implementation("unmasked")
    return model


def narrowed(x: torch.Tensor) -> torch.Tensor:
    order = torch.channels_last if x.dim() == 4 else torch.preserve_format
    return x.to(torch.half, memory_format=order) if x.is_floating_point() else x


class Graphed:
    """A model captured in a CUDA graph, with fp32 at both ends as clinfer has."""

    def __init__(self, model: nn.Module, feeds: dict, half: bool, compiled: bool = False) -> None:
        self.model = model  # the graph holds only its weights' addresses
        self.sources = [torch.from_numpy(array) for array in feeds.values()]
        self.inputs = [source.cuda() for source in self.sources]

        def forward(*inputs: torch.Tensor) -> torch.Tensor:
            return model(*(map(narrowed, inputs) if half else inputs)).float()

        run = torch.compile(forward, dynamic=False) if compiled else forward
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            for _ in range(2):
                run(*self.inputs)
        torch.cuda.synchronize()
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.output = run(*self.inputs)
        self.staged = [source.pin_memory() for source in self.sources]
        self.staged_output = self.output.cpu().pin_memory()

    def host(self):
        for target, source in zip(self.inputs, self.sources):
            target.copy_(source)
        self.graph.replay()
        return self.output.cpu().numpy()

    def pinned(self):
        """From the caller's array to one that the caller may keep, through pinned memory."""
        for target, staged, source in zip(self.inputs, self.staged, self.sources):
            target.copy_(staged.copy_(source), non_blocking=True)
        self.graph.replay()
        return self.staged_output.copy_(self.output).clone().numpy()

    def device(self) -> None:
        self.graph.replay()
        torch.cuda.synchronize()


@dataclass
class Row:
    name: str
    batch: int
    precision: str
    device: str
    times: dict[str, tuple[float, float]]  # clinfer's and PyTorch's, by place
    portable: list[float]  # with buffers and with images
    error: float
    limit: float


def prepare(name: str, precision: str, options: argparse.Namespace, turn) -> list:
    """A function for each batch that times it."""
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    half, path = precision == "fp16", zoo.onnx_path(name, "torchscript", options.seeded)
    model = drop_needless_mask(fold_batch_norm(zoo.torch_model(name, options.seeded))).cuda()
    all_feeds = [zoo.inputs(name, min(batch, LARGEST_BATCHES.get(name, batch))) for batch in options.batch]
    references = [
        model(*(torch.from_numpy(x).cuda() for x in feeds.values())).cpu().numpy() for feeds in all_feeds
    ]
    torch.backends.cudnn.benchmark = True
    model = model.half().to(memory_format=torch.channels_last) if half else model
    session = Model(path, "gpu", precision=precision)
    storages = ("buffer", "image") if options.portable and not half else ()
    portable = [Model(path, "gpu", mem, disable="matrix,subgroups,megakernel") for mem in storages]

    def timer(batch: int, feeds: dict, reference):
        with turn:  # cuDNN times its algorithms here
            eager = Graphed(model, feeds, half)
        peers = [eager, Graphed(model, feeds, half, compiled=True)]
        runs = [partial(each.run, None, feeds) for each in (session, *portable)]
        error = max(
            relative_error(run()[0], reference) for run in runs for _ in range(3)
        )  # with megakernels too
        limit = max(1e-2, 2 * relative_error(eager.host(), reference)) if half else 1e-4
        sides = {
            "host": [runs[0], *(side for peer in peers for side in (peer.host, peer.pinned))],
            "device": [launches_alone(session, feeds), *(peer.device for peer in peers)],
        }

        def measure() -> Row:
            medians = {place: median_ms(sides[place], options.seconds) for place in PLACES}
            times = {place: (ours, min(theirs)) for place, (ours, *theirs) in medians.items()}
            others = median_ms(runs[1:], options.seconds)
            return Row(name, batch, precision, session.report()["device"], times, others, error, limit)

        return measure

    return list(map(timer, options.batch, all_feeds, references))


@torch.no_grad()
def compare(name: str, precision: str, options: argparse.Namespace, turn, all_ready) -> list[Row]:
    try:
        timers = prepare(name, precision, options, turn)
    finally:
        all_ready.wait()
    with turn:
        torch.set_num_threads(os.cpu_count())  # which PyTorch's copies on the host use
        rows = [measure() for measure in timers]
    for row in rows:  # the table comes minutes later
        print(row, file=sys.stderr, flush=True)
    return rows


def report(rows: list[Row]) -> None:
    sides = [f"{who}, {place}" for place in PLACES for who in ("clinfer", "PyTorch", "Ratio")]
    print_header(["Model", "Batch", "Precision", *sides, "Error"])
    for row in rows:
        cells = [f"{x:.2f}" for ours, theirs in row.times.values() for x in (ours, theirs, ours / theirs)]
        batch = min(row.batch, LARGEST_BATCHES.get(row.name, row.batch))
        print_row([row.name, batch, row.precision, *cells, f"{row.error:.0e}"])
    print()
    for precision, batch, place in product(PRECISIONS, sorted({row.batch for row in rows}), PLACES):
        times = [row.times[place] for row in rows if (row.precision, row.batch) == (precision, batch)]
        if ratios := [ours / theirs for ours, theirs in times]:
            mean = statistics.geometric_mean(ratios)
            print(f"{precision}, batch {batch}, {place}: geometric mean {mean:.2f}, worst {max(ratios):.2f}")
    if portable := [row for row in rows if row.portable]:
        print_header(["Model", "Batch", "Portable, buffer", "Portable, image"])
        for row in portable:
            print_row([row.name, row.batch, *(f"{ms:.2f}" for ms in row.portable)])
    peer = f"PyTorch {torch.__version__} on {torch.cuda.get_device_name()}"
    print(f"\nclinfer ran on {', '.join({row.device for row in rows})}; {peer}.")


def compare_together(cases: list[tuple[str, str]], options: argparse.Namespace) -> dict[str, Future]:
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(cases), context) as pool:
        shared = options, manager.Lock(), manager.Barrier(len(cases))
        return {" ".join(case): pool.submit(compare, *case, *shared) for case in cases}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    zoo.add_choice_of_models(parser)
    parser.add_argument("--precision", action="append", choices=PRECISIONS, help="repeatable; default: both")
    parser.add_argument("--batch", action="append", type=int, help="repeatable; default: 1 and 32")
    parser.add_argument("--at-once", type=int, default=20, help="how many processes share the GPU")
    parser.add_argument("--seeded", action="store_true", help="random weights; needs no network")
    parser.add_argument("--portable", action="store_true", help="also time fp32 without tensor cores")
    parser.add_argument("--seconds", type=float, default=0.15, help="for each side of each row")
    options = parser.parse_args()
    os.environ |= {
        "TORCHINDUCTOR_FREEZING": "1",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "OMP_NUM_THREADS": "1",
    }
    options.batch, names, futures = options.batch or BATCHES, zoo.chosen_models(options), {}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(zoo.onnx_path, seeded=options.seeded), names))
    cases = [(name, precision) for precision in options.precision or PRECISIONS for name in names]
    for start in range(0, len(cases), options.at_once):
        futures |= compare_together(cases[start : start + options.at_once], options)
    faults = [f"{case}: {future.exception()!r}" for case, future in futures.items() if future.exception()]
    rows = [row for future in futures.values() if not future.exception() for row in future.result()]
    report(rows)
    faults += [
        f"{row.name} {row.batch} {row.precision}: the error is above {row.limit:.0e}"
        for row in rows
        if not row.error <= row.limit
    ]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
