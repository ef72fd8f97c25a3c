"""The Open Inference Protocol, with Triton's extensions for binary tensors, configurations and statistics."""

import json
from typing import Annotated, Any

from msgspec import Meta, Struct, field
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from clinfer.errors import InputError
from clinfer.ir.graph import Port
from clinfer.server import limits, tensors
from clinfer.server.bodies import checked, json_response, parsed
from clinfer.server.gate import visit_of
from clinfer.server.models import admitted, models_of
from clinfer.server.refusals import RefusalError
from clinfer.server.workers import TensorWorker
from clinfer.tools.jobs.batching import Arrays
from clinfer.version import __version__

_JSON_LENGTH = "inference-header-content-length"
_VERSION, _PLATFORM = "1", "onnx_onnxv1"
_EXTENSIONS = ["binary_tensor_data", "model_configuration", "statistics"]
_LEAST_BYTES_OF_A_NUMBER = 4  # in JSON, with its comma

Size = Annotated[int, Meta(ge=0, le=1 << 62)]


class _Strict(Struct, forbid_unknown_fields=True):
    pass


class _InputParameters(_Strict):
    binary_data_size: Size | None = None


class _Input(_Strict):
    name: str
    shape: Annotated[list[Size], Meta(max_length=32)]
    datatype: str
    data: list[Any] | None = None
    parameters: _InputParameters | None = None


class _OutputParameters(_Strict):
    binary_data: bool | None = None


class _Output(_Strict):
    name: str
    parameters: _OutputParameters | None = None


class _Parameters(_Strict):
    binary_data_output: bool = False
    priority: int = 0  # neither of these two changes an answer
    timeout: int = 0


class _Inference(_Strict):
    inputs: list[_Input]
    outputs: list[_Output] = field(default_factory=list)
    id: str | None = None
    parameters: _Parameters = field(default_factory=_Parameters)
    model_name: str = ""  # which KServe's client repeats here


def _name(request: Request) -> str:
    name: str = request.path_params["name"]
    return name.removesuffix(f"/versions/{_VERSION}")


def _feeds(inputs: list[_Input], binary: memoryview) -> Arrays:
    feeds = {}
    for given in inputs:
        size = given.parameters.binary_data_size if given.parameters else None
        if given.name in feeds or (size is None) == (given.data is None):
            raise InputError(f"input {given.name!r:.80} must come once, with data or binary_data_size")
        if (size or 0) > len(binary):
            raise InputError(f"the body ends within input {given.name!r:.80}")
        content = binary[:size] if given.data is None else given.data
        feeds[given.name] = tensors.decoded(given.name, given.datatype, given.shape, content)
        binary = binary[size or 0 :]
    if binary:
        raise InputError(f"the body has {len(binary):,} bytes beyond those of its inputs")
    return feeds


def _response(asked: _Inference, worker: TensorWorker, results: Arrays) -> Response:
    outputs, blocks, ports = [], list[bytes](), {port.name: port for port in worker.home.session.outputs}
    for wanted in {x.name: x for x in asked.outputs or map(_Output, ports)}.values():
        is_binary = wanted.parameters.binary_data if wanted.parameters else None
        members = (x for x in results if x.startswith(f"{wanted.name}/") and x not in ports)  # of a sequence
        for name in [wanted.name] if wanted.name in results else members:
            array = results[name]
            output: dict[str, Any] = {
                "name": name,
                "datatype": tensors.datatype_of(array.dtype),
                "shape": array.shape,
            }
            if asked.parameters.binary_data_output if is_binary is None else is_binary:
                blocks.append(tensors.as_bytes(array))
                outputs.append(output | {"parameters": {"binary_data_size": len(blocks[-1])}})
            else:
                subject = f"without binary_data, output {name!r}"
                limits.enforce(limits.JSON, array.size * _LEAST_BYTES_OF_A_NUMBER, subject)
                outputs.append(output | {"data": tensors.as_json(array)})
    about = {"model_name": worker.home.name, "model_version": _VERSION}
    # This library writes NaN and Infinity, as Triton does, where msgspec would write null.
    text = json.dumps(about | ({} if asked.id is None else {"id": asked.id}) | {"outputs": outputs}).encode()
    if not blocks:
        return Response(text, media_type="application/json")
    headers = {_JSON_LENGTH: str(len(text))}
    return Response(b"".join([text, *blocks]), headers=headers, media_type="application/octet-stream")


