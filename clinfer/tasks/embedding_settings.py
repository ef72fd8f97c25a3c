"""What a folder's sentence-transformers files say about turning a text into a vector."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clinfer.errors import InputError, ModelError, UnsupportedError
from clinfer.files.model_folder import beside, read_json, read_json_value, setting

# Each way to pool, with its key in the files of earlier versions. Several are joined in this order.
POOLINGS = {
    "cls": "cls_token",
    "max": "max_tokens",
    "mean": "mean_tokens",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean": "weightedmean_tokens",
    "lasttoken": "lasttoken",
}
_NO_LENGTH = 10**9  # transformers writes a huge number for "not known"
# These count positions from just after the padding's id.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet", "longformer")


@dataclass(frozen=True)
class Module:
    """A step after the encoder."""

    kind: str  # its class's name. Nothing is imported by it.
    folder: Path
    config: dict[str, Any]


class EmbeddingSettings:
    """Each of the files may be missing."""

    def __init__(self, model: Path) -> None:
        self._model = model
        self.modules = self._modules()
        self._encoder, self._whole, self._tokenizer, self._config = (
            read_json(beside(model, f"{name}.json"))
            for name in ("sentence_bert_config", "config_sentence_transformers", "tokenizer_config", "config")
        )
        self._pooling = next((x for x in self.modules or () if x.kind == "Pooling"), None)
        if (kind := self._whole.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
            raise UnsupportedError(
                f"the folder of {model} is of a {kind}, which gives no dense vector for a text"
            )
        self.lowers_case = bool(self._encoder.get("do_lower_case"))
        self.cuts_start = self._tokenizer.get("truncation_side") == "left"
        self.pools_prompt = not self._pooling or self._pooling.config.get("include_prompt", True)
        self.width = self._count(self._whole, "truncate_dim")  # of the part of a vector that is kept

    def _modules(self) -> list[Module] | None:
        path = beside(self._model, "modules.json")
        if (listed := read_json_value(path, None)) is None:
            pooling = beside(self._model, "1_Pooling")
            config = read_json(pooling / "config.json")
            return [Module("Pooling", pooling, config)] if config else None
        entries = [(setting(x, "type"), setting(x, "path")) for x in listed] if type(listed) is list else []
        if not entries or not all(isinstance(part, str) for entry in entries for part in entry):
            raise ModelError(f"{path} is damaged: it must list modules, each with a type and a path")
        modules = []
        for kind, name in entries[1:]:  # the first is the ONNX model
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise ModelError(f"{path} names the module {name!r}, which is not in its folder")
            folder = path.parent / name
            modules.append(Module(kind.rpartition(".")[2], folder, read_json(folder / "config.json")))
        return modules

    def _count(self, config: dict[str, Any], key: str) -> int | None:
        if (value := config.get(key)) is None or value == -1:
            return None
        if type(value) not in (int, float) or not value >= 1:
            raise ModelError(f"the folder of {self._model} gives {key} as {value!r}, which is not a count")
        return int(value) if value < _NO_LENGTH else None

    @property
    def longest_text(self) -> int | None:
        """In tokens."""
        positions = self._count(self._config, "max_position_embeddings")
        if positions and self._config.get("model_type") in _OFFSET_POSITIONS:
            positions -= 2
        stated = self._count(self._encoder, "max_seq_length")
        return stated or min(
            filter(None, [self._count(self._tokenizer, "model_max_length"), positions]), default=None
        )

    @property
    def poolings(self) -> tuple[str, ...]:
        """Empty if the folder does not say."""
        if not self._pooling:
            return ()
        config, path = self._pooling.config, self._pooling.folder / "config.json"
        if not config:
            raise ModelError(f"{path} is missing: copy it from the original model, or give --pooling")
        stated = config.get("pooling_mode") or [
            m for m, key in POOLINGS.items() if config.get(f"pooling_mode_{key}")
        ]
        modes = tuple(stated) if isinstance(stated, list) else (stated,)
        if unknown := [mode for mode in modes if str(mode) not in POOLINGS]:
            raise UnsupportedError(f"{path} asks for the pooling {unknown[0]!r}, which clinfer lacks")
        return modes or ("mean",)

    def prompt(self, name: str | None) -> str:
        """What goes before each text. With no name, the folder's default."""
        if (name := name or self._whole.get("default_prompt_name")) is None:
            return ""
        prompts = self._whole.get("prompts")
        if not isinstance(prompt := setting(prompts, str(name)), str):
            known = ", ".join(prompts) if isinstance(prompts, dict) and prompts else "none"
            raise InputError(f"the model's folder has no prompt {name!r}; it has {known}")
        return prompt
