import json
import sys
from pathlib import Path

from fastembed import TextEmbedding
from fastembed.common.model_description import ModelSource, PoolingType

given, name = json.loads(Path(sys.argv[1]).read_text()), "Xenova/all-MiniLM-L6-v2"
TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384)
vectors = list(
    TextEmbedding(name, specific_model_path=given["encoder"]).embed(given["sentences"], batch_size=32)
)
answers = {"exact": len(vectors), "close": [v for vector in vectors for v in vector[::16].tolist()]}
Path(sys.argv[2]).write_text(json.dumps(answers))
