"""The source of the kernel that shows whether tensor cores work."""

from clinfer.schedule.codegen.kernel_builder import kernel_file, shared_header
from clinfer.schedule.codegen.warpgroups import product_functions


def tensor_probe_source(local_bytes: int, warpgroups: bool) -> tuple[str, str]:
    name = f"tensor_probe_{local_bytes}" + "_warpgroups" * warpgroups
    constants = {
        "DEVICE_IS_CPU": 0,
        "LOCAL_BYTES": local_bytes,
        "WARPGROUPS": int(warpgroups),
        "tensor_probe": name,
    }
    text = "".join(f"#define {key} {value}\n" for key, value in constants.items())
    text += shared_header("common") + shared_header("tensor_cores")
    if warpgroups:
        text += shared_header("warpgroups") + product_functions(64, 8, "f16")
    return name, text + kernel_file("tensor_probe")
