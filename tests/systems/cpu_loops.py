"""Compiles the CPU kernels for NEON and SSE with clang, and counts the spills in the loops that multiply.

    python -m tests.systems.cpu_loops [PROCESSOR...] [--models TEXT...]

Those are the innermost that multiply and store nothing, so that their sums belong in registers. The exit
status is 1 if one spills on NEON; reloads alone are of constants. SSE's spills are only reported, since
an LSTM's four sums fill its registers.
"""

import argparse
import re
import subprocess
import sys
from dataclasses import replace

from benchmarks.timing import print_header, print_row
from clinfer.passes import optimise
from clinfer.passes.separable import join_separable
from clinfer.plan.options import Options
from clinfer.schedule.scheduler import schedule
from tests.support.short_vectors import MODELS, PROCESSORS, sample_of
from tests.support.vendors import DEVICES

TARGETS = {
    "neon": (["-target", "aarch64-linux-gnu", "-mcpu=cortex-a76"], r"\bfm(la|ul)\s+v", r"\bst\w*\s"),
    "sse": (["-target", "x86_64-linux-gnu", "-march=nehalem"], r"\bmulps\b", r"%xmm\d+, [^%\s]*\("),
}
_ANY_CPU = replace(DEVICES["gfx900"], name="", vendor="", compute_units=4, has_fp16=False, instructions=())


def inner_loops(assembly: str) -> list[str]:
    """By the comments with which LLVM starts each block."""
    loops: dict[str, str] = {}
    for block in re.split(r"^(?=\.LBB\d+_\d+:|(?://|#) %bb\.)", assembly, flags=re.MULTILINE):
        if "This Inner Loop Header" in block and (label := re.match(r"\.L(BB\w+)", block)):
            loops[label[1]] = block
        elif (header := re.search(r"in Loop: Header=(BB\w+)", block)) and header[1] in loops:
            loops[header[1]] += block
    return list(loops.values())


def _clang(text: str, *options: str) -> str:
    command = ["clang-21", *options, "-w", "-O3", "-S", "-o", "-", "-"]
    return subprocess.run(command, input=text, stdout=subprocess.PIPE, text=True, check=True).stdout


def main_loops(processor: str, source: str) -> list[tuple[int, int, int]]:
    """The products of each, and its spills and reloads of vectors."""
    target, product, store = TARGETS[processor]
    code = _clang(
        source, "-x", "cl", "-cl-std=CL1.2", "-emit-llvm", "-Xclang", "-disable-llvm-passes", *target
    )
    assembly = _clang(code.replace("spir_kernel ", ""), "-x", "ir", *target)  # no CPU calls in that way
    counts = set()
    for loop in inner_loops(assembly):
        kept = re.sub(r".*byte (Folded )?(Spill|Reload)", "", loop)
        if (products := len(re.findall(product, loop))) and not re.search(store, kept):
            counts.add(
                (
                    products,
                    *(len(re.findall(rf"(16|32)-byte (Folded )?{x}", loop)) for x in ("Spill", "Reload")),
                )
            )
    return sorted(counts, reverse=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("processors", nargs="*", default=list(PROCESSORS), metavar="PROCESSOR")
    parser.add_argument(
        "--models", nargs="+", default=[""], metavar="TEXT", help="those whose names hold one"
    )
    options, faults = parser.parse_args(), []
    print_header(["Processor", "Model", "Kernel", "Products:spills:reloads"])
    for processor in options.processors:
        device = replace(_ANY_CPU, **PROCESSORS[processor])
        for model in (name for name in MODELS if any(text in name for text in options.models)):
            network = join_separable(optimise(sample_of(model).network()), device.cores)
            plan = schedule(network, device, Options(disable=("megakernel",))).plan
            for name, layer in {
                x.kernel: x.layer for x in plan.launches if not x.kernel.startswith("map")
            }.items():
                loops, kernel = main_loops(processor, plan.kernels[name]), plan.layers[layer].kernel
                print_row([processor, model, kernel, ", ".join(":".join(map(str, loop)) for loop in loops)])
                faults += [f"{kernel} spills on NEON"] * (
                    processor == "neon" and any(spills for _, spills, _ in loops)
                )
                faults += [f"{kernel} has no loop of products"] * (name.startswith("gemm") and not loops)
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
