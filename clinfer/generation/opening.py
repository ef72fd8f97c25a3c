"""Opens either kind of model that generates text: a plain decoder, or an encoder with its decoder."""

from pathlib import Path
from typing import Any

from clinfer.engine.model import Model
from clinfer.files.model_folder import find_model
from clinfer.files.model_parts import find_parts
from clinfer.generation.encoder_decoder import EncoderDecoder

LanguageModel = Model | EncoderDecoder


def find_language_model(given: Path) -> Path:
    """One file, from which `open_language_model` finds any others."""
    if (parts := find_parts(given)) is None:
        return find_model(given)
    return parts.later if given.is_dir() else given


def open_language_model(model: Path, **keywords: Any) -> LanguageModel:
    return EncoderDecoder(parts, **keywords) if (parts := find_parts(model)) else Model(model, **keywords)
