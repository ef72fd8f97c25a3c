import json
import sys
from pathlib import Path

from piper import PiperVoice, SynthesisConfig

given = json.loads(Path(sys.argv[1]).read_text())
voice, steady = PiperVoice.load(given["voice"]), SynthesisConfig(noise_scale=0, noise_w_scale=0)
sounds = [chunk.audio_float_array for chunk in voice.synthesize(" ".join(given["sentences"][:6]), steady)]
answers = {"exact": [len(x) for x in sounds], "close": [v for x in sounds for v in x[::50].tolist()]}
Path(sys.argv[2]).write_text(json.dumps(answers))
