"""Says how to export a model that is stored in another format."""

import shlex
from collections.abc import Iterable
from pathlib import Path, PurePath

_FORMATS = {".safetensors": "safetensors", ".bin": "PyTorch's format", ".gguf": "GGUF"}
# optimum finds the task of a hub's model by itself, but not of a folder. By the end of the class's name:
_TASKS = {
    "WhisperForConditionalGeneration": "automatic-speech-recognition-with-past",
    "ForConditionalGeneration": "text2text-generation-with-past",
    "MarianMTModel": "text2text-generation-with-past",
    "ForCausalLM": "text-generation-with-past",
    "LMHeadModel": "text-generation-with-past",
    "ForCTC": "automatic-speech-recognition",
    "ForImageClassification": "image-classification",
    "ForMaskedLM": "fill-mask",
    "ForObjectDetection": "object-detection",
    "ForQuestionAnswering": "question-answering",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
}


def weights_format(names: Iterable[str]) -> str | None:
    suffixes = {PurePath(name).suffix.lower() for name in names}
    return next((kind for suffix, kind in _FORMATS.items() if suffix in suffixes), None)


def export_advice(source: str | Path | None = None, has_modules: bool = False) -> str:
    """`source` is a name on the hub, or a folder. Weights hold no graph, so that needs its config.json."""
    lead, task = "export it", ""
    # Without that library, optimum leaves a model's pooling out.
    has_modules = has_modules or (isinstance(source, Path) and (source / "modules.json").exists())
    further = " sentence-transformers" if has_modules else ""
    if isinstance(source, Path) and (config := source / "config.json").is_file():
        classes = config.read_text(errors="replace")
        found = next((task for ending, task in _TASKS.items() if ending in classes), "feature-extraction")
        task = f" --task {found}"
    elif not isinstance(source, str):
        lead, source = "export the model that it came from, OWNER/NAME on the hub,", "OWNER/NAME"
    return (
        f"{lead} to ONNX, and use the folder exported/:\n"
        f"  pip install 'optimum-onnx[onnxruntime]'{further}\n"
        f"  optimum-cli export onnx --model {shlex.quote(str(source))}{task} exported/"
    )
