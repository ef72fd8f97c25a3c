import json
import sys
from pathlib import Path

from optimum.onnxruntime import ORTModelForCausalLM
from transformers import AutoTokenizer

given = json.loads(Path(sys.argv[1]).read_text())
tokenizer = AutoTokenizer.from_pretrained(given["decoder"])
model, texts = ORTModelForCausalLM.from_pretrained(given["decoder"]), []
for prompt in given["sentences"][:2]:
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), min_new_tokens=50, max_new_tokens=50)
    texts += tokenizer.batch_decode(tokens)
Path(sys.argv[2]).write_text(json.dumps({"exact": texts, "close": []}))
