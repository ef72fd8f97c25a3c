"""Compiles the plans of the built-in models and of a 4-bit decoder for GPUs that are not there.

    python -m tests.systems.vendor_plans [DEVICE...] [--models TEXT...] [--kernels TEXT...] [--verbose]

Each device is planned for twice: as shipped, and as if all its own instructions had won. The decoder
is also planned with rounded activations. A main kernel does at least 2% of its plan's work, counted in
flops. The exit status is 1 if a figure is over its limit.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from benchmarks.decoder_graphs import SHAPES, save_decoder
from benchmarks.timing import print_header, print_row
from clinfer.engine import builtin
from clinfer.engine.planning.supplier import SegmentSupplier
from clinfer.engine.running.runner import Runner
from clinfer.engine.running.values import on_host
from clinfer.generation import decode_step as stepping
from clinfer.generation.decoder import find_decoder
from clinfer.ir.graph import Graph
from clinfer.loader import load_graph
from clinfer.ops.lowering import has_lowering
from clinfer.passes import optimise
from clinfer.plan.capabilities import INSTRUCTIONS
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.options import PRECISIONS, Options
from clinfer.plan.plan import Plan
from clinfer.schedule.scheduler import schedule
from tests.systems.compiled import Compiled
from tests.systems.offline_compilers import ALL_DEVICES, compiled

MOST_SPILLED, MAIN_SHARE, FEWEST_WAVES = 0.02, 0.02, 4
MOST_SKIPPED = 0.01
MOST_OVERHEAD = 3  # of Mali's 4-bit product of one row
ONE_ROW = "4-bit decoder, step"
DECODER_STEPS = {"4-bit decoder, prompt": (128, 200), ONE_ROW: (1, 200), f"{ONE_ROW} at 3,000": (1, 3000)}
ASSEMBLY = {"wmma": "v_wmma", "wmma12": "v_wmma", "mfma": "v_mfma", "dpas8": "dpas", "dpas16": "dpas"}
ASSEMBLY |= {"sdot4": "v_dot4", "sudot4": "v_dot4", "khr_dot": "dp4a", "amd_shuffle": "ds_bpermute"}


@dataclass
class Planning:
    """A target that only plans. Its runs give zeros."""

    device: DeviceInfo
    options: Options
    lacking = ()
    plan = None

    def needs_exact_sizes(self) -> bool:
        return False

    def compile(self, network, tracer) -> "Planning":
        self.made = schedule(optimise(network), self.device, self.options, None, tracer).plan
        return self

    def submit(self, stream, variables, inputs) -> list:
        self.made = self.made.at(variables)
        return [on_host(np.zeros(port.shape, port.dtype)) for port in self.made.outputs]


def _zeros(graph: Graph, first: int) -> dict:
    def shape(port):
        return [
            size if isinstance(size, int) else 128 if axis else first for axis, size in enumerate(port.shape)
        ]

    return {port.name: np.zeros(shape(port), port.dtype) for port in graph.inputs}


def _quantised() -> Graph:
    from tests.support.graphs import Const, single

    pixels, filters = np.zeros((1, 64, 56, 56), np.uint8), np.ones((64, 64, 3, 3), np.int8)
    return load_graph(single("ConvInteger", pixels, Const(filters)).model())


def _decoder_cases() -> Iterator[tuple[str, Graph, dict]]:
    with tempfile.TemporaryDirectory() as folder:
        path = save_decoder(Path(folder, "model.onnx"), replace(SHAPES["135m"], layers=4), "builder", bits=4)
        decoder = find_decoder(graph := load_graph(path, has_lowering))
        graph = stepping.stepping_graph(graph, decoder, decoder.caches)
        for title, (tokens, length) in DECODER_STEPS.items():
            feeds = _zeros(graph, 1) | {decoder.tokens.name: np.zeros((1, tokens), decoder.tokens.dtype)}
            yield title, graph, feeds | {stepping.LENGTH: np.array(length, np.int32)}


def cases(is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, Graph, dict]]:
    for name in builtin.NAMES:
        if batches := {title: n for n in (1, 32) if is_wanted(title := f"{name} at batch {n}")}:
            graph = load_graph(builtin.build(name))
            yield from ((title, graph, _zeros(graph, batch)) for title, batch in batches.items())
    if is_wanted(title := "8-bit convolution"):
        yield title, (graph := _quantised()), _zeros(graph, 1)
    if any(map(is_wanted, DECODER_STEPS)):
        yield from (case for case in _decoder_cases() if is_wanted(case[0]))


def plan_of(graph: Graph, feeds: dict, device: DeviceInfo, options: Options) -> Plan:
    target = Planning(device, options)
    runner = Runner(lambda: graph, graph.inputs, SegmentSupplier(target))
    runner.start(feeds, [port.name for port in graph.outputs], None).outputs()
    assert runner.planned == 1
    return target.made


def shares(plan: Plan) -> Counter[str]:
    """Of each kernel. A layer's flops go to every product among its kernels, or else to every kernel."""
    work = Counter[str]()
    for index, layer in enumerate(plan.layers):
        kernels = {launch.kernel for launch in plan.launches if launch.layer == index}
        for name in {x for x in kernels if x.startswith("gemm") and "join" not in x} or kernels:
            work[name] += layer.flops
    return Counter({name: flops / work.total() for name, flops in work.items()})


def _packed_products(plan: Plan) -> set[str]:
    """A layer's product is its last kernel, unless one joins its sums."""
    last = {x.layer: x.kernel for x in plan.launches if "join" not in x.kernel}
    return {kernel for layer, kernel in last.items() if "MatMulNBits" in plan.layers[layer].ops}


def _holding(texts: list[str]) -> Callable[[str], bool]:
    return lambda name: not texts or any(text in name for text in texts)


