"""What a Whisper export's files say about its sound and its prompt."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clinfer.errors import InputError, ModelError
from clinfer.files.model_folder import beside, read_json, setting
from clinfer.generation.byte_level import spelled_bytes
from clinfer.generation.decode_step import added_node
from clinfer.generation.scorer import Timestamps
from clinfer.generation.settings import Settings
from clinfer.ir.graph import Node, Port

SPECTROGRAM = "LogMel"
_FRAMES_PER_TIMESTAMP = 2
_LEAST_MULTILINGUAL = 51865  # tokens
_NAMES = """
af afrikaans am amharic ar arabic as assamese az azerbaijani ba bashkir be belarusian bg bulgarian bn bengali
bo tibetan br breton bs bosnian ca catalan cs czech cy welsh da danish de german el greek en english
es spanish et estonian eu basque fa persian fi finnish fo faroese fr french gl galician gu gujarati ha hausa
haw hawaiian he hebrew hi hindi hr croatian ht haitian hu hungarian hy armenian id indonesian is icelandic
it italian ja japanese jw javanese ka georgian kk kazakh km khmer kn kannada ko korean la latin
lb luxembourgish ln lingala lo lao lt lithuanian lv latvian mg malagasy mi maori mk macedonian ml malayalam
mn mongolian mr marathi ms malay mt maltese my burmese ne nepali nl dutch nn nynorsk no norwegian oc occitan
pa punjabi pl polish ps pashto pt portuguese ro romanian ru russian sa sanskrit sd sindhi si sinhala
sk slovak sl slovenian sn shona so somali sq albanian sr serbian su sundanese sv swedish sw swahili ta tamil
te telugu tg tajik th thai tk turkmen tl tagalog tr turkish tt tatar uk ukrainian ur urdu uz uzbek
vi vietnamese yi yiddish yo yoruba yue cantonese zh chinese zh mandarin jw jv no nb tl fil
""".split()  # noqa: SIM905
_CODES = dict(zip(_NAMES[1::2], _NAMES[::2]))


def _count(config: dict[str, Any], key: str, usual: int, path: Path) -> int:
    if type(value := config.get(key, usual)) is not int or not 0 < value < 1 << 20:
        raise ModelError(f"{path} gives {key} as {value!r:.80}, which is not a count")
    return value


@dataclass(frozen=True)
class Features:
    """The spectrogram that the encoder takes."""

    port: Port
    rate: int
    length: int  # samples in a frame
    hop: int
    bands: int
    frames: int

    @classmethod
    def of(cls, encoder: Path, inputs: tuple[Port, ...]) -> "Features":
        """The encoder's own shape comes first."""
        config = read_json(path := beside(encoder, "preprocessor_config.json"))
        model = read_json(model_path := beside(encoder, "config.json"))
        kind = model.get("model_type", "whisper")
        if "whisper" not in str(kind):
            raise ModelError(f"{model_path} says that this is a model of the kind {kind!r}, not Whisper")
        if (takes := [port.name for port in inputs]) != ["input_features"]:
            raise ModelError(f"{encoder} is no encoder of Whisper's: it takes {', '.join(takes)}")
        rate, hop = _count(config, "sampling_rate", 16000, path), _count(config, "hop_length", 160, path)
        *_, bands, frames = None, None, *(inputs[0].shape or ())
        if not isinstance(bands, int):
            bands = _count(config, "feature_size", _count(model, "num_mel_bins", 80, model_path), path)
        if not isinstance(frames, int):
            frames = _count(config, "chunk_length", 30, path) * rate // hop
        return cls(inputs[0], rate, _count(config, "n_fft", 400, path), hop, bands, frames)

    @property
    def window(self) -> int:
        """In samples."""
        return self.frames * self.hop

    @property
    def tick(self) -> int:
        """The samples from one timestamp to the next."""
        return _FRAMES_PER_TIMESTAMP * self.hop

    def node(self, samples: str) -> Node:
        form = {"rate": self.rate, "length": self.length, "hop": self.hop, "bands": self.bands}
        return added_node(SPECTROGRAM, [samples], [self.port.name], dtype=str(self.port.dtype), **form)


