"""Uncovers the instructions that `warpgroups.cl` hid from NVIDIA's compiler, whose binaries are PTX."""

import re

MARK = "//+sm_90a"
_REGISTERS = re.compile(rb"\b(held_[a-z\d]+_)0\b")  # see `schedule/codegen/warpgroups.py`
_TRAP = re.compile(rb"trap; //-sm_90a (\d+)")


def _untrapped(kernel: bytes) -> bytes:
    """The trap's comment says how many groups should be resident, which belongs before the body."""
    if not (trap := _TRAP.search(kernel)):
        return kernel
    declared = b"".join(b".reg .b32 %s<256>;" % name for name in sorted(set(_REGISTERS.findall(kernel))))
    return _TRAP.sub(b"", kernel).replace(b"\n{", b"\n.minnctapersm %s\n{\n%s" % (trap[1], declared), 1)


def uncovered(ptx: bytes) -> bytes:
    ptx = re.sub(rb"^\.target sm_90\b", b".target sm_90a", ptx, count=1, flags=re.M)
    return b".entry ".join(map(_untrapped, ptx.split(b".entry "))).replace(MARK.encode(), b"")
