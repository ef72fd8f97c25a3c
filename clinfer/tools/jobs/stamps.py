"""A result carries a digest of its sources, as a zip comment or a PNG's text. So a job resumes."""

import hashlib
import json
import stat
import zipfile
from collections.abc import Collection, Iterable, Mapping
from dataclasses import asdict
from pathlib import Path

import numpy as np

from clinfer.errors import InputError
from clinfer.files.arrays import Array, numbered_tensors, reading
from clinfer.files.preprocessing import PICTURE_SUFFIXES, SOUND_SUFFIXES
from clinfer.ir.graph import Graph
from clinfer.plan.options import Options
from clinfer.tools.jobs.job import Job
from clinfer.version import __version__

# All have the same fields. Before 2, batches were not proved independent; before 3, some files were misread.
_VERSION = 3
_ALWAYS_STAMPED = ("mem", "precision", "keep_fp32", "conv", "tensor_cores")


def _content(paths: Iterable[Path]) -> str:
    """Not dates, since copying changes them and some tools restore them."""
    digest = hashlib.sha256()
    for path in paths:
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError("this is no regular file")  # opening a pipe would wait for ever
        with path.open("rb", buffering=0) as file:
            while part := file.read(1 << 16):
                digest.update(part)
    return digest.hexdigest()


def model_digest(model: str | Path, graph: Graph) -> str:
    """`model` is a built-in model's name, or a file."""
    from clinfer.engine import builtin  # not above, where each helper process would load them
    from clinfer.engine.source import model_files

    if isinstance(model, str):
        return builtin.fingerprint(model)
    return _content(model_files(model, graph.external_files))


def job_digest(job: Job, options: Options, model_digest: str, shared_feeds: Mapping[str, Array]) -> str:
    """The device and the batch size are left out, so that a job may be finished elsewhere."""
    chosen = [getattr(options, name) for name in _ALWAYS_STAMPED]
    shapes = {name: array.shape for name, array in shared_feeds.items()}
    steps = asdict(job.preprocessing)
    facts: list[object] = [__version__, model_digest, chosen, steps, shapes]
    # The rest counts only where it is used, so that a new option outdates no stored result.
    if any(later := [steps.pop("sample_rate"), job.softmax, job.draw]):
        facts += later
    if further := {name: value for name, value in options.changed.items() if name not in _ALWAYS_STAMPED}:
        facts.append(further)
    digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode())
    for _, array in sorted(shared_feeds.items()):
        digest.update(np.asarray(array, str if array.dtype.hasobject else None).tobytes())
    return digest.hexdigest()


def stamp(job: str, source: Path) -> bytes:
    with reading(source):
        content = _content(numbered_tensors(source, "input") if source.is_dir() else [source])
    return json.dumps({"version": _VERSION, "job": job, "input": content}).encode()


def _was_misread(source: Path) -> bool:
    if (suffix := source.suffix.lower()) in SOUND_SUFFIXES:
        from clinfer.files.sounds import was_misread
    elif suffix in PICTURE_SUFFIXES:
        from clinfer.files.picture_formats import was_misread
    else:
        return False
    with reading(source):
        return not source.is_dir() and was_misread(source)


def standing_version(result: Path, stamped: bytes, source: Path) -> int:
    """That of the result's stamp, if the result was made from this source and read it rightly; else 0."""
    fields = json.loads(stamped)
    versions = {json.dumps(fields | {"version": n}).encode(): n for n in range(1, _VERSION + 1)}
    version = versions.get(_stamp_of(result, *versions) or b"", 0)
    return 0 if 0 < version < 3 and _was_misread(source) else version


def _picture_stamp(result: Path, wanted: Collection[bytes]) -> bytes | None:
    from PIL import Image

    from clinfer.files.drawing import STAMP_KEY

    with Image.open(result, formats=["PNG"]) as picture:
        picture.verify()
        return found if (found := str(picture.info.get(STAMP_KEY)).encode()) in wanted else None


def _stamp_of(result: Path, *wanted: bytes) -> bytes | None:
    """Which of these it has. Checks the sums too: results are not synced, so a power cut may hollow one."""
    try:
        if result.suffix == ".png":
            return _picture_stamp(result, wanted)
        with zipfile.ZipFile(result) as archive:
            return archive.comment if archive.comment in wanted and archive.testzip() is None else None
    except Exception:  # whatever is wrong with it, it is made again
        return None
