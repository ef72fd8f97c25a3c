"""Other implementations of ONNX, to compare with. Each gives any of the main graph's tensors by name."""

import importlib.util
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from clinfer.errors import ClinferError
from clinfer.ir.graph import Port
from clinfer.loader.model import subgraphs_of
from clinfer.resources import PACKAGE
from clinfer.tools.verify.same_signs import give_same_signs

REFERENCES = ("onnxruntime", "onnx")
_UNPINNED = "/as the reference has it"


class ReferenceFailure(ClinferError):
    """The reference cannot run this model."""


def default_references() -> tuple[str, ...]:
    """Those that are installed, the preferred first."""
    spec = importlib.util.find_spec("onnxruntime")
    is_ours = spec and Path(spec.origin or "").is_relative_to(PACKAGE)  # as under `clinfer exec`
    return REFERENCES if spec and not is_ours else REFERENCES[1:]


def _load(source: Path | bytes, with_weights: bool = False) -> onnx.ModelProto:
    if isinstance(source, bytes):
        return onnx.load_from_string(source)
    return onnx.load(source, load_external_data=with_weights)


def _forbid_rounding(graph: onnx.GraphProto) -> None:
    """`accuracy_level` lets ONNX Runtime round activations to 8 bits, and the error would then be its own."""
    for node in graph.node:
        for attribute in node.attribute:
            if node.op_type == "MatMulNBits" and attribute.name == "accuracy_level":
                attribute.i = 0
        for inner in subgraphs_of(node):
            _forbid_rounding(inner)


def unzipped(outputs: dict[str, Any], ports: Sequence[Port]) -> dict[str, Any]:
    """With a ZipMap's dictionaries as the matrix that clinfer has."""
    for port in (port for port in ports if port.keys and isinstance(outputs.get(port.name), list)):
        outputs[port.name] = np.array([[row[key] for key in port.keys] for row in outputs[port.name]], "f")
    return outputs


def _pin(graph: onnx.GraphProto, pinned: Mapping[str, Any]) -> None:
    """These tensors become inputs, and what the nodes make of them gets another name."""
    for node in graph.node:
        node.output[:] = [name + _UNPINNED if name in pinned else name for name in node.output]
    for name, array in pinned.items():
        graph.input.append(
            onnx.helper.make_tensor_value_info(
                name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape
            )
        )


def _dictionaries(model: onnx.ModelProto, feeds: Mapping[str, Any]) -> dict[str, Any]:
    """The row that clinfer feeds for a map, as ONNX Runtime takes it."""
    found = {}
    for name in (port.name for port in model.graph.input if port.type.HasField("map_type")):
        lists = (node.attribute[0] for node in model.graph.node if name in node.input)
        keys = dict.fromkeys(key for x in lists for key in (*x.ints, *map(bytes.decode, x.strings)))
        found[name] = dict(zip(keys, feeds[name][0].tolist()))
    return found


def _run_onnxruntime(
    source: Path | bytes, feeds: Mapping[str, Any], wanted: Sequence[str], pinned: Mapping[str, Any]
) -> list[Any]:
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    # The operators as the file states them: fused forms of quantised operators round differently.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    model = _load(source)
    if isinstance(source, Path):
        folder = str(source.absolute().parent)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
    _pin(model.graph, pinned)
    give_same_signs(model)
    _forbid_rounding(model.graph)
    outputs = {output.name for output in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in wanted if name not in outputs)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    return list(session.run(list(wanted), dict(feeds) | _dictionaries(model, feeds)))


def _run_onnx(
    source: Path | bytes, feeds: Mapping[str, Any], wanted: Sequence[str], pinned: Mapping[str, Any]
) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    model = _load(source, with_weights=True)
    _pin(model.graph, pinned)
    with np.errstate(all="ignore"):
        return list(ReferenceEvaluator(model).run(list(wanted), dict(feeds)))


def inner_names(source: Path | bytes) -> set[str]:
    """The tensors that the file's main graph names; function bodies and subgraphs keep theirs inside."""
    return {name for node in _load(source).graph.node for name in node.output if name}


def run_reference(
    reference: str,
    source: Path | bytes,
    feeds: Mapping[str, Any],
    wanted: Sequence[str],
    pinned: Mapping[str, Any] | None = None,
) -> dict[str, Any]:
    """The nodes that read a `pinned` tensor get that value, and the result has the reference's own."""
    pinned = pinned or {}
    asked = [name + _UNPINNED if name in pinned else name for name in wanted]
    if reference not in default_references():
        raise ReferenceFailure(f"{reference} is not installed: pip install {reference}")
    run = _run_onnxruntime if reference == "onnxruntime" else _run_onnx
    try:
        return dict(zip(wanted, run(source, {**feeds, **pinned}, asked, pinned))) if wanted else {}
    except Exception as error:  # neither has a base class for its failures
        raise ReferenceFailure(f"{reference} cannot run the model: {str(error).strip()[:300]}") from None
