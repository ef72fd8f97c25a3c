"""Guesses that a reply goes on as the text did where its last tokens stood before.

One step checks a whole guess. It draws a token at each place just as a step of its own would, and keeps those
up to the first that differs, so guesses change no reply. No clock has a say, which keeps seeded runs alike.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from clinfer.generation.decoder import Decoder, scales_rows_together
from clinfer.generation.length_switches import LengthSwitches
from clinfer.ir.graph import Graph
from clinfer.plan.options import SessionConfig

LONGEST_GUESS = 15
_LONGEST_MATCH, _MOST_PLACES = 32, 8
_USUAL_DOUBT = 3  # after a match of so many tokens, the next one is right half the time
_LEAST_GAIN = 1.15


def can_check_guesses(graph: Graph, decoder: Decoder, switches: LengthSwitches) -> bool:
    """A state of fixed size could not go back to the last token that was right."""
    shape = next(port.shape for port in graph.outputs if port.name == decoder.logits)
    has_every_logit = not decoder.takes_one_token and (shape is None or (len(shape) == 3 and shape[1] != 1))
    can_go_back = all(cache.axis is not None for cache in decoder.caches)
    return has_every_logit and can_go_back and not (switches.is_gradual or scales_rows_together(graph))


@dataclass(frozen=True)
class GuessCosts:
    """In steps of one token."""

    step: float
    token: float
    fills: bool  # whether a guess is padded to the longest, so that one plan serves
    pause: int  # tokens between looks while there is nothing to guess, since each makes the host wait

    @classmethod
    def of(cls, graph: Graph, config: SessionConfig, is_cpu: bool) -> "GuessCosts":
        """Further rows cost least where reading the weights is most of a step."""
        if not is_cpu:
            return cls(4.0, 0.0, True, 32)
        if any(
            node.op in ("MatMulNBits", "MatMulBnb4", "QMoE", "MoE", "DequantizeLinear")
            for node in graph.nodes
        ):
            return cls(1.2, 0.2 if config.round_activations else 0.35, False, 4)
        return cls(1.1, 0.1, False, 2)


class Guesser:
    """For one text, which only grows."""

    def __init__(self, text: Sequence[int], costs: GuessCosts) -> None:
        self._text, self._costs = text, costs
        self._ends: dict[tuple[int, int], list[int]] = {}  # where each pair of tokens has ended
        self._indexed, self._doubt = 2, _USUAL_DOUBT
        self.next_look = 0  # a length of the text

    def _match(self, end: int) -> int:
        text, most = self._text, min(_LONGEST_MATCH, end)
        return next((back for back in range(2, most) if text[end - 1 - back] != text[-1 - back]), most)

    def guess(self, most: int) -> list[int]:
        """As many tokens as promise the best rate, which is often none."""
        text, costs = self._text, self._costs
        if len(text) < max(self.next_look, 2):
            return []
        self.next_look = len(text) + costs.pause
        for end in range(self._indexed, len(text)):
            self._ends.setdefault((text[end - 2], text[end - 1]), []).append(end)
        self._indexed = len(text)
        ends = self._ends.get((text[-2], text[-1]), [])[-_MOST_PLACES:]
        match, end = max(((self._match(end), end) for end in ends), default=(0, 0))
        best, count, chance, expected = _LEAST_GAIN, 0, 1.0, 1.0
        for length in range(1, min(most, LONGEST_GUESS) + 1 if match else 0):
            chance *= (match + length - 1) / (match + length - 1 + self._doubt)
            expected += chance
            if (gain := expected / (costs.step + length * costs.token)) > best:
                best, count = gain, length
        if count and costs.fills:
            count = LONGEST_GUESS * (most >= LONGEST_GUESS)
        return [text[end + at % (len(text) - end)] for at in range(count)]

    def learn(self, guessed: int, gained: int) -> None:
        """A step that checked so many tokens has added `gained`."""
        has_paid = gained >= self._costs.step + guessed * self._costs.token
        self._doubt = max(self._doubt - 1, 1) if has_paid else self._doubt + 1 + self._doubt // 4
        self.next_look = 0 if has_paid else len(self._text) + self._costs.pause
