"""clinfer as an `onnx.backend.base.Backend`. Keyword arguments go to `InferenceSession`."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from clinfer.api.session import InferenceSession
from clinfer.errors import ClinferError, InputError, ModelError
from clinfer.loader import LATEST_OPSET, load_graph
from clinfer.ops.lowering import has_lowering, unsupported
from clinfer.runtime.devices import choose_device

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# onnx knows only these two names. CPU is its default, and so stands for clinfer's default device.
_DEVICES = {"CPU": None, "CUDA": "gpu"}


class BackendRep(base.BackendRep):
    def __init__(self, session: InferenceSession) -> None:
        self.session = session
        self._outputs = base.namedtupledict("Outputs", [output.name for output in session.get_outputs()])

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` are by name, or in the model's order. The outputs can be indexed in both ways."""
        if kwargs:
            raise ClinferError(f"run takes no option {min(kwargs)!r}")
        if not isinstance(inputs, Mapping):
            given = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            names = [port.name for port in self.session.get_inputs()]
            if len(given) > len(names):
                raise InputError(f"{len(given)} inputs were given, and the model takes {names}")
            inputs = dict(zip(names, given))
        return self._outputs(*self.session.run(None, inputs))


class Backend(base.Backend):
    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            return not unsupported(load_graph(model.SerializeToString(), has_lowering))
        except ModelError:
            return False

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """`device` may also be anything that `--device` takes."""
        options = {name: value for name, value in kwargs.items() if name not in ("rtol", "atol")}
        return BackendRep(
            InferenceSession(model.SerializeToString(), _DEVICES.get(device, device), **options)
        )

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """`inputs` are by name, or one for each input that the node does not omit."""
        feeds = inputs if isinstance(inputs, Mapping) else dict(zip(filter(None, node.input), inputs))
        graph = helper.make_graph(
            [node],
            node.op_type,
            [helper.make_empty_tensor_value_info(name) for name in feeds],
            [helper.make_empty_tensor_value_info(name) for name in node.output if name],
        )
        version = kwargs.pop(
            "opset_version", 1 if node.domain else min(onnx.defs.onnx_opset_version(), LATEST_OPSET)
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid(node.domain, version)])
        return cls.prepare(model, device, **kwargs).run(feeds)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            choose_device(_DEVICES.get(device, device))
        except ClinferError:
            return False
        return True


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
