"""The source of the kernel that shows whether tensor cores work."""

from clinfer.schedule.codegen.kernel_builder import kernel_file, shared_header


def tensor_probe_source(local_bytes: int) -> tuple[str, str]:
    headers = shared_header("common") + shared_header("tensor_cores")
    name = f"tensor_probe_{local_bytes}"
    constants = f"#define DEVICE_IS_CPU 0\n#define LOCAL_BYTES {local_bytes}\n#define tensor_probe {name}\n"
    return name, constants + headers + kernel_file("tensor_probe")
