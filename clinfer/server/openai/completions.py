"""/v1/chat/completions and /v1/completions."""

import secrets
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any

import msgspec
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from clinfer.generation.json_schema import Schema
from clinfer.generation.search import Choices, Search
from clinfer.generation.tool_calls import Tools
from clinfer.server import limits
from clinfer.server.bodies import event_response, json_response, parsed
from clinfer.server.gate import visit_of
from clinfer.server.models import admitted
from clinfer.server.openai.choices import ChatChoice, Choice, TextChoice, joined
from clinfer.server.openai.parameters import (
    MOST_CHOICES,
    Chat,
    Completion,
    Generation,
    Message,
    parameters_of,
    texts_or_tokens,
)
from clinfer.server.refusals import RefusalError
from clinfer.server.workers import LanguageWorker
from clinfer.tasks.conversation import Form
from clinfer.tasks.draft import Draft, Piece

_USUAL_COMPLETION = 16  # tokens, as at OpenAI


def _choices(asked: Generation, most: int | None, worker: LanguageWorker) -> Choices:
    top_k = None if asked.top_k is None else max(asked.top_k, 0)
    return Choices(
        temperature=asked.temperature,
        top_k=1 if asked.top_p == 0 else top_k,
        top_p=asked.top_p or None,
        min_p=asked.min_p,
        repetition_penalty=asked.repetition_penalty,
        seed=asked.seed,
        max_tokens=most,
        stop=[*filter(None, [asked.stop] if isinstance(asked.stop, str) else asked.stop)],
        ignored=worker.ignored,
        presence_penalty=asked.presence_penalty,
        frequency_penalty=asked.frequency_penalty,
        biases={int(token): bias for token, bias in asked.logit_bias.items()},
    )


def _schema(asked: Generation) -> Schema | None:
    grammars = asked.response_format, asked.tools if isinstance(asked, Chat) else None
    limits.enforce(limits.SCHEMA, len(msgspec.json.encode(grammars)), "the JSON schema with the tools")
    if not (wanted := asked.response_format) or wanted.type == "text":
        return None
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        raise RefusalError(400, "the type json_schema, and no other, needs json_schema", "response_format")
    return wanted.json_schema.schema if wanted.json_schema else {"type": "object"}


def _tools(asked: Chat) -> Tools | None:
    choice, functions = asked.tool_choice, [msgspec.to_builtins(tool.function) for tool in asked.tools]
    if choice == "none" or (choice == "auto" and not functions):
        return None
    if len({function["name"] for function in functions}) != max(len(functions), 1):
        raise RefusalError(400, "there must be tools to call, each with a name of its own", "tools")
    chosen = None if isinstance(choice, str) else choice.function.name
    return Tools(functions, choice != "auto", chosen, asked.parallel_tool_calls)


def _message(given: Message) -> dict[str, Any]:
    """As chat templates take it."""
    if given.content is None and given.role != "assistant":
        raise RefusalError(400, f"a message with the role {given.role} needs content", "messages")
    text = given.content if isinstance(given.content, str) else "\n".join(x.text for x in given.content or ())
    calls = msgspec.to_builtins(given.tool_calls or [])
    for function in (call["function"] for call in calls):
        function["arguments"] = parsed((function["arguments"] or "{}").encode(), "a tool call's arguments")
    further = {key: getattr(given, key) for key in ("name", "tool_call_id", "reasoning_content")}
    return {
        "role": "system" if given.role == "developer" else given.role,
        "content": text,
        **{key: value for key, value in (further | {"tool_calls": calls}).items() if value},
    }


