"""Synthesised speech with its script, and whisper-tiny in the formats of clinfer and of its peers."""

import json
import re
import struct
from difflib import SequenceMatcher
from pathlib import Path

import numpy as np
import soundfile
import soxr
from huggingface_hub import hf_hub_download

from benchmarks.programs.inputs import VOICE, WORDS, exported
from benchmarks.zoo import made_once

MODEL, RATE = "openai/whisper-tiny", 16000
# From transformers' names of the weights to those of Whisper's own checkpoints, in this order.
_RENAMINGS = (
    *(("model.", ""), ("layers", "blocks"), ("final_layer_norm", "mlp_ln"), ("_layer_norm", "_ln")),
    *(("self_attn", "attn"), ("encoder_attn", "cross_attn"), ("fc1", "mlp.0"), ("fc2", "mlp.2")),
    *(("q_proj", "query"), ("k_proj", "key"), ("v_proj", "value"), ("out_proj", "out")),
    *(("encoder.layer_norm", "encoder.ln_post"), ("decoder.layer_norm", "decoder.ln")),
    *(("embed_positions.weight", "positional_embedding"), ("embed_tokens", "token_embedding")),
)


def _speak(folder: Path, seconds: int) -> None:
    from piper import PiperVoice, SynthesisConfig

    path, _ = (hf_hub_download("rhasspy/piper-voices", VOICE + suffix) for suffix in ("", ".json"))
    voice, steady = PiperVoice.load(path), SynthesisConfig(noise_scale=0, noise_w_scale=0)
    rng, rate = np.random.default_rng(seconds), voice.config.sample_rate
    pieces, script, length = [], [], 0
    while length < seconds * rate:
        text = "{} {} {}{}{}.".format(*map(rng.choice, WORDS))
        sound = np.concatenate([chunk.audio_float_array for chunk in voice.synthesize(text, steady)])
        script.append({"start": length / rate, "end": (length + len(sound)) / rate, "text": text})
        pieces.append(np.pad(sound, (0, int(rate * rng.choice([0, 0, 0.2, 0.6])))))
        length += len(pieces[-1])
    folder.mkdir()
    soundfile.write(folder / "speech.wav", soxr.resample(0.8 * np.concatenate(pieces), rate, RATE), RATE)
    (folder / "script.json").write_text(json.dumps(script))


def speech(seconds: int) -> tuple[Path, list[dict]]:
    """A WAV file of at least this length, and each sentence with its start and end."""
    folder = made_once(f"speech-{seconds}s", lambda folder: _speak(folder, seconds))
    return folder / "speech.wav", json.loads((folder / "script.json").read_text())


def words(text: str) -> list[str]:
    """Without case, punctuation, or what may be spelled in two ways."""
    return re.findall(
        "[a-z]+", re.sub(r"\b12\b(?![:.]\d)", "twelve", text.lower()).replace("neighbor", "neighbour")
    )


def differences(script: list[dict], text: str) -> list[tuple[list[str], list[str]]]:
    """Each stretch of words that was said, and what was written in its place."""
    said, written = words(" ".join(sentence["text"] for sentence in script)), words(text)
    changes = SequenceMatcher(None, said, written, autojunk=False).get_opcodes()
    return [(said[a:b], written[c:d]) for kind, a, b, c, d in changes if kind != "equal"]


def for_clinfer() -> Path:
    return Path(exported(MODEL, "automatic-speech-recognition-with-past"))


def for_faster_whisper() -> Path:
    def convert(folder: Path) -> None:
        from ctranslate2.converters import TransformersConverter

        TransformersConverter(MODEL, copy_files=["tokenizer.json"]).convert(
            str(folder), quantization="float32"
        )

    return made_once("ctranslate2-whisper-tiny", convert)


def _write_ggml(path: Path) -> None:
    from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration
    from transformers.models.gpt2.tokenization_gpt2 import bytes_to_unicode

    model = WhisperForConditionalGeneration.from_pretrained(MODEL)
    filters = WhisperFeatureExtractor.from_pretrained(MODEL).mel_filters.T.astype("<f4")
    pieces = json.loads(Path(hf_hub_download(MODEL, "vocab.json")).read_text())
    byte_of, config = {letter: byte for byte, letter in bytes_to_unicode().items()}, model.config

    def numbers(*values: int) -> bytes:
        return struct.pack(f"<{len(values)}i", *values)

    with path.open("wb") as file:
        encoder = (
            config.max_source_positions,
            config.d_model,
            config.encoder_attention_heads,
            config.encoder_layers,
        )
        decoder = (
            config.max_target_positions,
            config.d_model,
            config.decoder_attention_heads,
            config.decoder_layers,
        )
        file.write(b"lmgg" + numbers(config.vocab_size, *encoder, *decoder, config.num_mel_bins, 1))
        file.write(numbers(*filters.shape) + filters.tobytes() + numbers(len(pieces)))
        for piece in sorted(pieces, key=pieces.get):
            file.write(numbers(len(piece)) + bytes(map(byte_of.get, piece)))
        for name, tensor in model.model.state_dict().items():
            for old, new in _RENAMINGS:
                name = name.replace(old, new)
            array = tensor.numpy()[:, None] if "conv" in name and "bias" in name else tensor.numpy()
            in_half = tensor.ndim > 1 and "positional" not in name
            file.write(numbers(array.ndim, len(name), in_half, *array.shape[::-1]) + name.encode())
            file.write(array.astype("<f2" if in_half else "<f4").tobytes())


def for_whisper_cpp() -> Path:
    return made_once("ggml-whisper-tiny-fp16.bin", _write_ggml)
