"""What Intel's, AMD's and Mesa's compilers, which need no GPU, say of a kernel.

    python -m tests.systems.offline_compilers DEVICE FILE.cl... [--assembly]

Each file holds one kernel. `vendor_plans --save` writes those of clinfer.
"""

import argparse
import hashlib
import json
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from clinfer.plan.device_info import DeviceInfo
from clinfer.runtime.process import usable_cores
from tests.support.mesa_devices import MESA_DEVICES
from tests.support.vendors import DEVICES
from tests.systems import mesa_compilers
from tests.systems.compiled import Compiled, special_instructions

ALL_DEVICES = DEVICES | MESA_DEVICES
_KEPT = Path("build/kernel-statistics")
_BATCH = 8


def _run(*command: object, folder: str) -> str:
    done = subprocess.run([*map(str, command)], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stderr


def _number(name: str, text: str) -> int:
    return int(found[1]) if (found := re.search(rf"{re.escape(name)}: +(\d+)", text)) else 0


def _for_amd(device: DeviceInfo, folder: str) -> tuple[Compiled, str]:
    (libraries,) = Path("/usr/lib/llvm-21").glob("lib/clang/*/amdgcn/bitcode")
    target = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={device.name}", f"--rocm-device-lib-path={libraries}"]
    options = [
        *device.quirks.build_options.decode().split(),
        "-O3",
        "-S",
        "-Rpass-analysis=kernel-resource-usage",
    ]
    remarks = _run("clang-21", *target, *options, "kernel.cl", folder=folder)
    scratch = _number("ScratchSize [bytes/lane]", remarks)
    waves, assembly = _number("Occupancy [waves/SIMD]", remarks), Path(folder, "kernel.s").read_text()
    summary = f"{_number('VGPRs', remarks)} VGPRs, {scratch} B of scratch, {waves} waves"
    return Compiled(scratch > 0, waves, special_instructions(assembly), summary), assembly


def _for_intel(device: DeviceInfo, folder: str) -> tuple[Compiled, str]:
    ocloc = shutil.which("ocloc") or max(Path("/usr/bin").glob("ocloc-*"))
    options = ["-device", device.name, "-options", device.quirks.build_options.decode(), "-output_no_suffix"]
    _run(ocloc, "compile", "-file", "kernel.cl", *options, folder=folder)
    _run(ocloc, "disasm", "-file", "kernel.bin", "-dump", "text", "-device", device.name, folder=folder)
    facts = Path(folder, "text", ".ze_info").read_text()
    assembly = "".join(path.read_text() for path in Path(folder, "text").glob("*.asm"))
    spilled = _number("spill_size", facts)
    summary = f"SIMD{_number('simd_size', facts)}, {_number('grf_count', facts)} GRFs, {spilled} B of spills"
    return Compiled(spilled > 0, 0, special_instructions(assembly), summary), assembly


def _compile_all(name: str, sources: Sequence[str]) -> Iterator[tuple[Compiled, str]]:
    if name in MESA_DEVICES:
        yield from mesa_compilers.compile_all(name, sources)
        return
    device = DEVICES[name]
    for source in sources:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cl").write_text(source)
            yield (_for_intel if device.traits.name == "intel" else _for_amd)(device, folder)


def compiled(device: str, kernels: Mapping[str, str]) -> dict[str, Compiled]:
    """Answers are kept by source, since a kernel takes from one to five seconds."""

    def kept(source: str) -> Path:
        key = device, ALL_DEVICES[device].quirks.build_options, source
        return _KEPT / hashlib.sha256(repr(key).encode()).hexdigest()

    def keep(batch: list[str]) -> None:
        for source, (answer, _) in zip(batch, _compile_all(device, batch)):
            kept(source).write_text(json.dumps(asdict(answer)))

    _KEPT.mkdir(parents=True, exist_ok=True)
    new = [source for source in kernels.values() if not kept(source).exists()]
    with ThreadPoolExecutor(usable_cores()) as pool:
        list(pool.map(keep, [new[first : first + _BATCH] for first in range(0, len(new), _BATCH)]))
    return {name: Compiled(**json.loads(kept(source).read_text())) for name, source in kernels.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("device", choices=ALL_DEVICES)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument(
        "--assembly", action="store_true", help="write the compiler's output to FILE.DEVICE.s"
    )
    options = parser.parse_args()
    answers = _compile_all(options.device, [path.read_text() for path in options.files])
    for path, (answer, assembly) in zip(options.files, answers):
        print(f"{path.name}: {answer}")
        if options.assembly:
            path.with_suffix(f".{options.device}.s").write_text(assembly)


if __name__ == "__main__":
    main()
