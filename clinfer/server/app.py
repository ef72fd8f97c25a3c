"""Puts the routes of both protocols behind the gate."""

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from clinfer.server import inference
from clinfer.server.access import Access
from clinfer.server.bodies import json_response
from clinfer.server.gate import Gate
from clinfer.server.metrics import Metrics
from clinfer.server.models import Models, models_of
from clinfer.server.openai import audio, completions, encoders, listing
from clinfer.server.refusals import RefusalError
from clinfer.server.workers import LanguageWorker


async def live(_: Request) -> Response:
    return json_response({"live": True})


async def ready(request: Request) -> Response:
    if models_of(request).device.is_lost:
        raise RefusalError(503, "the device is lost")
    return json_response({"ready": True})


async def metrics(request: Request) -> Response:
    return Response(generate_latest(request.app.state.registry), media_type=CONTENT_TYPE_LATEST)


async def _refuse(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    raise RefusalError(error.status_code, f"{request.method} {request.scope['path']:.200}: {error.detail}")


def make_app(models: Models, access: Access) -> Starlette:
    measures = Metrics(models.readings)
    for worker in (worker for served in models.served.values() for worker in served.workers):
        if isinstance(worker, LanguageWorker):
            worker.on_first_token = measures.first_token.labels(worker.home.name).observe
    routes = [
        *(route for module in (encoders, completions, audio, listing, inference) for route in module.ROUTES),
        Route("/health", ready),
        Route("/v2/health/ready", ready),
        Route("/v2/health/live", live),
        Route("/metrics", metrics),
    ]
    middleware = [Middleware(Gate, access, measures)]
    if access.origins:
        everything = {"allow_methods": ["*"], "allow_headers": ["*"]}
        middleware.insert(0, Middleware(CORSMiddleware, access.origins, **everything))  # type: ignore[arg-type]
    app = Starlette(routes=routes, middleware=middleware, exception_handlers={HTTPException: _refuse})
    app.router.redirect_slashes = False
    app.state.models, app.state.registry = models, measures.registry
    return app
