"""The functions of the module `onnxruntime`."""

from dataclasses import dataclass

from clinfer.api.compat import PROVIDER, left_out
from clinfer.version import __version__

INTERFACE_VERSION = "1.32.0"  # the folder import_path/onnxruntime-*.dist-info says the same

__all__ = [
    "create_and_register_allocator",
    "create_and_register_allocator_v2",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_build_info",
    "get_device",
    "get_ep_devices",
    "get_version_string",
    "has_collective_ops",
    "preload_dlls",
    "print_debug_info",
    "register_execution_provider_library",
    "set_default_logger_callback",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "set_global_thread_pool_sizes",
    "set_seed",
    "unregister_execution_provider_library",
]


@dataclass
class _Shared:
    """For the sessions that are opened from now on."""

    seed: int | None = None
    threads: int = 0


shared = _Shared()


def set_seed(seed: int) -> None:
    shared.seed = int(seed)


def set_global_thread_pool_sizes(intra_op_num_threads: int = 0, inter_op_num_threads: int = 0) -> None:
    shared.threads = int(intra_op_num_threads)


def get_available_providers() -> list[str]:
    """Programs test for the CPU's before they ask for it."""
    return [PROVIDER, "CPUExecutionProvider"]


get_all_providers = get_available_providers


def get_device() -> str:
    """Where inputs and outputs lie. Programs take "GPU" to mean that CUDA's memory can be bound."""
    return "CPU"


def get_ep_devices() -> list[object]:
    return []


def get_version_string() -> str:
    return INTERFACE_VERSION


def get_build_info() -> str:
    return f"clinfer {__version__}, standing in for ONNX Runtime {INTERFACE_VERSION}"


def print_debug_info() -> None:
    print(f"{get_build_info()}; `clinfer devices` lists the devices")


def has_collective_ops() -> bool:
    return False


def _no_effect(*_: object, **__: object) -> None:
    """clinfer has no telemetry, arenas or CUDA libraries, and speaks through `logging`."""


create_and_register_allocator = create_and_register_allocator_v2 = preload_dlls = _no_effect
disable_telemetry_events = enable_telemetry_events = _no_effect
set_default_logger_callback = set_default_logger_severity = set_default_logger_verbosity = _no_effect
register_execution_provider_library = left_out("provider libraries", "they are ONNX Runtime's machine code")
unregister_execution_provider_library = register_execution_provider_library
