"""Transcribing, with a seeded model of Whisper's shape. `make transcription` checks the real one."""

import json
import tracemalloc
from itertools import pairwise

import numpy as np
import pytest
import soundfile
import soxr

from clinfer.errors import InputError
from clinfer.files.sounds import Recording
from clinfer.files.subtitles import Segment, subtitles
from clinfer.generation.beams import Hypothesis
from clinfer.generation.scorer import Scorer
from clinfer.tasks.transcription import Transcriber
from clinfer.tasks.windows import Span, windows
from tests.support.commands import assert_refused, clinfer, succeed
from tests.support.decoders import decoder_folder
from tests.support.encoder_decoders import (
    FIRST_TIMESTAMP,
    FRAMES,
    PLACES,
    WHISPER,
    log_softmax,
    reference,
    searched,
    text_folder,
    whisper_folder,
)

RATE, TICK, END = 16000, 320, WHISPER["endoftext"]
FEW_KERNELS = ("--disable", "megakernel")


def babble(seconds, seed=0):
    """Noise and a rising tone, in syllables."""
    time = np.arange(int(seconds * RATE)) / RATE
    noise = np.random.default_rng(seed).standard_normal(len(time))
    return ((0.02 * noise + 0.4 * np.sin(3000 * time**2 + 900 * time)) * (1.05 + np.sin(20 * time))).astype(
        "f4"
    ) / 2


def spectrogram(samples, bands):
    samples = np.pad(np.pad(samples.astype(np.float64), (0, FRAMES * 160 - len(samples))), 200, "reflect")
    frames = np.lib.stride_tricks.sliding_window_view(samples, 400)[::160][:FRAMES]
    power = np.abs(np.fft.rfft(frames * np.hanning(401)[:400])) ** 2
    mels = np.linspace(0, 45.24564047, bands + 2)
    hertz = [mel * 200 / 3 if mel < 15 else 1000 * 6.4 ** ((mel - 15) / 27) for mel in mels]
    triangles = [
        np.interp(np.arange(201) * 40, x, [0, 2 / (x[2] - x[0]), 0]) for x in zip(hertz, hertz[1:], hertz[2:])
    ]
    logs = np.log10(np.maximum(triangles @ power.T, 1e-10))
    return ((np.maximum(logs, logs.max() - 8) + 4) / 4).astype(np.float32)


def with_grammar(scores, new):
    scores[END + 1 : FIRST_TIMESTAMP] = -np.inf
    stamps = [token for token in new if token >= FIRST_TIMESTAMP]
    if not new:
        scores[:FIRST_TIMESTAMP] = scores[FIRST_TIMESTAMP + 51 :] = -np.inf
    elif new[-1] < FIRST_TIMESTAMP:
        scores[FIRST_TIMESTAMP : stamps[-1] + 1] = -np.inf
    elif len(stamps) % 2:
        scores[FIRST_TIMESTAMP:] = -np.inf
    else:
        scores[:END] = scores[FIRST_TIMESTAMP : stamps[-1]] = -np.inf
    if np.logaddexp.reduce(scores[FIRST_TIMESTAMP:]) > scores[:FIRST_TIMESTAMP].max():
        scores[:FIRST_TIMESTAMP] = -np.inf
    return scores


@pytest.fixture
def decoded(monkeypatch):
    """Each window's prompt, and the model's answer."""
    calls, decode = [], Scorer.decode

    def noting(self, source, prompt, *rest):
        calls.append((prompt, decode(self, source, prompt, *rest)))
        return calls[-1][1]

    monkeypatch.setattr(Scorer, "decode", noting)
    return calls


def wav(path, samples):
    soundfile.write(path, samples, RATE, "FLOAT")
    return path


