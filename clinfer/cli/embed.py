"""`clinfer embed`."""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from clinfer.cli import options
from clinfer.cli.layout import tell_notes
from clinfer.cli.terminal import show_json
from clinfer.errors import ClinferError, InputError

if TYPE_CHECKING:
    from clinfer.files.text_files import TextFile

_MANY = 1000  # texts; fewer need no word of progress

Folder = Annotated[
    Path,
    Argument(
        metavar="FOLDER",
        parser=options.folder,
        help="A text encoder with its tokenizer, one .onnx file in such a folder, or hf:OWNER/NAME.",
    ),
]
Texts = Annotated[list[str] | None, Argument(metavar="[TEXT]...", help="The texts, unless --lines has them.")]
Lines = Annotated[Path | None, Option(metavar="FILE", help="A text on each line; - is standard input.")]
Output = Annotated[Path | None, Option("-o", "--output", metavar="FILE.npy", help="A row for each text.")]
Pooling = Annotated[
    str | None,
    Option(
        metavar="MODE", help="mean, cls, max, lasttoken or weightedmean. Default: the folder's, else mean."
    ),
]
Normalize = Annotated[
    bool | None,
    Option("--normalize/--no-normalize", help="Scale each vector to length 1. Default: as the folder says."),
]
PromptName = Annotated[
    str | None, Option(metavar="NAME", help="Put this prompt of the folder before each text, as `query`.")
]


def _lines(file: "TextFile", notes: list[str]) -> Iterator[str]:
    """A blank line keeps its row, so that rows go by the lines' numbers. Those at the end have none."""
    waiting = blank = 0
    for line in file:
        if not (line := line.rstrip("\r\n\x1a")).strip():
            waiting += 1
            continue
        yield from ("" for _ in range(waiting))
        yield line
        blank, waiting = blank + waiting, 0
    if waiting == file.line_number:
        raise InputError(f"{file.path} has no text")
    if blank:
        notes.append(
            f"{blank:,} of the lines {'is' if blank == 1 else 'are'} blank, with an empty text's row"
        )


@options.with_session_flags()
def embed(
    folder: Folder,
    texts: Texts = None,
    lines: Lines = None,
    output: Output = None,
    pooling: Pooling = None,
    normalize: Normalize = None,
    prompt_name: PromptName = None,
    json: options.Json = False,
    *,
    keywords: options.Keywords,
) -> None:
    """Turn each text into a vector, and print it on a line or save it.

    Example: clinfer embed hf:Xenova/all-MiniLM-L6-v2 --lines sentences.txt -o vectors.npy
    """
    started = time.perf_counter()
    if bool(texts) == bool(lines):
        raise ClinferError("give either TEXT or --lines FILE")
    if not all(text.strip() for text in texts or ()):
        raise InputError("a TEXT is empty")
    if not find_spec("tokenizers"):
        raise ClinferError("embedding needs tokenizers: pip install 'clinfer[generate]'")
    from clinfer.cli.progress import Status
    from clinfer.engine.model import Model
    from clinfer.engine.source import model_files
    from clinfer.files.model_folder import find_model
    from clinfer.files.saving import check_file
    from clinfer.files.tables.writing import array_writer
    from clinfer.files.text_files import open_text
    from clinfer.tasks.embedder import Embedder

    model = find_model(folder)
    later: list[str] = []
    vectors: list[list[float]] = []
    count = tokens = cut = width = 0
    with ExitStack() as stack:
        file = stack.enter_context(open_text(lines)) if lines else None
        session = stack.enter_context(Model(model, **keywords))
        if output:
            check_file(
                output, [".npy"], [*model_files(model, session.outline.external_files), lines or model]
            )
        embedder = Embedder(session, model, pooling, normalize)
        tell_notes(notes := embedder.notes + (file.notes if file else []))
        save = stack.enter_context(array_writer(output)) if output else None
        status = stack.enter_context(Status()) if lines and output else None

        def show_progress(done: int) -> None:
            if status and count + done >= _MANY:
                status(f"embedded {count + done:,} texts")

        for part in embedder.stream(_lines(file, later) if file else texts or (), prompt_name, show_progress):
            count, width = count + len(part.vectors), part.vectors.shape[1]
            tokens, cut = tokens + part.tokens, cut + part.cut
            if save:
                save({"vectors": part.vectors})
            elif json:
                vectors += part.vectors.tolist()
            else:
                for vector in part.vectors:
                    print(" ".join(vector.astype(str)))
        report = session.report()
    if cut:
        later.append(f"{cut:,} of {count:,} texts had over {embedder.longest:,} tokens, and were cut to that")
    tell_notes(later)
    if json:
        report["timings_ms"]["total"] = round(1000 * (time.perf_counter() - started), 3)
        about = {"model": str(model), "shape": [count, width], "tokens": tokens, "cut": cut}
        show_json({**about, **({} if output else {"vectors": vectors}), **report, "notes": notes + later})
