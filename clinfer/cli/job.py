"""`clinfer run` with a folder, or several files, as its input."""

import time
from contextlib import closing
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import typer

from clinfer.atomic_file import partial_pattern
from clinfer.cli.progress import Status
from clinfer.cli.terminal import show, show_json, tell
from clinfer.errors import ClinferError, InputError
from clinfer.files import load_arrays
from clinfer.files.inputs import is_preprocessing_note, named_readings
from clinfer.files.labels import Labels
from clinfer.files.saving import refuse_overwriting
from clinfer.ir.graph import Port
from clinfer.plan.options import SessionConfig
from clinfer.tools.jobs.job import Job, Listing
from clinfer.tools.jobs.overwrites import refuse_overwrites
from clinfer.tools.jobs.table import Table
from clinfer.tools.run import summary

_MOST_NOTES = 100


def _combined(reports: list[dict[str, Any]]) -> dict[str, Any]:
    """What the sessions have in common, with their counts summed."""
    if not reports:
        return {}
    devices = [report["device"] for report in reports]
    compiled = sum(report["programs_compiled"] for report in reports)
    names = ", ".join(dict.fromkeys(devices))
    return {**reports[0], "device": names, "devices": devices, "programs_compiled": compiled}


@dataclass(frozen=True)
class Reporting:
    top: int = 0
    labels: Labels | None = None
    json: bool = False
    table: Path | None = None
    keeps_results: bool = True


def _rank(job: Job, name: str, report: dict[str, Any], reporting: Reporting, table: Table | None) -> None:
    arrays = load_arrays(job.result(name))
    ports = [Port(x["name"], None, None, keys=tuple(x.get("labels", ()))) for x in report["outputs"]]
    described = summary.describe(arrays, reporting.top or summary.USUAL_TOP, reporting.labels, ports)
    if table:
        table.add(name, described)
    else:
        show(f"{name}: {summary.ranking_text(described)}")
    if not reporting.keeps_results:
        job.result(name).unlink()


def _progress(count: int, total: int, elapsed: float) -> str:
    minutes, seconds = divmod(round(max(total - count, 0) * elapsed / count), 60)
    return f"{count}/{total} files, {count / elapsed:.1f} a second, {minutes}:{seconds:02} left"


def run_job(
    job: Job, names: list[str] | None, device: str | None, scheduler: str | None, reporting: Reporting
) -> None:
    """`names` are files within the job's folder; None stands for all."""
    started, top, labels, json = time.perf_counter(), reporting.top, reporting.labels, reporting.json
    table = Table(reporting.table) if reporting.table else None
    if json and top and not table:
        raise ClinferError(
            "with a folder, --top and --labels print a line for each file, which --json excludes"
        )
    if job.draw and (top or table):
        raise ClinferError("--draw saves pictures, which have no classes for --top, --labels or --table")
    if scheduler and "," in (device or ""):
        raise ClinferError(
            "on a cluster each worker has one device; start a worker for each instead of a list"
        )
    listing = names or Listing(job)
    if not (total := sum(1 for _ in listing)):
        raise InputError(f"{job.source} holds no .npy, .npz, .pb or picture file, and no sound")
    # The model's inputs are not known yet, so every reading of NAME=FILE counts.
    others = [Path(job.model), *(file for text in job.named for file in named_readings(text).values())]
    others += [labels.path] if labels else []
    refuse_overwrites(job, listing, others)
    if table:
        refuse_overwriting("--table", table.path, chain(others, (job.source / name for name in listing)))
    job.destination.mkdir(parents=True, exist_ok=True)
    # Whichever of these outlasts the job belongs to a killed one, and to none that runs beside it.
    leftovers = list(job.destination.glob(partial_pattern()))

    reports: dict[str, dict[str, Any]] = {}
    if scheduler:
        from clinfer.tools.jobs.cluster import run_on_cluster

        outcomes = run_on_cluster(job, listing, total, scheduler, device, reports)
    else:
        from clinfer.tools.jobs.local import run_locally

        wanted = str(SessionConfig.of(device=device).device or "")
        devices = [part for part in wanted.split(",") if part.strip()] or [""]
        outcomes = run_locally(job, listing, devices, reports, total)

    counts, told = {"done": 0, "up_to_date": 0, "failed": 0}, set[str]()
    count, began = 0, time.perf_counter()
    with closing(outcomes), Status(total) as status:
        for count, outcome in enumerate(outcomes, 1):
            counts[outcome.state] += 1
            for message in outcome.messages:
                if outcome.state == "failed":
                    tell(f"error: {message}")
                elif message not in told and len(told) < _MOST_NOTES:
                    told.add(message)
                    tell(f"note: {message}")
            if (top or table) and outcome.state != "failed":
                _rank(job, outcome.name, next(iter(reports.values())), reporting, table)
            status(_progress(count, total, time.perf_counter() - began), count)
    if scheduler:
        leftovers += job.destination.glob(partial_pattern(job.key))  # a lost worker's
    for leftover in leftovers:
        leftover.unlink(missing_ok=True)
    if table:
        table.save()

    if counts["done"] and job.preprocessing.concerns_pictures and not any(map(is_preprocessing_note, told)):
        tell("warning: options for pictures were given, and no file that was run is a picture")
    seconds = time.perf_counter() - started
    strangers = listing.ignored if isinstance(listing, Listing) else 0
    ignored = f"; {strangers} of other kinds ignored" if strangers else ""
    tell(
        f"{count} files in {seconds:.1f} s: {counts['done']} done, "
        f"{counts['up_to_date']} up to date, {counts['failed']} failed{ignored}"
    )
    if json:
        files = {"total": count, **counts, "ignored": strangers}
        timings = {"total": round(1000 * seconds, 3)}
        show_json(
            {**_combined(list(reports.values())), "model": job.model, "timings_ms": timings, "files": files}
        )
    if counts["failed"]:
        raise typer.Exit(InputError.exit_status)
