"""Compiles the plans of the built-in models and of a 4-bit decoder for Intel's and AMD's GPUs.

    python -m tests.systems.vendor_plans [--verbose] [DEVICE...]

Each device is planned for twice: as shipped, and as if all its own instructions had won. A main kernel
does at least 2% of its plan's work, counted in flops. The exit status is 1 if a figure is over its limit.
"""

import argparse
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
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
from clinfer.plan.options import Options
from clinfer.plan.plan import Plan
from clinfer.runtime.process import usable_cores
from clinfer.schedule.scheduler import schedule
from tests.support.vendors import DEVICES
from tests.systems.offline_compilers import compiled

MOST_SPILLED, MAIN_SHARE, FEWEST_WAVES = 0.02, 0.02, 4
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


def cases() -> Iterator[tuple[str, Graph, dict]]:
    for name in builtin.NAMES:
        graph = load_graph(builtin.build(name))
        yield from ((f"{name} at batch {batch}", graph, _zeros(graph, batch)) for batch in (1, 32))
    yield "8-bit convolution", (graph := _quantised()), _zeros(graph, 1)
    with tempfile.TemporaryDirectory() as folder:
        path = save_decoder(Path(folder, "model.onnx"), replace(SHAPES["135m"], layers=4), "builder", bits=4)
        decoder = find_decoder(graph := load_graph(path, has_lowering))
        graph = stepping.stepping_graph(graph, decoder, decoder.caches)
        for tokens in (128, 1):
            feeds = _zeros(graph, 1) | {decoder.tokens.name: np.zeros((1, tokens), decoder.tokens.dtype)}
            yield f"4-bit decoder, {tokens} new", graph, feeds | {stepping.LENGTH: np.array(200, np.int32)}


def plan_of(graph: Graph, feeds: dict, device: DeviceInfo, precision: str) -> Plan:
    target = Planning(device, Options(precision=precision))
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


def check(device: DeviceInfo, models: list, pool: ThreadPoolExecutor, is_verbose: bool) -> list[str]:
    equipped = replace(device, winners=tuple((INSTRUCTIONS[name][0], name) for name in device.instructions))
    plans = {
        f"{title}, {precision}{', own instructions' * (info is equipped)}": plan_of(
            graph, feeds, info, precision
        )
        for (title, graph, feeds), precision, info in product(models, ("fp32", "fp16"), (device, equipped))
    }
    sources = {name: source for plan in plans.values() for name, source in plan.kernels.items()}
    kernels = dict(zip(sources, pool.map(lambda source: compiled(device, source), sources.values())))
    faults, most_spilled, fewest_waves = [], 0.0, 99
    for title, plan in plans.items():
        work = shares(plan)
        spilled = sum(share for name, share in work.items() if kernels[name].spills)
        waves = min(kernels[name].waves for name, share in work.items() if share >= MAIN_SHARE)
        most_spilled, fewest_waves = max(most_spilled, spilled), min(fewest_waves, waves)
        if spilled >= MOST_SPILLED or 0 < waves < FEWEST_WAVES:
            faults.append(f"{device.name}, {title}: {spilled:.1%} of the work spills; {waves} waves")
            described = {x.kernel: plan.layers[x.layer].kernel for x in plan.launches}
            poor = (x for x in work if kernels[x].spills or 0 < kernels[x].waves < FEWEST_WAVES)
            faults += [f"    {described[x]}, {work[x]:.1%}: {kernels[x]}" for x in poor if is_verbose]
    wanted = {ASSEMBLY[name] for name in device.instructions if name in ASSEMBLY}
    found = {name for kernel in kernels.values() for name in kernel.instructions}
    faults += [f"{device.name}: no kernel holds {name}" for name in wanted - found]
    for name in (name for name in kernels if name.startswith("gemm_matrix")):
        if ASSEMBLY[equipped.winner("fp16")] not in kernels[name].instructions:
            faults.append(f"{device.name}: {name} lacks its matrix instruction")
    cells = [len(kernels), f"{most_spilled:.1%}", fewest_waves or "", ", ".join(sorted(wanted & found))]
    print_row([device.name, *cells])
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("devices", nargs="*", default=list(DEVICES), metavar="DEVICE")
    parser.add_argument("--verbose", action="store_true", help="name the kernels at fault")
    options, models = parser.parse_args(), list(cases())
    print_header(["Device", "Kernels", "Most work that spills", "Fewest waves", "Instructions"])
    with ThreadPoolExecutor(usable_cores()) as pool:
        faults = [x for name in options.devices for x in check(DEVICES[name], models, pool, options.verbose)]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
