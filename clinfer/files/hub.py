"""`hf:OWNER/NAME`: fetches a model from the Hugging Face hub. Only data files are taken, and none is run."""

import json
import mmap
import os
import re
from collections.abc import Collection
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path, PurePosixPath

from clinfer.atomic_file import replacing
from clinfer.errors import ClinferError, DeviceError, ModelError
from clinfer.files.model_folder import read_json, setting

PREFIX = "hf:"
_NAME = re.compile(r"hf:(\w[\w.-]*/[\w.-]+)(?:@(\w[\w.-]*))?(?:/(.*))?", re.ASCII)
_SECONDS_TO_ANSWER = 10
_LISTING_VERSION = 1
_MOST_LISTED = 30  # files in a message
# What clinfer reads beside a model. The numbered folders are sentence-transformers' modules.
_COMPANION = re.compile(
    r"(genai_|generation_|tokenizer_|preprocessor_|processor_|sentence_bert_|\d+_\w+/)?config\.json"
    r"|(tokenizer|special_tokens_map|chat_template|modules|config_sentence_transformers)\.json"
    r"|chat_template\.jinja|\d+_(Dense|LayerNorm)/model\.safetensors"
)
_MARIAN_TOKENIZER = ("source.spm", "target.spm", "vocab.json", "target_vocab.json")
_HALF = re.compile(r"(?:encoder_model|decoder_model_merged|decoder_model|decoder_with_past_model)(.*\.onnx)")
_LOCATION = re.compile(rb"\n\x08location\x12([\x01-\x7f]|[\x80-\xff][\x01-\x7f])")  # a key, then a length


class _Repository:
    """One commit's files: as the hub lists them, or as its cache does when there is no connection."""

    def __init__(self, name: str, revision: str) -> None:
        from huggingface_hub import constants, model_info

        self.name, self._revision = name, revision
        self._cache = Path(constants.HF_HUB_CACHE).expanduser() / f"models--{name.replace('/', '--')}"
        self._failure: ClinferError | None = None
        self._base_model: str | None = None
        try:
            info = model_info(name, revision=revision, timeout=_SECONDS_TO_ANSWER)
        except Exception as error:  # each version has another HTTP library, with errors of its own
            self._failure = self._explained(error)
            self._commit, self.files = self._cached(self._failure)
        else:
            self._commit, self.files = str(info.sha), [file.rfilename for file in info.siblings or ()]
            base = info.card_data.get("base_model") if info.card_data else None
            self._base_model = base[0] if base and isinstance(base, list) else base
        self.folder = self._cache / "snapshots" / self._commit

    def _explained(self, error: Exception) -> ClinferError:
        from huggingface_hub import errors

        name, status = self.name, getattr(getattr(error, "response", None), "status_code", None)
        if isinstance(error, errors.GatedRepoError):
            return ModelError(f"{name} is gated: accept its terms on its page, and run `hf auth login`")
        if isinstance(error, errors.RevisionNotFoundError):
            return ModelError(f"{name} has no branch, tag or commit {self._revision!r}")
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
            return ModelError(f"the hub has no model {name}; for a private one, run `hf auth login`")
        reason = " ".join(str(error.__cause__ or error).split()) or type(error).__name__
        if status in (401, 403):
            return ModelError(f"the hub refuses access to {name}: {reason}")
        return DeviceError(f"{name} is not whole in the hub's cache, and cannot be fetched: {reason}")

    def _listing(self, commit: str) -> Path:
        return self._cache / "clinfer" / f"{commit}.json"

    def _cached(self, failure: ClinferError) -> tuple[str, list[str]]:
        reference = self._cache / "refs" / self._revision
        commit = reference.read_text().strip() if reference.is_file() else self._revision
        snapshot = self._cache / "snapshots" / commit
        if not (held := [p.relative_to(snapshot).as_posix() for p in snapshot.rglob("*") if p.is_file()]):
            raise failure from None
        listing = read_json(self._listing(commit))
        return commit, listing["files"] if listing.get("version") == _LISTING_VERSION else held

    def fetch(self, file: str) -> Path:
        from huggingface_hub import hf_hub_download

        if (path := self.folder / file).is_file():
            return path
        if self._failure:
            raise self._failure
        try:
            # By the branch's name, so that the cache records its commit.
            fetched = hf_hub_download(self.name, file, revision=self._revision)
        except Exception as error:
            raise self._explained(error) from None
        if self._commit not in Path(fetched).parts:
            raise DeviceError(f"{self.name} changed during the download: try again")
        return path

    def remember_files(self) -> None:
        """Or offline, some files would pass for all, and another variant for the usual one."""
        if not self._failure and not (listing := self._listing(self._commit)).exists():
            with suppress(OSError):  # the cache may be read-only
                listing.parent.mkdir(parents=True, exist_ok=True)
                with replacing(listing) as file:
                    file.write(json.dumps({"version": _LISTING_VERSION, "files": self.files}).encode())

    def without(self, place: PurePosixPath) -> ClinferError:
        models = [file for file in self.files if file.endswith(".onnx")][:_MOST_LISTED]
        if self._failure or not models:
            return self._failure or self.without_model()
        return ModelError("\n  ".join([f"{self.name} has no {place}; its ONNX files are:", *models]))

    def without_model(self) -> ClinferError:
        from clinfer.loader.exporting import export_advice, weights_format

        if not (kind := weights_format(self.files)):
            return self._failure or ModelError(f"{self.name} has no ONNX file")
        advice = export_advice(
            self._base_model if kind == "GGUF" else self.name, "modules.json" in self.files
        )
        return ModelError(f"{self.name} has no ONNX file, only weights in {kind}: {advice}")