async def _respond(
    request: Request,
    asked: Generation,
    worker: LanguageWorker,
    drafts: list[Draft],
    choices: Sequence[Choice],
) -> Response:
    prefix, whole, chunk = choices[0].names
    head: dict[str, Any] = {
        "id": f"{prefix}-{secrets.token_hex(12)}",
        "object": chunk if asked.stream else whole,
        "created": int(time.time()),
        "model": worker.home.name,
    }
    answers = worker.submit(drafts, visit_of(request).resources, asked.stream)

    def usage() -> dict[str, int]:
        read = sum(draft.prompt_tokens for draft in drafts[:: asked.n])
        written = sum(len(draft.tokens) for draft in drafts)
        return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}

    async def chunks() -> AsyncIterator[list[dict[str, Any]]]:
        counts = bool(asked.stream_options and asked.stream_options.include_usage)
        start = head | {"usage": None} if counts else head
        async for pieces in answers:
            yield [start | {"choices": [choices[at].spelled(piece, True)]} for at, piece in pieces]
        if counts:
            yield [head | {"choices": [], "usage": usage()}]

    if asked.stream:
        return await event_response(chunks())
    replies: list[list[Piece]] = [[] for _ in drafts]
    async for pieces in answers:
        for at, piece in pieces:
            replies[at].append(piece)
    spelled = [choice.spelled(joined(pieces), False) for choice, pieces in zip(choices, replies)]
    return json_response(head | {"choices": spelled, "usage": usage()})


async def chat(request: Request) -> Response:
    asked = parameters_of(request, Chat)
    worker = admitted(request, asked.model, LanguageWorker, asked.n)
    if asked.top_logprobs and not asked.logprobs:
        raise RefusalError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    form = Form(_schema(asked), _tools(asked), asked.top_logprobs if asked.logprobs else None)
    effort = {"reasoning_effort": asked.reasoning_effort} if asked.reasoning_effort else {}
    conversation, messages = worker.conversation, [*map(_message, asked.messages)]

    def draft(search: Search) -> list[Draft]:
        prompter, variables = conversation.prompter, asked.chat_template_kwargs | effort
        prompt = prompter.of_messages(prompter.with_calls(messages), form.tools, **variables)
        return [conversation.draft(prompt, search, form, turn) for turn in range(asked.n)]

    drafts = await worker.prepared(
        _choices(asked, asked.max_completion_tokens or asked.max_tokens, worker), draft
    )
    bytes_of = worker.bytes_of if asked.logprobs else None
    return await _respond(request, asked, worker, drafts, [ChatChoice(at, bytes_of) for at in range(asked.n)])


async def completions(request: Request) -> Response:
    asked = parameters_of(request, Completion)
    given, texts = texts_or_tokens(asked.prompt, "prompt", MOST_CHOICES // asked.n), list[str]()
    worker = admitted(request, asked.model, LanguageWorker, len(given) * asked.n)
    if asked.best_of not in (None, asked.n):
        raise RefusalError(400, "best_of is supported only if it equals n", "best_of", "unsupported_value")
    if asked.echo and asked.logprobs is not None:
        raise RefusalError(
            400, "a prompt gets no logprobs, so they exclude echo", "echo", "unsupported_value"
        )
    conversation, form = worker.conversation, Form(_schema(asked), None, asked.logprobs)
    if asked.suffix and not all(isinstance(prompt, str) for prompt in given):
        raise RefusalError(400, "suffix needs a prompt that is text", "suffix", "unsupported_value")

    def draft(search: Search) -> list[Draft]:
        prompter = conversation.prompter
        prompts = [
            prompter.of_text(x, asked.suffix) if isinstance(x, str) else prompter.of_tokens(x) for x in given
        ]
        drafts = [conversation.draft(x, search, form, turn) for x in prompts for turn in range(asked.n)]
        texts.extend(x if isinstance(x, str) else conversation.tokenizer.decode(x) for x in given)
        return drafts

    drafts = await worker.prepared(_choices(asked, asked.max_tokens or _USUAL_COMPLETION, worker), draft)
    bytes_of = None if asked.logprobs is None else worker.bytes_of
    choices = [TextChoice(at, bytes_of, texts[at // asked.n], asked.echo) for at in range(len(drafts))]
    return await _respond(request, asked, worker, drafts, choices)


ROUTES = [
    Route("/v1/chat/completions", chat, methods=["POST"]),
    Route("/v1/completions", completions, methods=["POST"]),
]
