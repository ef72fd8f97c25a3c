"""`clinfer tune`."""

from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

from clinfer.cli import options
from clinfer.cli.layout import number, say, tell_notes
from clinfer.cli.lifetime import INTERRUPTED
from clinfer.cli.progress import Status
from clinfer.cli.terminal import show, show_json

if TYPE_CHECKING:
    from clinfer.tools.tune.tuner import Outcome


Budget = Annotated[float, Option(metavar="SECONDS", help="About how long to take in all.")]


def _show(outcome: "Outcome") -> None:
    from clinfer.cli.tables import table_lines

    say(f"{outcome.device}, {outcome.mem or 'no plan yet'}, {outcome.precision}")
    if outcome.storage_ms:
        say("Storage: " + ", ".join(f"{mem} {number(ms)} ms" for mem, ms in outcome.storage_ms.items()))
    ending = "all there are" if outcome.complete else "a larger --budget tries more"
    say(
        f"Tried {outcome.tried} candidates in {outcome.seconds:.0f} s ({ending}); "
        f"{outcome.wrong} gave a wrong output and {outcome.failed} failed to build or launch."
    )
    if outcome.winners:
        rows = [["Layer", "Uses", "Default ms", "Best ms"]]
        rows += [[w.layer, str(w.uses), number(w.default_ms), number(w.chosen_ms)] for w in outcome.winners]
        header, *lines = table_lines(rows, "<>>>")
        show("")
        show(header)
        for winner, line in zip(outcome.winners, lines):
            show(line)
            say(winner.chosen, 2)
        show("")
    if outcome.default_ms and outcome.tuned_ms:
        times = f"{number(outcome.default_ms)} ms by default, {number(outcome.tuned_ms)} ms from now on"
        say(f"Whole model: {times} ({outcome.default_ms / outcome.tuned_ms:.2f}x).")
    if outcome.interrupted:
        say("Interrupted before the whole model was compared; tune again to finish.")
    for note in outcome.notes:
        say(f"Note: {note}.")
    say(f"Saved in {outcome.file}" if outcome.kept else "Nothing new was saved.")


@options.with_session_flags(without=("power", "use_cache", "require_cache", "no_host"))
def tune(
    model: options.Model,
    inputs: options.Inputs = None,
    named: options.NamedInputs = None,
    budget: Budget = 60.0,
    shape: options.Shapes = None,
    dim: options.Dims = None,
    json: options.Json = False,
    *,
    keywords: options.Keywords,
) -> None:
    """Measure kernel choices on this device, and remember the winners. Ctrl-C keeps what was found.

    Example: clinfer tune model.onnx --dim batch=32 --budget 120
    """
    from clinfer.tools.inputs.shapes import gather_feeds
    from clinfer.tools.shared.setup import Setup
    from clinfer.tools.tune import tuner as library

    setup = Setup(model, **keywords)
    feeds, notes, _ = gather_feeds(setup.outline(), inputs, named, shape, dim)
    tell_notes(notes)
    with Status() as progress:
        outcome = library.tune(setup, feeds, budget, progress)
    if json:
        show_json({"model": model, **asdict(outcome)})
    else:
        _show(outcome)
    if outcome.interrupted:
        raise Exit(INTERRUPTED)
