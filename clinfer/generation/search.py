"""How a reply is chosen and ended: by the folder's settings, as in transformers, and by the options."""

import math
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from clinfer.errors import InputError, ModelError
from clinfer.generation.beams import MOST_BEAMS, Beams
from clinfer.generation.filters import Filters
from clinfer.generation.sampling import Sampling
from clinfer.generation.settings import Settings

_USUAL_TOP_K = 50  # in transformers and in onnxruntime-genai
_LARGEST_FLOAT = 1e38
# The keys that are not applied, each with its values that change nothing. Other keys of the two libraries
# say how the same tokens are computed or returned.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "constraints": ([],),
    "dola_layers": (),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "exponential_decay_length_penalty": (),
    "force_words_ids": ([],),
    "forced_decoder_ids": ([],),
    "guidance_scale": (1,),
    "max_time": (),
    "num_return_sequences": (1,),
    "token_healing": (False,),
    "watermarking_config": (),
}
_NEUTRAL_IN_SAMPLING = {"epsilon_cutoff": (0,), "eta_cutoff": (0,), "top_h": (1,), "typical_p": (1,)}
_NEUTRAL_WITH_BEAMS = {"num_beam_groups": (1,)}


@dataclass(frozen=True)
class Choices:
    """The user's options. The folder supplies what is None or empty."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    ignored: Sequence[str] = ()  # keys of the folder
    beams: int | None = None
    presence_penalty: float = 0.0  # is taken from the logit of each token that the reply has
    frequency_penalty: float = 0.0  # likewise, for each time that it has it
    biases: Mapping[int, float] = field(default_factory=dict)  # are added to tokens' logits

    def __post_init__(self) -> None:
        if (temperature := self.temperature) is not None and not 0 <= temperature < math.inf:
            raise InputError(f"--temperature must be finite and not negative, not {temperature}; 0 is greedy")
        if self.top_k is not None and self.top_k < 0:
            raise InputError(f"--top-k must not be negative, not {self.top_k}; 0 turns it off")
        if self.top_p is not None and not 0 < self.top_p <= 1:
            raise InputError(f"--top-p must be above 0 and at most 1, not {self.top_p}")
        if self.min_p is not None and not _is_share(self.min_p):
            raise InputError(f"--min-p must lie from 0 to 1, not {self.min_p}")
        if (penalty := self.repetition_penalty) is not None and not _is_penalty(penalty):
            raise InputError(
                f"--repetition-penalty must be finite and above 0, not {penalty}; 1 turns it off"
            )
        if self.max_tokens is not None and self.max_tokens < 1:
            raise InputError(f"--max-tokens must be at least 1, not {self.max_tokens}")
        if "" in self.stop:
            raise InputError("--stop must not be empty")
        if self.beams is not None and not 1 <= self.beams <= MOST_BEAMS:
            raise InputError(f"--beams must lie from 1 to {MOST_BEAMS}, not {self.beams}")
        if (self.beams or 1) > 1 and self.shapes_draw and temperature != 0:
            raise InputError(
                "--beams searches for the likeliest text, so it cannot be combined with sampling"
            )

    @property
    def shapes_draw(self) -> bool:
        return any(x is not None for x in (self.temperature, self.top_k, self.top_p, self.min_p))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < _LARGEST_FLOAT


def _is_share(value: Any) -> bool:
    return _is_number(value) and value <= 1


def _is_penalty(value: Any) -> bool:
    return _is_number(value) and value > 1 / _LARGEST_FLOAT


def _is_count(value: Any) -> bool:
    return _is_number(value) and not value % 1


def _is_id(value: Any) -> bool:
    return type(value) is int and 0 <= value < 2**31


def _is_word(value: Any) -> bool:
    return _list_of(_is_id)(value) and len(value) > 0


def _is_bias(value: Any) -> bool:
    if not (isinstance(value, list) and len(value) == 2 and type(value[1]) in (int, float)):
        return False
    return _is_word(value[0]) and (value[1] == -math.inf or _is_number(abs(value[1])))


def _is_text(value: Any) -> bool:
    return isinstance(value, str) and value != ""


def _list_of(is_item: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, list) and all(map(is_item, value))


_COUNT, _SHARE, _IDS = (_is_count, "a count"), (_is_share, "from 0 to 1"), (_list_of(_is_id), "a list of ids")
_FLAG = (lambda value: value in (True, False), "true or false")
_APPLIED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "bad_words_ids": (_list_of(_is_word), "a list of lists of ids"),
    "begin_suppress_tokens": _IDS,
    "do_sample": _FLAG,
    "early_stopping": (lambda value: value in (True, False, "never"), 'true, false or "never"'),
    "encoder_no_repeat_ngram_size": _COUNT,
    "forced_bos_token_id": (_is_id, "an id"),
    "forced_eos_token_id": (lambda value: _is_id(value) or _is_word(value), "an id or a list of them"),
    "length_penalty": (lambda value: type(value) in (int, float) and _is_number(abs(value)), "a number"),
    "max_length": _COUNT,
    "max_new_tokens": _COUNT,
    "min_length": _COUNT,
    "min_new_tokens": _COUNT,
    "min_p": _SHARE,
    "no_repeat_ngram_size": _COUNT,
    "num_beams": (lambda value: _is_count(value) and 1 <= value <= MOST_BEAMS, f"from 1 to {MOST_BEAMS}"),
    "random_seed": (lambda value: type(value) is int, "a whole number"),
    "renormalize_logits": _FLAG,
    "repetition_penalty": (_is_penalty, "a number above 0"),
    "sequence_bias": (_list_of(_is_bias), "a list of pairs of a list of ids and a number"),
    "stop_strings": (lambda value: _is_text(value) or _list_of(_is_text)(value), "a text or a list of them"),
    "suppress_tokens": _IDS,
    "temperature": (_is_number, "a number from 0 up"),
    "top_k": _COUNT,
    "top_p": _SHARE,
}
_KEYS = {*_APPLIED, *_NEUTRAL, *_NEUTRAL_IN_SAMPLING, *_NEUTRAL_WITH_BEAMS, "penalty_alpha"}


class Search:
    """Raises a ModelError for a setting that would change the text, and cannot be applied."""

    def __init__(self, settings: Settings, choices: Choices) -> None:
        if unknown := sorted(set(choices.ignored) - _KEYS):
            raise InputError(f"--ignore takes one of {', '.join(sorted(_KEYS))}; not {unknown[0]!r}")
        self._settings, self.choices = settings, choices
        self._has_encoder = settings.has_encoder
        self.sampling = self._sampling()
        copied = int(self._value("encoder_no_repeat_ngram_size", 0))
        self.sampling = replace(self.sampling, beams=self._beams(), source_ngram_size=copied)
        self.max_new_tokens: int = int(self._value("max_new_tokens", 0, choices.max_tokens))  # 0 is no limit
        self.max_length: int = 0 if self.max_new_tokens else int(self._value("max_length", 0))
        stops = self._value("stop_strings", (), choices.stop or None)
        self.stop_strings: tuple[str, ...] = (stops,) if isinstance(stops, str) else tuple(stops)
        self._refuse_the_rest()

    def _stated(self, key: str) -> Any:
        return None if key in self.choices.ignored else self._settings.search(key)[0]

    def _refusal(self, key: str, reason: str, other_way: str = "") -> ModelError:
        value, path = self._settings.search(key)
        return ModelError(
            f"{path} gives {key} as {value!r:.80}, which {reason}; {other_way}--ignore {key} does without it"
        )

    def _value(self, key: str, default: Any, given: Any = None) -> Any:
        if given is not None:
            return given
        value, (is_valid, wanted) = self._stated(key), _APPLIED[key]
        if value is not None and not is_valid(value):
            raise self._refusal(key, f"is not {wanted}")
        return default if value is None else value

    def _sampling(self) -> Sampling:
        """To give any option of the draw is to ask for sampling."""
        given, filters = self.choices, self._filters()
        seed = self._value("random_seed", -1) if given.seed is None else given.seed
        seed = secrets.randbits(32) if seed < 0 and given.seed is None else seed
        is_sampled = given.shapes_draw or ((given.beams or 1) == 1 and self._value("do_sample", False))
        if not is_sampled or not (temperature := self._value("temperature", 1.0, given.temperature)):
            return Sampling(seed=seed, filters=filters)
        top_k = int(self._value("top_k", _USUAL_TOP_K, given.top_k))
        top_p = self._value("top_p", 1.0, given.top_p) or 1.0  # onnxruntime-genai writes 0 for "off"
        return Sampling(temperature, top_k, top_p, seed, self._value("min_p", 0.0, given.min_p), filters)

    def _beams(self) -> Beams:
        """An option of the draw asks for a single text, whatever the folder says."""
        given = self.choices
        if not self._has_encoder and (given.beams or 1) > 1:
            raise InputError("--beams needs an encoder-decoder model")
        is_single = given.beams is None and (given.shapes_draw or self.sampling.temperature)
        if not self._has_encoder or is_single or (count := self._value("num_beams", 1, given.beams)) == 1:
            return Beams()
        penalty, early = self._value("length_penalty", 1.0), self._value("early_stopping", False)
        renormalizes = bool(self._value("renormalize_logits", False))
        return Beams(int(count), penalty, early if early == "never" else bool(early), renormalizes)

    def _filters(self) -> Filters:
        last, least_new = self._value("forced_eos_token_id", None), self._value("min_new_tokens", None)
        biases = {tuple(tokens): bias for tokens, bias in self._value("sequence_bias", ())}
        biases |= {(n,): bias + biases.get((n,), 0) for n, bias in self.choices.biases.items()}
        return Filters(
            repetition_penalty=self._value("repetition_penalty", 1.0, self.choices.repetition_penalty),
            no_repeat_ngram_size=int(self._value("no_repeat_ngram_size", 0)),
            sequence_bias=biases,
            bad_words_ids=tuple(map(tuple, self._value("bad_words_ids", ()))),
            suppress_tokens=tuple(self._value("suppress_tokens", ())),
            begin_suppress_tokens=tuple(self._value("begin_suppress_tokens", ())),
            min_length=int(self._value("min_length", 0)) if least_new is None else 0,
            min_new_tokens=int(least_new or 0),
            forced_bos_token_id=self._value("forced_bos_token_id", None),
            forced_eos_token_id=min(last) if isinstance(last, list) else last,
        )

    def _refuse_the_rest(self) -> None:
        greedy_spares: dict[str, tuple[Any, ...]] = {}
        given, always = self.choices, dict(_NEUTRAL)
        if self._has_encoder:
            del always["encoder_no_repeat_ngram_size"]
        if self.sampling.beams.count > 1:
            always |= _NEUTRAL_WITH_BEAMS
        elif given.temperature != 0:
            if given.beams is None and not (self._has_encoder and given.shapes_draw):
                greedy_spares["num_beams"] = (1,)
            if self.sampling.temperature:
                greedy_spares |= _NEUTRAL_IN_SAMPLING
            elif self._value("top_k", _USUAL_TOP_K) > 1:
                greedy_spares["penalty_alpha"] = (0,)
        for key, neutral in (always | greedy_spares).items():
            if self._stated(key) not in (None, *neutral):
                other_way = "--temperature 0 decodes greedily, and " if key in greedy_spares else ""
                raise self._refusal(key, "would change the text, and clinfer does not apply it", other_way)
