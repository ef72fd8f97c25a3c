"""The files of an encoder-decoder export, as optimum names them."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from clinfer.errors import ModelError
from clinfer.files.model_folder import models_in

_ENCODER, _MERGED = "encoder_model", "decoder_model_merged"
_FIRST, _LATER = "decoder_model", "decoder_with_past_model"
_NAME = re.compile(rf"({_ENCODER}|{_MERGED}|{_FIRST}|{_LATER})(.*)\.onnx")  # then a variant, as _quantized


@dataclass(frozen=True)
class Parts:
    """One file may be both decoders: a merged export, or one without a cache."""

    encoder: Path
    first: Path  # the decoder that reads the encoder's output
    later: Path  # the one that goes on from a cache


def _around(named: Path) -> Parts | None:
    """A half that the named file's variant lacks comes from the plain export."""
    if not (parsed := _NAME.fullmatch(named.name)) or not os.path.lexists(named):
        return None

    def existing(stem: str, variant: str) -> Path | None:
        path = named.with_name(f"{stem}{variant}.onnx")
        return path if os.path.lexists(path) else None

    if not (encoder := existing(_ENCODER, parsed[2]) or existing(_ENCODER, "")):
        return None
    for variant in (parsed[2], ""):
        merged, first, later = (existing(stem, variant) for stem in (_MERGED, _FIRST, _LATER))
        if first and later and (not merged or named in (first, later)):
            return Parts(encoder, first, later)
        if whole := merged or first:
            return Parts(encoder, whole, whole)
    raise ModelError(f"{encoder} has neither {_MERGED}.onnx nor {_FIRST}.onnx beside it")


def find_parts(given: Path) -> Parts | None:
    """Of a folder, or of the variant that one of its files belongs to. None for any other kind of model."""
    if not os.path.isdir(given):
        return _around(given)
    found = models_in(given)
    encoders = [path for path in found if path.name.startswith(_ENCODER)]
    decoders = [path for path in found if path.name.startswith(_FIRST)]  # the merged ones too
    if not encoders:
        return None
    variants = {parsed[2]: path for path in reversed(decoders) if (parsed := _NAME.fullmatch(path.name))}
    if "" not in variants and len(variants) > 1:
        listed = [f"{given} holds several variants of the model; name one of them:", *map(str, decoders)]
        raise ModelError("\n  ".join(listed))
    variant = min(variants, default="")
    own = [path for path in encoders if path.stem == _ENCODER + variant]
    return _around(own[0] if own else variants[variant] if variant else encoders[0])
