"""Intel's and AMD's GPU compilers, which need no GPU, and what they say of each kernel."""

import hashlib
import json
import re
import shutil
import subprocess
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

from clinfer.plan.device_info import DeviceInfo

_KEPT = Path("build/offline-compilers")
_SPECIAL = re.compile(r"\b(dpas|dp4a|v_wmma|v_mfma|v_dot4|ds_bpermute)")


@dataclass(frozen=True)
class Compiled:
    spills: bool
    waves: int  # for each SIMD; 0 for Intel, whose compiler does not say
    instructions: list[str]  # the special ones in its assembly
    registers: str


def _run(*command: object, folder: str) -> str:
    done = subprocess.run([*map(str, command)], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{(done.stdout + done.stderr)[-2000:]}")
    return done.stderr


def _number(name: str, text: str) -> int:
    return int(found[1]) if (found := re.search(rf"{re.escape(name)}: +(\d+)", text)) else 0


def _for_amd(device: DeviceInfo, folder: str) -> Compiled:
    (libraries,) = Path("/usr/lib/llvm-21").glob("lib/clang/*/amdgcn/bitcode")
    target = ["-target", "amdgcn-amd-amdhsa", f"-mcpu={device.name}", f"--rocm-device-lib-path={libraries}"]
    options = [
        *device.quirks.build_options.decode().split(),
        "-O3",
        "-S",
        "-Rpass-analysis=kernel-resource-usage",
    ]
    remarks = _run("clang-21", *target, *options, "kernel.cl", folder=folder)
    spills = _number("ScratchSize [bytes/lane]", remarks) > 0
    waves, special = (
        _number("Occupancy [waves/SIMD]", remarks),
        _SPECIAL.findall(Path(folder, "kernel.s").read_text()),
    )
    return Compiled(spills, waves, sorted(set(special)), f"{_number('VGPRs', remarks)} VGPRs")


def _for_intel(device: DeviceInfo, folder: str) -> Compiled:
    ocloc = shutil.which("ocloc") or max(Path("/usr/bin").glob("ocloc-*"))
    options = ["-device", device.name, "-options", device.quirks.build_options.decode(), "-output_no_suffix"]
    _run(ocloc, "compile", "-file", "kernel.cl", *options, folder=folder)
    _run(ocloc, "disasm", "-file", "kernel.bin", "-dump", "text", "-device", device.name, folder=folder)
    facts = Path(folder, "text", ".ze_info").read_text()
    special = {x for path in Path(folder, "text").glob("*.asm") for x in _SPECIAL.findall(path.read_text())}
    registers = f"SIMD{_number('simd_size', facts)}, {_number('grf_count', facts)} GRFs"
    return Compiled(_number("spill_size", facts) > 0, 0, sorted(special), registers)


def compiled(device: DeviceInfo, source: str) -> Compiled:
    """Answers are kept, since a thousand kernels take a quarter of an hour."""
    kept = (
        _KEPT / hashlib.sha256(repr((device.name, device.quirks.build_options, source)).encode()).hexdigest()
    )
    if not kept.exists():
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "kernel.cl").write_text(source)
            answer = (_for_intel if device.traits.name == "intel" else _for_amd)(device, folder)
        _KEPT.mkdir(parents=True, exist_ok=True)
        kept.write_text(json.dumps(asdict(answer)))
    return Compiled(**json.loads(kept.read_text()))
