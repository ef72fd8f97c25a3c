"""Speech and translation, with OpenAI's package as the client."""

import json

import numpy as np
import openai
import pytest
import soundfile

from tests.generation.test_encoder_decoder import expected
from tests.support.commands import succeed
from tests.support.servers import serving, text_of
from tests.tasks.test_transcription import FEW_KERNELS, RATE, babble

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the package says so of two routes


@pytest.fixture(scope="module")
def client(folders):
    with (
        serving(folders / "whisper", folders / "translator", CLINFER_SERVE_MAX_SOUND="20") as server,
        openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="none", max_retries=0) as opened,
    ):
        yield opened


@pytest.fixture
def sound(tmp_path):
    soundfile.write(tmp_path / "talk.flac", babble(7), RATE)
    return tmp_path / "talk.flac"


def test_transcriptions_are_those_of_the_command(client, folders, sound):
    def hear(**more):
        return client.audio.transcriptions.create(model="whisper", file=sound, language="de", **more)

    def run(*flags):
        line = ("transcribe", folders / "whisper", sound, "--language", "de", "--json", *FEW_KERNELS, *flags)
        return json.loads(succeed(*line).out)

    wanted = run("-o", sound.with_suffix(".srt"))
    assert hear().text == hear(response_format="text").strip() == wanted["text"] != ""
    assert hear(response_format="srt").encode() == sound.with_suffix(".srt").read_bytes()
    verbose = hear(response_format="verbose_json", timestamp_granularities=["segment"])
    assert [(x.start, x.end) for x in verbose.segments] == [
        (x["start"], x["end"]) for x in wanted["segments"]
    ]
    *deltas, done = hear(stream=True)
    assert "".join(x.delta for x in deltas) == done.text == wanted["text"] and len(deltas) > 1
    translated = client.audio.translations.create(model="whisper", file=sound, extra_body={"language": "de"})
    assert translated.text == run("--translate")["text"] != wanted["text"]


def test_bad_sounds_are_refused(client, sound, tmp_path):
    soundfile.write(tmp_path / "long.flac", np.zeros(21 * RATE), RATE)
    for status, file, more in [
        (413, tmp_path / "long.flac", {}),
        (400, ("talk.wav", b"RIFF no sound"), {}),
        (400, ("talk.wav", b""), {}),
        (400, sound, {"prompt": "Names"}),
        (400, sound, {"language": "xx"}),
        (400, sound, {"timestamp_granularities": ["word", "segment"]}),
    ]:
        with pytest.raises(openai.APIStatusError) as refusal:
            client.audio.transcriptions.create(model="whisper", file=file, **more)
        assert refusal.value.status_code == status and "clinfer-" not in refusal.value.message


def test_an_encoder_decoder_model_answers_with_beams_or_without(client):
    prompts = ["Hello there", "a", "Some other words"]
    for beams, more in ((3, {}), (1, {"temperature": 0})):
        found = client.completions.create(model="translator", prompt=prompts, max_tokens=20, **more)
        assert [x.text for x in found.choices] == [text_of(expected(x, 20, beams)) for x in prompts]
    messages = [{"role": "user", "content": prompts[0]}]
    chunks = client.chat.completions.create(model="translator", messages=messages, max_tokens=20, stream=True)
    assert "".join(x.choices[0].delta.content for x in chunks) == text_of(expected(prompts[0], 20, 3))
