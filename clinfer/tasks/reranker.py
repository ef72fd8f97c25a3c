"""A query and a document in, a score out: a cross-encoder reads both at once."""

from collections.abc import Sequence

from clinfer.errors import ModelError
from clinfer.ir.graph import Graph, Port
from clinfer.tasks.pooling import Head
from clinfer.tasks.text_encoder import Row, TextEncoder


def score_output(graph: Graph) -> Port | None:
    """The output in which a model gives one number for each text, if it does."""
    scores = (x for x in graph.outputs if x.name in ("logits", "score", "scores") and x.shape)
    return next((port for port in scores if port.shape and port.shape[1:] == (1,)), None)


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens each text of a pair keeps. The longer one gives way first, as in transformers."""
    if first > second:
        return _shares(second, first, room)[::-1]
    first = min(first, room // 2) if first + second > room else first
    return first, min(second, room - first)


class Reranker(TextEncoder):
    """Its score is the sigmoid of the model's logit."""

    def _make_head(self) -> Head:
        if not (port := score_output(self._session.outline)):
            raise ModelError("the model is no cross-encoder: it gives no single logit for a text")
        head = Head()
        head.take(port.name)
        head.squash()
        return head

    def rows(self, query: str, documents: Sequence[str]) -> list[Row]:
        frame, (opening, closing) = self._tokenizer.pair_frame, self._tokenizer.frame
        asked, *others = (
            x[len(opening) : len(x) - len(closing)] for x in self._tokenize([query, *documents])
        )
        room = max((self.longest or 1 << 62) - sum(token is not None for token, _ in frame), 0)
        rows = []
        for other in others:
            texts = (
                text[len(text) - kept :] if self._settings.cuts_start else text[:kept]
                for text, kept in zip((asked, other), _shares(len(asked), len(other), room))
            )
            parts = [(next(texts) if token is None else [token], kind) for token, kind in frame]
            tokens = [token for part, _ in parts for token in part]
            types = [kind for part, kind in parts for _ in part]
            rows.append(Row(tokens, len(asked) + len(other) > room, types=types))
        return rows
