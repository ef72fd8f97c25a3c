"""/v1/models."""

import time
from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from clinfer.server.bodies import json_response
from clinfer.server.models import Served, models_of

_STARTED = int(time.time())


def _card(served: Served) -> dict[str, Any]:
    return {"id": served.name, "object": "model", "created": _STARTED, "owned_by": "clinfer"}


async def models(request: Request) -> Response:
    return json_response({"object": "list", "data": [*map(_card, models_of(request).served.values())]})


async def model(request: Request) -> Response:
    return json_response(_card(models_of(request).lookup(request.path_params["name"])))


ROUTES = [Route("/v1/models", models), Route("/v1/models/{name:path}", model)]