def _read_tokenizer(path: Path) -> tuple[dict[str, int], dict[int, str]]:
    """The added tokens by their bare names, and the others by id.

    Nothing is encoded, and the library would take a fifth of a short clip's time to prepare for that.
    """
    if not (spec := read_json(path)):
        raise ModelError(f"the tokenizer {path} is missing: copy it from the model that was exported")
    if setting(spec, "decoder", "type") != "ByteLevel":
        raise ModelError(f"the tokenizer {path} is not Whisper's: its tokens are not made of bytes")
    try:
        added = {token["content"][2:-2]: int(token["id"]) for token in spec["added_tokens"]}
        return added, {number: piece for piece, number in spec["model"]["vocab"].items()}
    except (LookupError, TypeError, ValueError, AttributeError):
        raise ModelError(f"the tokenizer {path} is damaged: it lacks its lists of tokens") from None


class Vocabulary:
    """The tokens that steer the decoder, and the bytes of the others."""

    def __init__(self, model: Path, settings: Settings) -> None:
        ids, self._pieces = _read_tokenizer(beside(model, "tokenizer.json"))
        needed = ("startoftranscript", "endoftext", "notimestamps", "translate", "transcribe")
        if lacking := [name for name in needed if name not in ids]:
            raise ModelError(f"the tokenizer beside {model} is not Whisper's: it has no <|{lacking[0]}|>")
        self.start, self.end, untimed, self._translate, self._transcribe = map(ids.__getitem__, needed)
        self.first_timestamp, self.no_speech = untimed + 1, ids.get("nospeech", ids.get("nocaptions"))
        config = read_json(path := beside(model, "config.json"))
        self.longest_text = _count(config, "max_target_positions", 448, path)
        if (is_multilingual := settings.search("is_multilingual")[0]) is None:
            is_multilingual = _count(config, "vocab_size", untimed + 1502, path) >= _LEAST_MULTILINGUAL
        between = range(self.start + 1, self._translate) if is_multilingual else ()
        self.languages = {code: number for code, number in ids.items() if number in between}
        slack, path = settings.search("max_initial_timestamp_index")
        if slack is not None and (type(slack) is not int or slack < 0):
            raise ModelError(
                f"{path} gives max_initial_timestamp_index as {slack!r:.80}, which is not a count"
            )
        self.timestamps = Timestamps(
            3 if self.languages else 1,
            self.end,
            self.first_timestamp,
            min(1 << 20, 1 << 20 if slack is None else slack),
        )
        self._settings = settings

    def spelled(self, tokens: Iterable[int]) -> bytes:
        """In UTF-8. Special tokens and timestamps have no text."""
        return spelled_bytes("".join(self._pieces.get(token, "") for token in tokens if token < self.end))

    def _forced(self) -> list[object]:
        pairs = self._settings.search("forced_decoder_ids")[0]
        return (
            [pair[-1] for pair in pairs if isinstance(pair, list) and pair] if isinstance(pairs, list) else []
        )

    def language(self, given: str | None) -> str | None:
        """The code of a code or an English name, as "de", "pt-BR" or "German". None is for detecting it."""
        if given is None and self.languages:
            forced = (code for code, number in self.languages.items() if number in self._forced())
            given = self._settings.search("language")[0] or next(forced, None)
        name = str(given or "auto").strip("<|> ").lower().replace("_", "-").split("-")[0]
        code = _CODES.get(name, name)
        if not self.languages and code not in ("auto", "en"):
            raise InputError(f"--language {given}: this model knows English only")
        if self.languages and code != "auto" and code not in self.languages:
            raise InputError(
                f"the model knows no language {given!r}, only {', '.join(sorted(self.languages))}"
            )
        return "en" if not self.languages else None if code == "auto" else code

    def translates(self, is_asked: bool) -> bool:
        if is_asked and not self.languages:
            raise InputError("--translate: this model knows English only")
        task = self._settings.search("task")[0]
        return is_asked or (task == "translate" if task else self._translate in self._forced())

    def prompt(self, language: str, translates: bool) -> list[int]:
        if not self.languages:
            return [self.start]
        return [self.start, self.languages[language], self._translate if translates else self._transcribe]