async def infer(request: Request) -> Response:
    worker, visit = admitted(request, _name(request), TensorWorker), visit_of(request)
    length = request.headers.get(_JSON_LENGTH, str(len(visit.body)))
    if not (length.isascii() and length.isdigit() and len(length) < 20 and int(length) <= len(visit.body)):
        raise InputError("Inference-Header-Content-Length must be the length of the body's JSON")
    asked = checked(parsed(visit.body[: int(length)], "the body's JSON", _loads), _Inference)
    worker.home.session.wanted([output.name for output in asked.outputs])
    sample = worker.batcher.sample(_feeds(asked.inputs, memoryview(visit.body)[int(length) :]))
    asked.inputs.clear()  # whose lists take many times the memory of the arrays
    (results,) = await worker.submit([sample], visit.resources).all()
    return _response(asked, worker, results)


def _loads(text: bytes) -> Any:
    return json.loads(text.decode())  # which takes NaN and Infinity


def _sizes(port: Port) -> list[int]:
    return [size if isinstance(size, int) else -1 for size in ((None,) if port.shape is None else port.shape)]


def _ports(worker: TensorWorker) -> tuple[list[Port], list[Port]]:
    session = worker.home.session
    return [port for port in session.inputs if port.name not in session.optional], list(session.outputs)


async def model_metadata(request: Request) -> Response:
    worker = models_of(request).worker(_name(request), TensorWorker)
    inputs, outputs = (
        [{"name": x.name, "datatype": tensors.datatype_of(x.dtype), "shape": _sizes(x)} for x in ports]
        for ports in _ports(worker)
    )
    about = {"name": worker.home.name, "versions": [_VERSION], "platform": _PLATFORM}
    return json_response(about | {"inputs": inputs, "outputs": outputs})


async def model_config(request: Request) -> Response:
    def described(port: Port) -> dict[str, Any]:
        kind = tensors.datatype_of(port.dtype).replace("BYTES", "STRING")
        return {"name": port.name, "data_type": f"TYPE_{kind}", "dims": _sizes(port)}

    worker = models_of(request).worker(_name(request), TensorWorker)
    inputs, outputs = ([*map(described, ports)] for ports in _ports(worker))
    about = {"name": worker.home.name, "platform": _PLATFORM, "backend": "clinfer", "max_batch_size": 0}
    return json_response(about | {"input": inputs, "output": outputs})


async def model_ready(request: Request) -> Response:
    served = (models := models_of(request)).lookup(_name(request))
    if models.device.is_lost:
        raise RefusalError(503, "the device is lost")
    return json_response({"name": served.name, "ready": True})


async def statistics(request: Request) -> Response:
    models = models_of(request)
    wanted = models.lookup(_name(request)).name if request.path_params else None
    counted = [
        {
            "name": name,
            "version": _VERSION,
            "inference_count": values.get("rows_total", 0),
            "execution_count": values.get("batches_total", 0),
        }
        for name, values in models.readings()
        if wanted in (None, name)
    ]
    return json_response({"model_stats": counted})


async def server_metadata(_: Request) -> Response:
    return json_response({"name": "clinfer", "version": __version__, "extensions": _EXTENSIONS})


async def repository_index(request: Request) -> Response:
    models = models_of(request)
    state = "UNAVAILABLE" if models.device.is_lost else "READY"
    return json_response([{"name": name, "version": _VERSION, "state": state} for name in models.served])


async def change_repository(_: Request) -> Response:
    raise RefusalError(403, "a request cannot load or unload a model: name it when the server starts")


ROUTES = [
    Route("/v2/models/{name:path}/infer", infer, methods=["POST"]),
    Route("/v2/models/{name:path}/ready", model_ready),
    Route("/v2/models/{name:path}/config", model_config),
    Route("/v2/models/{name:path}/stats", statistics),
    Route("/v2/models/stats", statistics),
    Route("/v2/models/{name:path}", model_metadata),
    Route("/v2/repository/index", repository_index, methods=["POST"]),
    Route("/v2/repository/models/{rest:path}", change_repository, methods=["POST"]),
    Route("/v2", server_metadata),
]
