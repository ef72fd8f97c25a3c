import json
import sys
from pathlib import Path

import numpy as np
from optimum.onnxruntime import ORTModelForSpeechSeq2Seq
from transformers import AutoProcessor

given = json.loads(Path(sys.argv[1]).read_text())
processor = AutoProcessor.from_pretrained(given["whisper"])
model, texts = ORTModelForSpeechSeq2Seq.from_pretrained(given["whisper"]), []
for sound in given["sounds"]:
    features = processor(np.load(sound), sampling_rate=16000, return_tensors="pt").input_features
    texts += processor.batch_decode(model.generate(features, max_new_tokens=60), skip_special_tokens=True)
Path(sys.argv[2]).write_text(json.dumps({"exact": texts, "close": []}))