def _plans(device: DeviceInfo, models: list, options: argparse.Namespace) -> dict[str, Plan]:
    winners = {INSTRUCTIONS[name][0]: name for name in device.instructions}
    equipped = replace(device, winners=tuple((winners | dict(options.winner)).items()))
    kinds = {"": (device, False), ", own instructions": (equipped, False), ", rounded": (equipped, True)}
    return {
        f"{title}, {precision}{kind}": plan_of(
            graph, feeds, info, Options(precision=precision, round_activations=rounds)
        )
        for (title, graph, feeds), precision, (kind, (info, rounds)) in product(
            models, options.precision, kinds.items()
        )
        if title in DECODER_STEPS or not rounds
    }


def _all_but_the_smallest(work: Counter[str]) -> Iterator[str]:
    left = 1.0
    for kernel, share in work.most_common():
        if left >= MOST_SKIPPED:
            yield kernel
        left -= share


def _instruction_faults(device: DeviceInfo, kernels: dict[str, Compiled], is_whole: bool) -> list[str]:
    wanted = {ASSEMBLY[name] for name in device.instructions if name in ASSEMBLY}
    found = {name for kernel in kernels.values() for name in kernel.instructions}
    matrix = {
        ASSEMBLY[name] for name in device.instructions if name in ASSEMBLY and INSTRUCTIONS[name][0] == "fp16"
    }
    return [f"no kernel holds {name}" for name in wanted - found if is_whole] + [
        f"{name} lacks its matrix instruction"
        for name, kernel in kernels.items()
        if name.startswith(("gemm_matrix", "attention_matrix")) and not matrix <= set(kernel.instructions)
    ]


def check(name: str, models: list, options: argparse.Namespace) -> list[str]:
    plans, is_wanted = _plans(device := ALL_DEVICES[name], models, options), _holding(options.kernels)
    works = {title: shares(plan) for title, plan in plans.items()}
    largest = {x: max(work[x] for work in works.values()) for plan in plans.values() for x in plan.kernels}
    sources = {x: source for plan in plans.values() for x, source in plan.kernels.items()}
    described = {x.kernel: plan.layers[x.layer].kernel for plan in plans.values() for x in plan.launches}
    taken = {x for work in works.values() for x in _all_but_the_smallest(work)} if options.main else sources
    sources = {x: sources[x] for x in sources if is_wanted(x) and x in taken}
    for kernel, source in sources.items() if options.save else ():
        options.save.mkdir(parents=True, exist_ok=True)
        (options.save / f"{kernel}.cl").write_text(source)
    kernels, faults, spills, waves, overheads = compiled(name, sources), [], [], [], []
    for title, work in works.items():
        main = {x: kernels[x] for x in kernels if work[x] >= MAIN_SHARE}
        spills.append(
            spilled := sum(work[x] for x in work if is_wanted(x) and (x not in kernels or kernels[x].spills))
        )
        waves += (own_waves := [x.waves for x in main.values() if x.waves])
        products = _packed_products(plans[title]) if title.startswith(ONE_ROW) else ()
        overheads += (own := [main[x].overhead for x in products if x in main and main[x].cycles])
        faults += [f"{title}: {spilled:.1%} of the work spills or uses scratch"] * (spilled >= MOST_SPILLED)
        faults += [f"{title}: {x} waves" for x in sorted(own_waves)[:1] if x < FEWEST_WAVES]
        faults += [
            f"{title}: {x:.1f} other cycles for each that multiplies"
            for x in sorted(own)[-1:]
            if x > MOST_OVERHEAD
        ]
    if device.platform != "rusticl":
        faults += _instruction_faults(
            device, kernels, not (options.models or options.kernels or options.main)
        )
    found = sorted({x for kernel in kernels.values() for x in kernel.instructions})
    overhead = f"{max(overheads):.1f}" if overheads else ""
    print_row([name, len(kernels), f"{max(spills):.1%}", min(waves, default=""), overhead, ", ".join(found)])
    for kernel in sorted(kernels, key=largest.get, reverse=True):
        if options.verbose or kernels[kernel].spills or 0 < kernels[kernel].waves < FEWEST_WAVES:
            print(
                f"    {largest[kernel]:6.1%} {kernel} ({described.get(kernel)}): {kernels[kernel]}",
                file=sys.stderr,
            )
    return [f"{name}, {fault}" for fault in faults]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "devices", nargs="*", default=list(ALL_DEVICES), metavar="DEVICE", help=" ".join(ALL_DEVICES)
    )
    parser.add_argument("--models", nargs="+", default=[], metavar="TEXT", help="those whose titles hold one")
    parser.add_argument("--kernels", nargs="+", default=[], metavar="TEXT", help="those whose names hold one")
    parser.add_argument(
        "--main", action="store_true", help="count the smallest kernels as spilling, uncompiled"
    )
    parser.add_argument("--precision", nargs="+", choices=PRECISIONS, default=PRECISIONS)
    parser.add_argument("--winner", nargs=2, action="append", default=[], metavar=("CALIBRATION", "NAME"))
    parser.add_argument("--verbose", action="store_true", help="list every kernel, not only those that spill")
    parser.add_argument("--save", type=Path, metavar="FOLDER", help="write the kernels' sources there")
    options = parser.parse_args()
    if unknown := set(options.devices) - set(ALL_DEVICES):
        parser.error(f"no device {min(unknown)!r}")
    if not (models := list(cases(_holding(options.models)))):
        parser.error("no model's title holds that")
    print_header(
        ["Device", "Kernels", "Most work that spills", "Fewest waves", "4-bit overhead", "Instructions"]
    )
    if faults := [fault for name in options.devices for fault in check(name, models, options)]:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
