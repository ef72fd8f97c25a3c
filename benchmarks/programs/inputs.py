"""Fetches the models, and makes other pages, sentences and speech for each seed."""

import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageDraw, ImageFont

from benchmarks.zoo import made_once

VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
ENCODER_FILES = "onnx/model.onnx config.json tokenizer.json tokenizer_config.json special_tokens_map.json"
WORDS = (
    (
        "The old captain",
        "A young teacher",
        "My neighbour",
        "Every farmer in the valley",
        "Nobody",
        "The museum",
    ),
    ("opened", "painted", "never found", "quietly repaired", "wanted to sell", "wrote a letter about"),
    ("the green door", "a small wooden boat", "twelve broken clocks", "the bridge", "an empty garden"),
    ("", " before breakfast", " after the long winter", " while the children were asleep", " in the rain"),
    ("", "", ", and then walked home", ", although the road to the station was closed"),
)


def exported(name: str, task: str) -> str:
    command = [sys.executable, "-m", "optimum.exporters.onnx", "--model", name, "--task", task]
    return str(made_once(f"optimum-{Path(name).name}", lambda x: subprocess.run([*command, x], check=True)))


@cache
def models() -> dict[str, str]:
    voice, _ = (hf_hub_download("rhasspy/piper-voices", VOICE + suffix) for suffix in ("", ".json"))
    *_, config = (hf_hub_download("Xenova/all-MiniLM-L6-v2", name) for name in ENCODER_FILES.split())
    return {
        "voice": voice,
        "encoder": str(Path(config).parent),
        "whisper": exported("openai/whisper-tiny", "automatic-speech-recognition-with-past"),
        "decoder": exported("HuggingFaceTB/SmolLM2-135M-Instruct", "text-generation-with-past"),
    }


def _page(path: Path, lines: list[str], rng: np.random.Generator) -> str:
    page = Image.new("RGB", (int(rng.integers(900, 1300)), int(rng.integers(700, 1100))), "white")
    for index, line in enumerate(lines):
        font = ImageFont.load_default(int(rng.integers(20, 30)))
        ImageDraw.Draw(page).text((40, 30 + 52 * index), line[:70], "black", font)
    page.save(path)
    return str(path)


def _speech(path: Path, text: str) -> str:
    from piper import PiperVoice

    chunks = list(PiperVoice.load(models()["voice"]).synthesize(text))
    sound = np.concatenate([chunk.audio_float_array for chunk in chunks])
    np.save(
        path, np.interp(np.arange(0, len(sound), chunks[0].sample_rate / 16000), range(len(sound)), sound)
    )
    return str(path)


def make_inputs(folder: Path, seed: int, pages: int = 3) -> dict:
    rng = np.random.default_rng(seed)
    sentences = ["{} {} {}{}{}.".format(*map(rng.choice, WORDS)) for _ in range(500)]
    return models() | {
        "sentences": sentences,
        "pages": [_page(folder / f"{seed}-{n}.png", sentences[12 * n :][:12], rng) for n in range(pages)],
        "sounds": [_speech(folder / f"{seed}-{n}.npy", " ".join(sentences[3 * n :][:3])) for n in range(2)],
    }
