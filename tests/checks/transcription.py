"""whisper-tiny gives transformers' words, loses none at a window's edge, and invents none for noise.

python -m tests.checks.transcription [clips] [long] [noise] [-- OPTIONS OF TRANSCRIBE]
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile

from benchmarks.speech_files import MODEL, RATE, differences, for_clinfer, speech, words


def transcribed(sounds, options):
    with tempfile.TemporaryDirectory() as scratch:
        paths = [Path(scratch, f"{index}.wav") for index in range(len(sounds))]
        for path, samples in zip(paths, sounds):
            soundfile.write(path, samples, RATE)
        command = [sys.executable, "-m", "clinfer", "transcribe", for_clinfer(), *paths, "--json", *options]
        printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [*map(json.loads, printed.splitlines() if len(sounds) > 1 else [printed])]


def clips(options):
    """transformers decodes with and without timestamps, and the words must be those of both."""
    import transformers

    path, script = speech(600)
    samples = soundfile.read(path)[0]
    spans = [
        (script[at]["start"], script[at + count]["start"])
        for at, count in ((3, 1), (20, 2), (41, 3), (70, 4))
    ]
    sounds = [samples[round(start * RATE) : round(end * RATE)] for start, end in spans]
    processor = transformers.WhisperProcessor.from_pretrained(MODEL)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(MODEL)
    for sound, record in zip(sounds, transcribed(sounds, options), strict=True):
        features = processor(sound, sampling_rate=RATE, return_tensors="pt").input_features
        for is_timed in (False, True):
            tokens = model.generate(features, return_timestamps=is_timed)[0]
            if words(text := processor.decode(tokens, skip_special_tokens=True)) != words(record["text"]):
                yield f"{record['text']!r} is not {text!r}"


def long(options):
    """The model may mishear a word or add one, but none may be left out."""
    path, script = speech(600)
    (record,) = transcribed([soundfile.read(path)[0]], options)
    changes = differences(script, record["text"])
    print(f"{len(script)} sentences; misheard: {changes}")
    for said, written in changes:
        if not written or abs(len(said) - len(written)) > 1:
            yield f"{said} became {written}"


def noise(options):
    rng, time = np.random.default_rng(0), np.arange(8 * RATE) / RATE
    hiss = rng.standard_normal(len(time))
    rumble = np.convolve(hiss, np.ones(40) / 400, "same")
    sounds = [0 * time, hiss / 300, hiss / 10, np.pad(hiss / 100, RATE), rumble, np.sin(2765 * time) / 3]
    yield from (f"it heard {x['text']!r} in {x['file']}" for x in transcribed(sounds, options) if x["text"])


def main():
    split = sys.argv.index("--") if "--" in sys.argv else len(sys.argv)
    faults = []
    for check in (clips, long, noise):
        if check.__name__ in sys.argv[1:split] or split == 1:
            faults += (found := list(check(sys.argv[split + 1 :])))
            print(f"{check.__name__}:", "\n  ".join(found) or "passed")
    sys.exit(bool(faults))


if __name__ == "__main__":
    main()