@pytest.mark.parametrize(
    ("bands", "settings", "options", "steering"),
    [
        (80, {}, [], [None, "transcribe"]),
        (80, {}, ["--language", "German", "--translate"], ["de", "translate"]),
        (80, {"forced_decoder_ids": [[1, WHISPER["de"]]]}, [], ["de", "transcribe"]),
        pytest.param(80, {"is_multilingual": False}, [], [], marks=pytest.mark.slow),
        pytest.param(128, {}, [], [None, "transcribe"], marks=pytest.mark.slow),
        pytest.param(80, {"num_beams": 3}, [], [None, "transcribe"], marks=pytest.mark.slow),
    ],
)
def test_the_tokens_are_the_references(tmp_path, decoded, bands, settings, options, steering):
    folder, samples = whisper_folder(tmp_path, bands, **settings), babble(3.3)
    done = succeed("transcribe", folder, wav(tmp_path / "a.wav", samples), "--json", *options, *FEW_KERNELS)
    logits, start = reference(spectrogram(samples, bands)), WHISPER["startoftranscript"]
    detected = max(("en", "de", "fr"), key=lambda code: logits([start])[WHISPER[code]])
    prompt, beams = [start, *(WHISPER[name or detected] for name in steering)], settings.get("num_beams", 1)

    def scores_after(text):
        scores = with_grammar(log_softmax(logits(text)), text[len(prompt) :])
        return scores if beams > 1 else log_softmax(scores)

    tokens = searched(scores_after, prompt, PLACES - len(prompt), beams, END)
    total = sum(scores_after(prompt + tokens[:at])[token] for at, token in enumerate(tokens))
    assert decoded[0] == (prompt, Hypothesis(tokens, pytest.approx(total, abs=2e-3)))
    assert sum(token >= FIRST_TIMESTAMP for token in tokens) > (beams == 1) * 2 and min(tokens) < END
    record = json.loads(done.out)
    assert record["language"] == (steering[0] or detected if steering else "en")
    assert record["duration"] == 3.3 and not record["host_nodes"]
    times = [segment[key] for segment in record["segments"] for key in ("start", "end")]
    assert times and times == sorted(times) and times[-1] <= 3.3


@pytest.fixture
def says(monkeypatch):
    """Stands in for the decoder: give it texts and ticks, one list for each attempt, and its doubt."""

    def script(*attempts, no_speech=0.01, log_chance=-0.1):
        logits = np.full(FIRST_TIMESTAMP, -30.0)
        logits[[WHISPER["nospeech"], WHISPER["fr"]]] = np.log([no_speech, 1 - no_speech])
        remaining, temperatures = iter(attempts), []

        def decode(self, source, prompt, sampling, *_):
            parts = [
                x.encode() if isinstance(x, str) else [END if x is None else FIRST_TIMESTAMP + x]
                for x in next(remaining)
            ]
            temperatures.append(sampling.temperature)
            return Hypothesis(tokens := [token for part in parts for token in part], log_chance * len(tokens))

        monkeypatch.setattr(Transcriber, "_encode", lambda *_: {})
        monkeypatch.setattr(Scorer, "first_logits", lambda *_: logits)
        monkeypatch.setattr(Scorer, "decode", decode)
        return temperatures

    return script


def test_what_is_printed_and_saved(tmp_path, says, monkeypatch):
    folder, speech = whisper_folder(tmp_path / "m"), (0, " Un café", 50, 50, " \x1b[0m<b>", 100, None)
    monkeypatch.chdir(tmp_path)
    first, second = (wav(f"{name}.wav", babble(2)) for name in "ab")
    says(*[speech] * 7)
    assert succeed("transcribe", folder, first, "-o", "a.txt").out == (line := "Un café \\x1b[0m<b>\n")
    assert (tmp_path / "a.txt").read_text("utf-8") == line
    both = succeed("transcribe", folder, first, second, "-o", "both.txt").out
    assert both == (tmp_path / "both.txt").read_text("utf-8") == f"a.wav: {line}b.wav: {line}"
    lines = succeed("transcribe", folder, first, second, "-o", "{name}.SRT", "--json").out.splitlines()
    assert (
        (tmp_path / "b.SRT").read_text("utf-8").startswith("1\n00:00:00,000 --> 00:00:01,000\nUn café\n\n2\n")
    )
    record = json.loads(lines[1])
    assert (record["text"], record["language"], record["file"]) == ("Un café \x1b[0m<b>", "fr", "b.wav")
    assert record["segments"][1] == {"start": 1.0, "end": 2.0, "text": "\x1b[0m<b>"}


