"""ONNX Runtime's option objects and enumerations.

They keep their own state under `__clinfer__`, so that subclasses own every private name.
"""

import gc
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from clinfer.api.compat import left_out

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "OrtAllocatorType",
    "OrtArenaCfg",
    "OrtMemType",
    "OrtMemoryInfo",
    "RunOptions",
    "SessionOptions",
]

ExecutionOrder = IntEnum("ExecutionOrder", "DEFAULT PRIORITY_BASED MEMORY_EFFICIENT", start=0)
OrtAllocatorType = IntEnum("OrtAllocatorType", "INVALID ORT_DEVICE_ALLOCATOR ORT_ARENA_ALLOCATOR", start=-1)
OrtMemType = IntEnum("OrtMemType", {"CPU_INPUT": -2, "CPU_OUTPUT": -1, "CPU": -1, "DEFAULT": 0})


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class OrtArenaCfg:
    """clinfer plans its memory, and has no arena that grows."""

    def __init__(self, *settings: object) -> None:
        self.settings = settings


@dataclass(frozen=True)
class OrtMemoryInfo:
    name: str
    allocator_type: OrtAllocatorType
    device_id: int
    mem_type: OrtMemType


@dataclass
class Added:
    """What the methods of an options object were given."""

    entries: dict[str, str] = field(default_factory=dict)
    sizes_by_name: dict[str, int] = field(default_factory=dict)
    sizes_by_denotation: dict[str, int] = field(default_factory=dict)
    initializers: dict[str, Any] = field(default_factory=dict)
    has_providers: bool = False
    is_cancelled: bool = False

    def entry(self, key: str) -> str:
        if key not in self.entries:
            raise RuntimeError(f"the options have no entry {key!r}")
        return self.entries[key]


@dataclass(eq=False)
class SessionOptions:
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    __clinfer__: Added = field(default_factory=Added, init=False, repr=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        self.__clinfer__.entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return self.__clinfer__.entry(key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self.__clinfer__.sizes_by_name[name] = int(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self.__clinfer__.sizes_by_denotation[denotation.upper()] = int(size)

    def add_initializer(self, name: str, value: Any) -> None:
        self.__clinfer__.initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[Any]) -> None:
        self.__clinfer__.initializers.update(zip(names, values, strict=True))

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        self.__clinfer__.has_providers = True

    def has_providers(self) -> bool:
        return self.__clinfer__.has_providers

    def set_load_cancellation_flag(self, is_cancelled: bool) -> None:
        self.__clinfer__.is_cancelled = is_cancelled

    register_custom_ops_library = left_out(
        "custom operator libraries", "they are ONNX Runtime's machine code"
    )


@dataclass(eq=False)
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False  # clinfer never does more
    terminate: bool = False
    __clinfer__: Added = field(default_factory=Added, init=False, repr=False)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self.__clinfer__.entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return self.__clinfer__.entry(key)

    add_active_adapter = left_out("LoRA adapters", "feed their weights as inputs")


def is_session_options(value: object) -> bool:
    """Ours or ONNX Runtime's own, which is not imported to find out."""
    return any(kind.__name__ == "SessionOptions" for kind in type(value).__mro__)


def may_hold_initializers(options: object) -> bool:
    """ONNX Runtime's own cannot be asked. But theirs are its OrtValues, which must be kept alive."""
    if isinstance(options, SessionOptions):
        return bool(options.__clinfer__.initializers)
    kind = getattr(sys.modules.get("onnxruntime"), "OrtValue", None) if is_session_options(options) else None
    if kind:
        gc.collect()
    return kind is not None and any(type(x) is kind for x in gc.get_referrers(kind))
