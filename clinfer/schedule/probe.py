"""The source of the kernel that shows whether tensor cores work."""

from clinfer.schedule.codegen.kernel_builder import kernel_file, shared_header
from clinfer.schedule.matmul_choice import TENSOR_LOCAL_BYTES


def tensor_probe_source() -> tuple[str, str]:
    headers = shared_header("common") + shared_header("tensor_cores")
    constants = f"#define DEVICE_IS_CPU 0\n#define LOCAL_BYTES {TENSOR_LOCAL_BYTES}\n"
    return "tensor_probe", constants + headers + kernel_file("tensor_probe")