def test_subtitles_hold_only_text():
    segments = [Segment(3599.9996, 3661.5, " a <i>&\n\n1 --> {\\an8} 2 < 3")]
    assert subtitles(segments, False) == (
        "WEBVTT\n\n01:00:00.000 --> 01:01:01.500\na &lt;i&gt;&amp;\\n\\n1 --&gt; {\\an8} 2 &lt; 3\n\n"
    )
    cue = "1\n01:00:00,000 --> 01:01:01,500\na <|i>&\\|n\\|n1 --|> {|\\an8} 2 < 3\n\n"
    assert subtitles(segments, True) == cue.replace("|", "\u2060")


HISS = np.random.default_rng(0).standard_normal(3 * RATE) / 100


@pytest.mark.parametrize(
    ("samples", "no_speech", "log_chance", "text"),
    [
        (np.zeros(20 * RATE), 0.01, -0.1, ""),
        (np.full(RATE, 0.3), 0.01, -0.1, ""),
        (HISS, 0.4, -0.1, ""),
        (np.pad(HISS, (0, RATE // 2)), 0.4, -0.1, ""),
        (HISS, 0.1, -0.1, "you"),
        (babble(3), 0.9, -1.1, ""),
        (babble(3), 0.9, -0.9, "you"),
        (babble(3) / 1000, 0.5, -2, "you"),
    ],
)
def test_silence_and_noise_say_nothing(tmp_path, says, samples, no_speech, log_chance, text):
    says((0, " you", 150, None), no_speech=no_speech, log_chance=log_chance)
    done = succeed("transcribe", whisper_folder(tmp_path), wav(tmp_path / "a.wav", samples))
    assert done.out.strip() == text and ("holds no speech" in done.err) == (not text)


def test_a_text_that_loops_is_drawn_again(tmp_path, says):
    temperatures = says((0, " la" * 90), (0, " ha" * 90), (0, " Fine." * 20, 100, None))
    done = succeed("transcribe", whisper_folder(tmp_path), wav(tmp_path / "a.wav", babble(2)))
    assert done.out.split() == ["Fine."] * 20 and temperatures == [0, 0.2, 0.4]


@pytest.mark.parametrize("manner", ["exact", "rounding", "cautious", "lazy", "breathless"])
@pytest.mark.parametrize("seed", range(3))
def test_no_word_is_lost_or_repeated_at_a_windows_edge(seed, manner):
    """Two samples near a word's ends hold its number. The model hears a word if it gets both."""
    rng, pieces, starts, tick = np.random.default_rng(seed), [], [], 16
    for number in range(400):
        starts.append(sum(map(len, pieces)))
        levels = rng.choice([600 if manner == "breathless" else 30, 1000, 3000], rng.integers(4, 7)).repeat(
            5 * tick
        )
        pieces.append(np.sin(np.arange(len(levels))) * levels + 0.5)
        pieces[-1][[5 * tick, -5 * tick]] = 4000 + number
        pause = rng.choice([8, 12, 40, 2000], p=[0.5, 0.3, 0.17, 0.03])
        pieces.append(np.zeros(tick * pause if number % 10 == 9 and manner != "breathless" else 0))

    def hear(samples):
        marks, sentences = np.flatnonzero(samples >= 4000), {}
        for first, last in pairwise(marks):
            if (number := int(samples[first]) - 4000) == samples[last] - 4000:
                sentences.setdefault(number // 10, []).append(
                    (max(first // tick - 5, 0), last // tick + 5, number)
                )
        spans = []
        for words in sentences.values():
            is_whole, end = words[-1][2] % 10 == 9, words[-1][1]
            end += rng.integers(-4, 12) if manner == "rounding" and is_whole else 0
            text = "".join(f" {number}" for *_, number in words) + "." * int(is_whole)
            spans.append(Span(max(words[0][0], spans[-1].end if spans else 0), end, text))
        if len(spans) > 1 and manner in ("cautious", "rounding"):
            spans[-1] = Span(spans[-1].start, None, "")
        return spans[:2] if manner == "lazy" else spans

    sound = np.concatenate(pieces).astype(np.float32)
    found = list(windows(np.array_split(sound, 37), 1500 * tick, tick, hear))
    segments = [segment for some, _ in found for segment in some]
    assert "".join(text for *_, text in segments).replace(".", "").split() == [*map(str, range(400))]
    assert all(
        abs(first - starts[int(text.split()[0].strip("."))]) <= 25 * tick for first, _, text in segments
    )
    assert found[-1][1] == len(sound)


@pytest.mark.parametrize(
    ("before", "text"),
    [(" It had to", " It had to go."), (" So to.", " So to. To go."), (" To!", " To! To go.")],
)
def test_a_word_that_an_early_timestamp_repeats_is_written_once(before, text):
    answers = iter([[Span(0, 60, before), Span(60, None, "")], [Span(0, 40, " To go.")]])
    found = windows([babble(2)], 30 * RATE, TICK, lambda _: next(answers))
    assert "".join(segment[2] for segments, _ in found for segment in segments) == text


@pytest.mark.parametrize(
    ("name", "rate", "channels"), [("a.wav", 44100, 2), ("a.flac", 8000, 1), ("a.mp3", 16000, 1)]
)
def test_blocks_join_up_to_the_whole_sound(tmp_path, monkeypatch, name, rate, channels):
    monkeypatch.setattr("clinfer.files.sounds._BLOCK_SAMPLES", 5000)
    soundfile.write(path := tmp_path / name, babble(4)[: 30000 * channels].reshape(channels, -1).T, rate)
    whole = soundfile.read(path, dtype="float32", always_2d=True)[0].mean(axis=1)
    blocks = list(Recording(path).blocks(RATE))
    assert len(blocks) > 4 and Recording(path).seconds == len(whole) / rate
    np.testing.assert_allclose(np.concatenate(blocks), soxr.resample(whole, rate, RATE), atol=1e-5)


def test_memory_does_not_grow_with_the_recording(tmp_path):
    soundfile.write(path := tmp_path / "long.wav", np.zeros(1200 * 8000, np.int16), 8000)
    tracemalloc.start()
    try:
        assert list(windows(Recording(path).blocks(RATE), 30 * RATE, TICK, None))[-1] == ([], 1200 * RATE)
        assert tracemalloc.get_traced_memory()[1] < 1200 * RATE * 4 / 3
    finally:
        tracemalloc.stop()


def test_a_sample_that_is_no_number_is_named(tmp_path):
    with pytest.raises(InputError, match=r"a\.wav: it holds NaN"):
        list(Recording(wav(tmp_path / "a.wav", np.array([0, np.nan]))).blocks(RATE))


@pytest.mark.parametrize(
    ("settings", "arguments", "words"),
    [
        ({}, ["absent.wav"], "absent.wav: No such file"),
        ({}, ["config.json"], "config.json: this is no sound"),
        ({}, ["cut.wav"], "truncated"),
        ({}, ["--language", "Klingon"], "only de, en, fr"),
        ({"is_multilingual": False}, ["--language", "de"], "English only"),
        ({"is_multilingual": False}, ["--translate"], "English only"),
        ({"guidance_scale": 2}, [], "--ignore guidance_scale"),
        ({}, ["-o", "a.wav"], "must end in .txt"),
        ({}, ["-o", "link.txt"], "would overwrite a.wav"),
        ({}, ["-o", "absent/a.txt"], "does not exist"),
        ({}, ["cut.wav", "-o", "a.srt"], "put {name} in it"),
    ],
)
def test_refusals(tmp_path, monkeypatch, settings, arguments, words):
    monkeypatch.chdir(whisper_folder(tmp_path, **settings))
    (tmp_path / "cut.wav").write_bytes(wav(tmp_path / "a.wav", babble(1)).read_bytes()[:9000])
    (tmp_path / "link.txt").hardlink_to("a.wav")
    assert_refused(clinfer("transcribe", ".", "a.wav", *arguments), words)


@pytest.mark.parametrize(
    ("folder", "words"), [(text_folder, "no encoder of Whisper's"), (decoder_folder, "optimum-cli")]
)
def test_other_models_are_refused(tmp_path, folder, words):
    assert_refused(clinfer("transcribe", folder(tmp_path), wav(tmp_path / "a.wav", babble(1))), words)