def _external_data(model: Path) -> set[str]:
    """Found by their key in the file's bytes, which spares each start the import of onnx and a parse."""
    if not model.stat().st_size:
        return set()
    with model.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        spans = [
            (found.end(), sum((byte & 127) << 7 * at for at, byte in enumerate(found[1])))
            for found in _LOCATION.finditer(content)
        ]
        return {content[start : start + length].decode(errors="replace") for start, length in spans}


def _halves(model: PurePosixPath, models: Collection[PurePosixPath]) -> list[PurePosixPath]:
    """The files of one variant of an encoder-decoder export that `model` belongs to, if it does."""
    if not (half := _HALF.fullmatch(model.name)):
        return []
    encoder, merged, first, later = (
        model.with_name(f"{stem}{half[1]}")
        for stem in ("encoder_model", "decoder_model_merged", "decoder_model", "decoder_with_past_model")
    )
    decoders = [merged] if merged in models and model not in (first, later) else [first, later]
    found = [path for path in (encoder, *decoders) if path in models]
    return found if encoder in found and len(found) > 1 else []


def _several(repository: _Repository, models: list[PurePosixPath], prefix: str) -> ModelError:
    names = [f"{prefix}/{path}" for path in models[:_MOST_LISTED]]
    return ModelError("\n  ".join([f"{repository.name} holds several models; name one of them:", *names]))


def _chosen(repository: _Repository, place: PurePosixPath, prefix: str) -> list[PurePosixPath]:
    """The model files that a folder stands for: unquantised, if it has several variants."""
    files = {*map(PurePosixPath, repository.files)}
    models = sorted(path for path in files if path.suffix == ".onnx" and path.is_relative_to(place))
    if not models:
        raise ModelError(f"{prefix}/{place} has no ONNX file") if place.name else repository.without_model()
    if (config := place / "genai_config.json") in files:
        described = read_json(repository.fetch(str(config)))
        names = [setting(described, "model", part, "filename") for part in ("encoder", "decoder")]
        if named := [place / str(name) for name in names if place / str(name) in models]:
            return named
    for folder in (place, place / "onnx"):
        if halves := _halves(folder / "encoder_model.onnx", models):
            return halves
        for name in ("model.onnx", "decoder_model_merged.onnx"):
            if folder / name in models:
                return [folder / name]
    if len(models) == 1 or len(_halves(models[0], models)) == len(models):
        return models
    raise _several(repository, models, prefix)


def _fetch(given: str, *, is_one_file: bool) -> Path:
    """The model's file in the hub's cache, beside its other files; for an encoder-decoder, the folder."""
    if not (parsed := _NAME.fullmatch(given)) or ".." in PurePosixPath(parsed[3] or "").parts:
        raise ModelError(f"{given!r} must be hf:OWNER/NAME, or hf:OWNER/NAME/PATH.onnx")
    if not find_spec("huggingface_hub"):
        raise ClinferError("a name with hf: needs huggingface_hub: pip install 'clinfer[hub]'")
    repository, place = _Repository(parsed[1], parsed[2] or "main"), PurePosixPath(parsed[3] or "")
    prefix = PREFIX + "@".join(filter(None, parsed.group(1, 2)))
    files = {*map(PurePosixPath, repository.files)}
    if place in files and place.suffix != ".onnx":
        has_onnx = any(path.suffix == ".onnx" for path in files)
        raise ModelError(f"{given} is no ONNX file; try {prefix}") if has_onnx else repository.without_model()
    if place.name and not any(path.is_relative_to(place) for path in files):
        raise repository.without(place)
    models = [place] if place in files else _chosen(repository, place, prefix)
    if is_one_file and len(models) > 1:
        raise _several(repository, models, prefix)
    if place in files and not is_one_file:
        models = _halves(place, files) or models
    repository.remember_files()
    folder = models[0].parent
    for home in (folder, folder.parent) if folder.name == "onnx" else (folder,):
        for path in sorted(path for path in files if path.is_relative_to(home)):
            is_marians = path.name in _MARIAN_TOKENIZER and path.with_name("source.spm") in files
            if is_marians or _COMPANION.fullmatch(str(path.relative_to(home))):
                repository.fetch(str(path))
    for model in models:
        for location in sorted(_external_data(repository.fetch(str(model)))):
            if model.parent / location in files:  # the loader explains any other
                repository.fetch(str(model.parent / location))
    return repository.folder / (place if place in files or len(models) > 1 else models[0])


def fetch_model(name: str) -> Path:
    """For a command or session that runs one ONNX file."""
    return _fetch(name, is_one_file=True)


def local_path(given: str | os.PathLike[str]) -> Path:
    """For a task that reads a model's folder. Only a string with the prefix is fetched."""
    is_on_hub = isinstance(given, str) and given.startswith(PREFIX)
    return _fetch(str(given), is_one_file=False) if is_on_hub else Path(given)
