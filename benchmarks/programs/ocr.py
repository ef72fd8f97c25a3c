import json
import sys
from pathlib import Path

from rapidocr_onnxruntime import RapidOCR

given, engine = json.loads(Path(sys.argv[1]).read_text()), RapidOCR()
lines = [line for page in given["pages"] for line in engine(page)[0]]
answers = {"exact": [text for _, text, _ in lines], "close": [float(score) for _, _, score in lines]}
Path(sys.argv[2]).write_text(json.dumps(answers))
