"""ONNX Runtime as the peer in `bench`, with its own defaults and its best provider."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clinfer.errors import ClinferError
from clinfer.ir.graph import Port
from clinfer.tools.verify.references import ReferenceFailure, default_references, unzipped

_REMOTE = "AzureExecutionProvider"


@dataclass(frozen=True)
class Rivalry:
    name: str  # with its version
    provider: str
    median_ms: float
    ratio: float  # clinfer's time over the peer's
    agrees: bool
    relative_error: float


class Peer:
    def __init__(
        self, name: str, source: Path | bytes, feeds: Mapping[str, Any], outputs: Sequence[Port]
    ) -> None:
        if name != "onnxruntime":
            raise ClinferError(f"--against takes onnxruntime, not {name!r}")
        if name not in default_references():
            raise ReferenceFailure("onnxruntime is not installed: pip install onnxruntime")
        import onnxruntime  # type: ignore[import-untyped]

        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4
        # Otherwise its threads go on spinning through clinfer's turn.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        providers = [provider for provider in onnxruntime.get_available_providers() if provider != _REMOTE]
        self.name, self.feeds = f"{name} {onnxruntime.__version__}", dict(feeds)
        try:
            self._session = onnxruntime.InferenceSession(source, options, providers)
            self.outputs = unzipped(dict(zip((port.name for port in outputs), self.run())), outputs)
        except Exception as error:  # it has no base class for its failures
            raise ReferenceFailure(f"{name} cannot run the model: {str(error).strip()[:300]}") from None
        self.provider: str = self._session.get_providers()[0]

    def run(self) -> list[Any]:
        return list(self._session.run(None, self.feeds))
