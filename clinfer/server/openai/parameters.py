"""The parameters of each route. One that is not listed here is refused."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from starlette.requests import Request

from clinfer.server.bodies import Asked, checked, parsed
from clinfer.server.gate import visit_of
from clinfer.server.refusals import RefusalError

MOST_CHOICES = 128  # replies in one request
_WITHOUT_EFFECT = {
    *("metadata", "prediction", "prompt_cache_key", "prompt_cache_retention"),
    *("safety_identifier", "service_tier", "store", "user"),
}

Id = Annotated[int, Meta(ge=0, lt=2**31)]
Count = Annotated[int, Meta(ge=1, lt=2**31)]
Share = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
Alternatives = Annotated[int, Meta(ge=0, le=20)]
Stop = Annotated[str, Meta(max_length=1024)]
Text = Annotated[str, Meta(max_length=1 << 20)]  # for an encoder
Name = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9_.:-]{1,128}\Z")]


class Strict(Struct, forbid_unknown_fields=True, kw_only=True):
    pass


class StreamOptions(Strict, kw_only=True):
    include_usage: bool | None = None
    include_obfuscation: bool | None = None


class JsonSchema(Strict, kw_only=True):
    schema: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    description: str | None = None
    strict: bool | None = None  # it always is


class ResponseFormat(Strict, kw_only=True):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Generation(Strict, kw_only=True):
    model: str | None = None
    max_tokens: Count | None = None
    n: Annotated[int, Meta(ge=1, le=MOST_CHOICES)] = 1
    temperature: Annotated[float, Meta(ge=0, le=2)] | None = None
    top_p: Share | None = None
    seed: Annotated[int, Meta(ge=-(2**63), le=2**63 - 1)] | None = None
    stop: Stop | Annotated[list[Stop], Meta(max_length=64)] = ""
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    logit_bias: Annotated[
        dict[Annotated[str, Meta(pattern=r"\A[0-9]{1,9}\Z")], Annotated[float, Meta(ge=-100, le=100)]],
        Meta(max_length=1024),
    ] = field(default_factory=dict)
    response_format: ResponseFormat | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    # Other servers have these too.
    top_k: Annotated[int, Meta(ge=-1, lt=2**31)] | None = None
    min_p: Share | None = None
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None


class Completion(Generation, kw_only=True):
    prompt: str | list[str | Id | list[Id]]
    logprobs: Alternatives | None = None
    echo: bool = False
    best_of: Count | None = None
    suffix: str = ""


class Part(Struct):
    type: Literal["text"]
    text: str


class CalledFunction(Struct):
    name: Name
    arguments: str


class ToolCall(Struct):
    function: CalledFunction
    id: str = ""
    type: Literal["function"] = "function"


class Message(Struct):
    """Clients send back a reply's own fields, so those that are unknown pass."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[ToolCall], Meta(max_length=128)] | None = None
    tool_call_id: str | None = None
    audio: None = None
    function_call: None = None


class Function(Strict, kw_only=True, omit_defaults=True):
    name: Name
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Strict, kw_only=True):
    type: Literal["function"]
    function: Function


class Chat(Generation, kw_only=True):
    messages: Annotated[list[Message], Meta(min_length=1, max_length=4096)]
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    tools: Annotated[list[Tool], Meta(max_length=256)] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True
    modalities: list[Literal["text"]] = field(default_factory=list)
    reasoning_effort: Name | None = None
    chat_template_kwargs: Annotated[dict[Name, bool], Meta(max_length=16)] = field(default_factory=dict)


class Embedding(Strict, kw_only=True):
    input: Text | list[Text | Id | list[Id]]
    model: str | None = None
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Count | None = None
    truncate: bool = False
    prompt_name: str | None = None


class Document(Strict, kw_only=True):
    text: Text


class Rerank(Strict, kw_only=True):
    query: Text
    documents: Annotated[list[Text | Document], Meta(min_length=1, max_length=2048)]
    model: str | None = None
    top_n: Count | None = None
    return_documents: bool = True
    truncate: bool = False


class Transcription(Strict, kw_only=True):
    model: str | None = None
    language: str | None = None
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    temperature: Share = 0
    stream: bool = False
    granularity: Literal["segment"] = field(default="segment", name="timestamp_granularities[]")
    chunking_strategy: Literal["auto"] = "auto"


def parameters_of(request: Request, kind: type[Asked]) -> Asked:
    fields = parsed(visit_of(request).body, "the body")
    return checked({name: value for name, value in fields.items() if name not in _WITHOUT_EFFECT}, kind)


def texts_or_tokens(given: str | list[Any], param: str, most: int) -> list[str | list[int]]:
    """One text, a list of them, one array of tokens, or a list of those."""
    is_one = isinstance(given, str) or all(isinstance(item, int) for item in given)
    items: list[Any] = [given] if is_one else list(given)
    if len(items) > most:
        raise RefusalError(400, f"{param} has {len(items):,} items, over the limit of {most:,}", param)
    if not all(item and not isinstance(item, int) for item in items):
        raise RefusalError(400, f"{param} must hold texts or arrays of tokens, and none that is empty", param)
    return items
