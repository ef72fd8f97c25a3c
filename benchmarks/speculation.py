"""Replies with and without guessed tokens: rewriting a given paragraph, and free text.

python -m benchmarks.speculation FOLDER [--device gpu] [--round-activations]
"""

import argparse
import statistics
import time

from benchmarks.timing import print_header, print_row
from clinfer import TextGenerator
from clinfer.plan.options import FINAL_KERNELS

HARBOUR = (
    "The harbour town grew up around a single stone pier, which fishermen built in the winter of 1782. "
    "For a century its people lived on herring, and the smoke of the curing sheds hung over the streets. "
    "When the railway came, visitors followed, and the sheds became tea rooms and small hotels. "
    "Today only four boats still go out, but the old bell on the pier is rung each evening when they return."
)
BREAD = (
    "To make the dough, mix the flour with the salt and the yeast, and then pour in the warm water. "
    "Knead it for ten minutes, untill it is smooth, and leave it under a cloth for about an hour. "
    "Shape it into a loaf, let it rise a second time, and bake it in a hot oven for forty minutes. "
    "The bread is ready when it sounds hollow, and it should cool on a rack befor you cut it."
)
PROMPTS = {
    "Rewrite": f"Rewrite this paragraph so that it is a little more formal:\n\n{HARBOUR}",
    "Correct": f"Rewrite this paragraph without its spelling mistakes:\n\n{BREAD}",
    "Explain": "Why is the sky blue?",
    "Invent": "Write a short story about a lighthouse keeper.",
}


def timed_reply(model: TextGenerator, prompt: str) -> tuple[float, str]:
    """From its first piece on."""
    first = next(pieces := model.stream(prompt, max_tokens=100, temperature=0))
    start = time.perf_counter()
    text = first + "".join(pieces)
    return time.perf_counter() - start, text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder")
    parser.add_argument("--turns", type=int, default=5)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--round-activations", action="store_true")
    options = parser.parse_args()
    settings = {"device": options.device, "round_activations": options.round_activations, **FINAL_KERNELS}
    models = [TextGenerator(options.folder, speculation=is_on, **settings) for is_on in (False, True)]
    print_header(["Prompt", "Plain, s", "With guesses", "Speed-up", "Same text"])
    for name, prompt in PROMPTS.items():
        turns = [[timed_reply(model, prompt) for model in models] for _ in range(options.turns + 1)][1:]
        plain, guessing = (statistics.median(seconds for seconds, _ in side) for side in zip(*turns))
        gain = statistics.median(without[0] / guessed[0] for without, guessed in turns)
        is_same = len({text for turn in turns for _, text in turn}) == 1
        print_row([name, f"{plain:.3f}", f"{guessing:.3f}", f"{gain:.2f}", is_same])


if __name__ == "__main__":
    main()
