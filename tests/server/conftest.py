import openai
import pytest

from tests.support.encoder_decoders import text_folder, whisper_folder
from tests.support.servers import chat_folder, encoder_folder, serving, tensor_models


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("served")
    chat_folder(root / "chat")
    encoder_folder(root / "vectors")
    encoder_folder(root / "scores", scores=True)
    whisper_folder(root / "whisper")
    text_folder(root / "translator", num_beams=3)
    tensor_models(root)
    return root


@pytest.fixture(scope="session")
def server(folders):
    names = ("chat", "vectors", "scores", "rows.onnx", "centred.onnx", "copy.onnx")
    with serving(*(folders / name for name in names), "--streams", 4, "--cache-tokens", 512) as running:
        yield running


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"http://{server.address}/v1", api_key="none", max_retries=0) as opened:
        yield opened
