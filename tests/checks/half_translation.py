"""flan-t5-small, whose activations pass 65504, translates under `clinfer exec --precision fp16`.

    python -m tests.checks.half_translation

Its text must be ONNX Runtime's, and a second process must plan nothing.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.zoo import made_once

PROGRAM = """
import sys
from optimum.onnxruntime import ORTModelForSeq2SeqLM
from transformers import AutoTokenizer

tokenizer = AutoTokenizer.from_pretrained(sys.argv[1])
# For the merged decoder, optimum miscounts the width of this model's heads.
model = ORTModelForSeq2SeqLM.from_pretrained(sys.argv[1], use_merged=False)
for text in ("translate English to German: The house is wonderful.", "Translate to French: I like cheese."):
    tokens = model.generate(**tokenizer(text, return_tensors="pt"), max_new_tokens=30)
    print(tokenizer.decode(tokens[0], skip_special_tokens=True))
"""


def export(folder):
    task = ["--model", "google/flan-t5-small", "--task", "text2text-generation-with-past"]
    subprocess.run([sys.executable, "-m", "optimum.exporters.onnx", *task, folder], check=True)


def main():
    folder = made_once("flan-t5-small", export)
    with tempfile.TemporaryDirectory() as scratch:
        (program := Path(scratch, "translate.py")).write_text(PROGRAM)
        cache = Path(scratch, "cache")

        def translate(*launcher):
            command = [sys.executable, *launcher, program, folder]
            done = subprocess.run(command, capture_output=True, text=True)
            if done.returncode:
                sys.exit(done.stderr)
            print(done.stdout, *(line for line in done.stderr.splitlines() if "overflows" in line), sep="\n")
            # An entry that is written again is a new file.
            return done.stdout, {x: x.stat().st_ino for x in cache.rglob("plans/*")}

        expected, _ = translate()
        first, second = (
            translate("-m", "clinfer", "exec", "--precision", "fp16", "--cache-dir", cache) for _ in range(2)
        )
    assert expected.strip() and first[0] == second[0] == expected, "the translations differ"
    assert first[1] and second[1] == first[1], "the second process planned"
    print(f"The same text, and none of the {len(first[1])} plans was made again.")


if __name__ == "__main__":
    main()
