"""One reply of a request, as the two routes for completions spell it."""

import secrets
from collections.abc import Callable, Sequence
from typing import Any

from clinfer.generation.continuation import Drawn
from clinfer.tasks.draft import Piece

_LEAST_LOGPROB = -9999.0  # OpenAI's word for a token that cannot be


def joined(pieces: Sequence[Piece]) -> Piece:
    drawn = [token for piece in pieces for token in piece.drawn]
    return pieces[-1]._replace(text="".join(piece.text for piece in pieces), drawn=drawn)


def _finite(logprob: float | None) -> float:
    return logprob if logprob is not None and logprob > _LEAST_LOGPROB else _LEAST_LOGPROB


class Choice:
    """`bytes_of` spells a token, and is None unless log-probabilities are wanted."""

    names = ("", "", "")  # the start of a response's id, its object, and that of its chunks

    def __init__(self, index: int, bytes_of: Callable[[int], bytes] | None) -> None:
        self._index, self._bytes_of = index, bytes_of

    def _fields(self, piece: Piece, is_streamed: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _logprobs(self, drawn: list[Drawn], bytes_of: Callable[[int], bytes]) -> dict[str, Any]:
        raise NotImplementedError

    def spelled(self, piece: Piece, is_streamed: bool) -> dict[str, Any]:
        reason = None
        if piece.stop_reason:
            is_cut = piece.stop_reason in ("max_tokens", "context")
            reason = "length" if is_cut else "tool_calls" if piece.calls else "stop"
        logprobs = self._logprobs(piece.drawn, self._bytes_of) if self._bytes_of else None
        fields = self._fields(piece, is_streamed)
        return {"index": self._index, **fields, "logprobs": logprobs, "finish_reason": reason}


class ChatChoice(Choice):
    names = ("chatcmpl", "chat.completion", "chat.completion.chunk")
    _has_begun = False

    def _fields(self, piece: Piece, is_streamed: bool) -> dict[str, Any]:
        message: dict[str, Any] = {} if self._has_begun else {"role": "assistant"}
        message["content"] = None if piece.calls and not piece.text.strip() else piece.text
        self._has_begun = True
        if piece.calls:
            # Mistral's templates take no other ids than those of nine letters and digits.
            message["tool_calls"] = [
                {"id": secrets.token_hex(5)[:9], "type": "function", "function": call._asdict()}
                | ({"index": at} if is_streamed else {})
                for at, call in enumerate(piece.calls)
            ]
        return {"delta" if is_streamed else "message": message}

    def _logprobs(self, drawn: list[Drawn], bytes_of: Callable[[int], bytes]) -> dict[str, Any]:
        def entry(token: int, logprob: float | None) -> dict[str, Any]:
            raw = bytes_of(token)
            return {"token": raw.decode(errors="replace"), "logprob": _finite(logprob), "bytes": list(raw)}

        content = [
            entry(x.token, x.logprob) | {"top_logprobs": [entry(*other) for other in x.alternatives]}
            for x in drawn
        ]
        return {"content": content}


class TextChoice(Choice):
    names = ("cmpl", "text_completion", "text_completion")

    def __init__(
        self, index: int, bytes_of: Callable[[int], bytes] | None, prompt: str, echoes: bool
    ) -> None:
        super().__init__(index, bytes_of)
        self._offset, self._unsent = len(prompt), prompt if echoes else ""

    def _fields(self, piece: Piece, is_streamed: bool) -> dict[str, Any]:
        text, self._unsent = self._unsent + piece.text, ""
        return {"text": text}

    def _logprobs(self, drawn: list[Drawn], bytes_of: Callable[[int], bytes]) -> dict[str, Any]:
        def text_of(token: int) -> str:
            try:
                return bytes_of(token).decode()
            except UnicodeDecodeError:
                return "bytes:" + "".join(f"\\x{byte:02x}" for byte in bytes_of(token))

        offsets = []
        for each in drawn:
            offsets.append(self._offset)
            self._offset += sum(byte >> 6 != 2 for byte in bytes_of(each.token))  # which start a character
        return {
            "tokens": [text_of(x.token) for x in drawn],
            "token_logprobs": [_finite(x.logprob) for x in drawn],
            "top_logprobs": [
                {text_of(token): _finite(value) for token, value in (*x.alternatives, (x.token, x.logprob))}
                for x in drawn
            ],
            "text_offset": offsets,
        }
