"""`clinfer cache`."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from clinfer.cli import options
from clinfer.cli.layout import tell_notes
from clinfer.cli.terminal import show, show_json, tell
from clinfer.errors import ClinferError
from clinfer.plan.options import MEMS, PRECISIONS, SessionConfig

if TYPE_CHECKING:
    from clinfer.cache.store import Store
    from clinfer.tools.cache.warm import Request

app = typer.Typer(no_args_is_help=True, help="Fill, show, empty and carry the cache of compiled models.")

Models = Annotated[
    list[str] | None,
    Argument(metavar="[MODEL]...", help="Default: the built-in models, and all that the cache remembers."),
]
Mems = Annotated[list[str] | None, Option(metavar="|".join(MEMS), help="Repeat it to warm several.")]
Precisions = Annotated[
    list[str] | None, Option(metavar="|".join(PRECISIONS), help="Repeat it to warm several.")
]
Archive = Annotated[Path, Argument(metavar="FILE")]


def _choices(given: list[str] | None) -> Sequence[str | None]:
    return list(dict.fromkeys(choice for text in given for choice in text.split(","))) if given else [None]


def _remembered(store: "Store", device: str | None) -> list[tuple[str | None, "Request"]]:
    from clinfer.runtime.devices import all_devices, choose_device
    from clinfer.tools.cache.warm import remembered, still_exists

    devices = [choose_device(device)] if device else reversed(all_devices())
    indexes = {found.info.name: str(found.index) for found in devices}
    chosen = choose_device(device)
    indexes[chosen.info.name] = str(chosen.index)
    requests = [(indexes[name], request) for name, request in remembered(store) if name in indexes]
    for model in sorted({request.model for _, request in requests if not still_exists(request)}):
        tell(f"note: skipping {model}, which is no longer there")
    return [(index, request) for index, request in requests if still_exists(request)]


@app.command()
@options.with_session_flags(without=("mem", "precision", "use_cache", "require_cache"))
def warm(
    models: Models = None,
    mem: Mems = None,
    precision: Precisions = None,
    *,
    keywords: options.Keywords,
    shape: options.Shapes = None,
    dim: options.DimLists = None,
    json: options.Json = False,
) -> None:
    """Prepare models, so that their next start compiles nothing. Repeat --shape or --dim for more sizes."""
    from clinfer.cache import drivers
    from clinfer.cache.listing import shapes_text
    from clinfer.cache.store import Store
    from clinfer.engine import builtin
    from clinfer.tools.cache import warm as warming
    from clinfer.tools.inputs.dims import alternatives

    device, store = keywords.pop("device", None), Store(keywords.pop("cache_dir", None))
    settings = [
        keywords | SessionConfig.of(**keywords, mem=storage, precision=width).plan_options.changed
        for storage, width in product(_choices(mem), _choices(precision))
    ]
    drivers.settle(store)
    combinations = product(
        map(options.model_file, models or builtin.NAMES),
        settings,
        alternatives(shape),
        alternatives(dim, has_lists=True),
    )
    requests = [(device, warming.Request(*combination)) for combination in combinations]
    if not models:
        requests += _remembered(store, device)

    results: list[dict[str, Any]] = []
    failures: list[ClinferError] = []
    for number, (where, request) in enumerate(requests, 1):
        tell(f"[{number}/{len(requests)}] warming {request.model}")
        started = time.perf_counter()
        try:
            warmed = warming.warm(request, store, where)
        except ClinferError as error:
            if len(requests) == 1:
                raise
            tell(f"error: {request.model}: {error}")
            failures.append(error)
            continue
        results.append(asdict(warmed) | {"seconds": round(time.perf_counter() - started, 3)})
        tell_notes(warmed.notes)
        if not json:
            work = (
                f"compiled {warmed.programs_compiled} programs"
                if warmed.programs_compiled
                else "nothing to compile"
            )
            ranges = " ".join(f"{name}={sizes}" for name, sizes in warmed.ranges.items())
            sizes = f"{ranges} in {warmed.plans} plans" if ranges else shapes_text(warmed.inputs)
            what = f"{warmed.model} {sizes}, {warmed.precision}, {warmed.mem}"
            show(f"{what}: {work}, {results[-1]['seconds']:.1f} s")
    if json:
        compiled = sum(result["programs_compiled"] for result in results)
        show_json({"results": results, "programs_compiled": compiled, "failed": len(failures)})
    if failures:
        raise typer.Exit(max(error.exit_status for error in failures))


@app.command()
def info(
    cache_dir: options.CacheDir = None,
    details: Annotated[bool, Option("--details", "--verbose", "-v", help="A line for each entry.")] = False,
    json: options.Json = False,
) -> None:
    """Show the cache's size, with a line for each model."""
    from clinfer.cache.listing import by_model, rows
    from clinfer.cache.settings import size_text
    from clinfer.cache.store import Store

    store = Store(cache_dir)
    entries = rows(store)
    total = sum(row.bytes for row in entries)
    if json:
        listed = [asdict(row) for row in entries]
        show_json({"path": str(store.root), "bytes": total, "limit_bytes": store.limit, "entries": listed})
        return
    show(f"{store.root}: {size_text(total)} of {size_text(store.limit)}")
    for row in entries if details else by_model(entries):
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(row.last_used))
        show(f"{row.kind:9}{size_text(row.bytes):>11}  {used}  {row.serves}")


@app.command()
def clear(
    cache_dir: options.CacheDir = None,
    tunings: Annotated[bool, Option("--tunings", help="Also remove what `clinfer tune` measured.")] = False,
    json: options.Json = False,
) -> None:
    """Remove what clinfer wrote in the cache, and nothing else."""
    from clinfer.cache.settings import size_text
    from clinfer.cache.store import Store

    store = Store(cache_dir)
    freed = store.clear(tunings)
    if any(store.driver_files()):
        tell("note: the drivers' own files were kept, since another process is using them")
    if store.tuning_files():
        tell("note: the tunings were kept; --tunings removes them too")
    _finish(json, {"bytes": freed}, f"removed {size_text(freed)} from {store.root}")


@app.command()
def export(file: Archive, cache_dir: options.CacheDir = None, json: options.Json = False) -> None:
    """Pack the cache into FILE, for a machine with the same device and driver."""
    from clinfer.cache.archive import export_cache
    from clinfer.cache.store import Store

    count = export_cache(Store(cache_dir), file)
    _finish(json, {"files": count}, f"packed {count} files into {file}")


@app.command("import")
def import_(file: Archive, cache_dir: options.CacheDir = None, json: options.Json = False) -> None:
    """Unpack what `cache export` packed. It holds executable code: trust FILE as you would a program."""
    from clinfer.cache.archive import import_cache
    from clinfer.cache.store import Store

    store = Store(cache_dir)
    count = import_cache(store, file)
    _finish(json, {"files": count}, f"unpacked {count} files into {store.root}")


def _finish(json: bool, record: dict[str, int], line: str) -> None:
    if json:
        show_json(record)
    else:
        show(line)
