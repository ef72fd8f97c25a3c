"""/v1/embeddings and /v1/rerank."""

import base64
from typing import Any

import numpy as np
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from clinfer.ir.tensor import Array
from clinfer.server.bodies import json_response
from clinfer.server.gate import visit_of
from clinfer.server.models import admitted
from clinfer.server.openai.parameters import Embedding, Rerank, parameters_of, texts_or_tokens
from clinfer.server.refusals import RefusalError
from clinfer.server.workers import EmbeddingWorker, RerankWorker, Texts
from clinfer.tasks.embedder import shortened
from clinfer.tasks.text_encoder import Row

_MOST_INPUTS = 2048


async def _computed(request: Request, worker: EmbeddingWorker | RerankWorker, texts: Texts) -> Array:
    (rows,) = await worker.submit([texts], visit_of(request).resources).all()
    if not np.isfinite(rows).all():
        raise RefusalError(400, "the model gives NaN or infinity for this input")
    return rows


def _about(name: str, texts: Texts) -> dict[str, Any]:
    tokens = texts.tokens
    return {"object": "list", "model": name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


async def embeddings(request: Request) -> Response:
    asked = parameters_of(request, Embedding)
    worker = admitted(request, asked.model, EmbeddingWorker)
    inputs, embedder = texts_or_tokens(asked.input, "input", _MOST_INPUTS), worker.encoder

    def rows() -> list[Row]:
        made = iter(embedder.rows([x for x in inputs if isinstance(x, str)], asked.prompt_name))
        return [next(made) if isinstance(x, str) else embedder.row_of(x) for x in inputs]

    vectors = await _computed(request, worker, texts := Texts(rows, asked.truncate))
    if asked.dimensions:
        vectors = shortened(vectors, asked.dimensions)
    if asked.encoding_format == "base64":
        spelled = [base64.b64encode(vector.astype("<f4").tobytes()).decode() for vector in vectors]
    else:
        spelled = vectors.tolist()
    data = [{"object": "embedding", "index": at, "embedding": vector} for at, vector in enumerate(spelled)]
    return json_response(_about(worker.home.name, texts) | {"data": data})


async def rerank(request: Request) -> Response:
    asked = parameters_of(request, Rerank)
    worker = admitted(request, asked.model, RerankWorker)
    documents = [x if isinstance(x, str) else x.text for x in asked.documents]
    texts = Texts(lambda: worker.encoder.rows(asked.query, documents), asked.truncate)
    scores = (await _computed(request, worker, texts))[:, 0].tolist()
    results = [
        {"index": at, "relevance_score": scores[at]}
        | ({"document": {"text": documents[at]}} if asked.return_documents else {})
        for at in sorted(range(len(scores)), key=lambda at: -scores[at])[: asked.top_n]
    ]
    return json_response(_about(worker.home.name, texts) | {"results": results})


ROUTES = [
    Route("/v1/embeddings", embeddings, methods=["POST"]),
    Route("/v1/rerank", rerank, methods=["POST"]),
]
