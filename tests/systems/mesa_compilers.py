"""Mesa's compilers, through Rusticl on GPUs that are not there: drm-shim stands in for their drivers."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tests.support.mesa_devices import MESA_DEVICES
from tests.systems.compiled import Compiled, special_instructions

_ARM64 = Path("build/unstable-arm64").absolute()  # Debian builds Panfrost for Arm alone
# Mesa's caches with only libclc, which is slow to translate. Of a cached kernel it would print nothing.
_SEEDS, _SEEDING = Path("build/mesa-seeds").absolute(), threading.Lock()
_BUILDER = Path(__file__).with_name("rusticl_build.py")


def _most(pattern: str, log: str, default: int | None = None) -> int:
    """Rusticl may compile a kernel twice."""
    if not (found := re.findall(pattern, log, re.MULTILINE)) and default is None:
        raise RuntimeError(f"Mesa's output lacks {pattern!r}:\n{log[-2000:]}")
    return max(map(int, found), default=default)


def _scratch(log: str) -> int:
    return _most(r"^(?:MESA: info: )?scratch: (\d+)", log, 0)


def _commonest_instructions(log: str) -> str:
    """Mali's machine code follows the last block of its intermediate forms."""
    counts = Counter(re.findall(r"^   ([A-Z]\w+)", log[log.rindex("\n} ") :], re.MULTILINE))
    return " ".join(f"{op}:{count}" for op, count in counts.most_common(10))


def _read_panfrost(log: str) -> Compiled:
    spills, scratch = _most(r"(\d+):\d+ spills:fills", log), _scratch(log)
    summary = f"{_most(r'([0-9]+) registers used', log)} registers, {spills} spills, {scratch} B of scratch"
    cycles = {unit: float(count) for count, unit in re.findall(r" ([\d.]+) (fma|cvt|sfu|ls|t),", log)}
    return Compiled(spills + scratch > 0, 0, [], f"{summary}, [{_commonest_instructions(log)}]", cycles)


def _read_freedreno(log: str) -> Compiled:
    private = len(re.findall(r"\b(?:ldp|stp)\.", log))
    full, half, waves, count = (
        _most(rf"(\d+) {x}\b", log) for x in ("full", "half", "max_waves", "non-nops")
    )
    summary = f"{full} full and {half} half vec4 registers, {private} private loads and stores"
    return Compiled(
        private > 0, 0, [], f"{summary}, {_scratch(log)} B of scratch, {waves} waves, {count} instructions"
    )


def _read_asahi(log: str) -> Compiled:
    registers, scratch, threads, count = (
        _most(rf"(\d+) {x},", log) for x in ("gprs", "scratch", "threads", "instrs")
    )
    summary = (
        f"{registers} half registers, {_most(r'([0-9]+):[0-9]+ spills', log)} spills, {scratch} B of scratch"
    )
    return Compiled(scratch > 0, 0, [], f"{summary}, {threads} threads, {count} instructions")


def _read_radeonsi(log: str) -> Compiled:
    registers, scratch, waves, spilled = (
        _most(rf"^{x}: (\d+)", log) for x in ("VGPRS", "Scratch", "Max Waves", "Spilled VGPRs")
    )
    summary = f"{registers} VGPRs, {spilled} spills, {scratch} B of scratch a wave, {waves} waves"
    return Compiled(scratch > 0, 0, special_instructions(log), f"{summary} of {_most(r'CS, W([0-9]+)', log)}")


@dataclass(frozen=True)
class _Driver:
    name: str
    shim: str
    variables: dict[str, str]
    read: Callable[[str], Compiled]

    def command(self) -> list[object]:
        preload = f"LD_PRELOAD=lib{self.shim}_noop_drm_shim.so"
        if self.name == "panfrost":
            return ["qemu-aarch64", "-L", _ARM64, "-E", preload, _ARM64 / "usr/bin/python3", "-IS"]
        return ["env", preload, sys.executable, "-IS"]


_DRIVERS = {
    "mali": _Driver(
        "panfrost",
        "panfrost",
        {"PAN_GPU_ID": "a867", "BIFROST_MESA_DEBUG": "shaderdb,shaders"},
        _read_panfrost,
    ),
    "adreno": _Driver(
        "freedreno", "freedreno", {"FD_GPU_ID": "740", "IR3_SHADER_DEBUG": "cs"}, _read_freedreno
    ),
    "m1": _Driver("asahi", "asahi", {"AGX_MESA_DEBUG": "shaderdb"}, _read_asahi),
    "780m": _Driver(
        "radeonsi", "amdgpu", {"AMDGPU_GPU_ID": "phoenix", "AMD_DEBUG": "cs,stats,asm"}, _read_radeonsi
    ),
}


def compile_all(name: str, sources: Sequence[str]) -> Iterator[tuple[Compiled, str]]:
    """Each with all that the compiler printed. One process builds them: Mali's is slow to start."""
    driver, options = _DRIVERS[name], MESA_DEVICES[name].quirks.build_options.decode()
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{index}.cl") for index in range(len(sources))]
        for path, source in zip(paths, sources):
            path.write_text(source)
        (icd := Path(folder, "rusticl.icd")).write_text("libRusticlOpenCL.so.1")

        def build(cache: Path, *files: Path) -> subprocess.CompletedProcess:
            variables = {
                "RUSTICL_ENABLE": driver.name,
                "OCL_ICD_VENDORS": icd,
                "MESA_SHADER_CACHE_DIR": cache,
            }
            variables |= {"PATH": os.environ["PATH"]} | driver.variables
            command = [*driver.command(), _BUILDER, options, *files]
            return subprocess.run(command, env=variables, capture_output=True, text=True)

        with _SEEDING:
            if not (seed := _SEEDS / name).exists():
                seed.mkdir(parents=True)
                build(seed)
        done = build(shutil.copytree(seed, Path(folder, "cache")), *paths)
        for path in paths:
            printed = path.with_suffix(".cl.log")
            log = printed.read_text(errors="replace") if printed.exists() else done.stderr
            if not re.search(r"^built$", log, re.MULTILINE):
                kernel = re.findall(r"\w+_[0-9a-f]{16}", path.read_text())[:1]
                raise RuntimeError(
                    f"{name} did not build {''.join(kernel)}, status {done.returncode}:\n{log[-2000:]}"
                )
            yield driver.read(log), log
