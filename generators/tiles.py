"""Times every GPU tile on a spread of products, and fits the costs that choose among them.

python -m generators.tiles measure times.json     on the GPU; a minute for each kind, with 16 cores
python -m generators.tiles fit times.json         rewrites clinfer/schedule/tiles.json
"""

import argparse
import json
import multiprocessing
from collections import defaultdict
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pyopencl as cl

from clinfer.ir import expr as ex
from clinfer.ir.builder import Builder
from clinfer.ir.layers import Network, Window
from clinfer.ir.packed import PackedMatMul, PackedWeights
from clinfer.ir.tensor import allocate, constant
from clinfer.passes.fusion import fuse_into_producers
from clinfer.plan.device_info import DeviceInfo
from clinfer.plan.options import Options
from clinfer.schedule.matmul_choice import TILE_TABLE, Choice, Problem, candidates, cost_terms
from clinfer.schedule.scheduler import schedule

BATCHES = (1, 4, 32)
# (output side, channels, filters, window, stride)
CONVS = [(112, 4, 64, 7, 2), (112, 4, 32, 3, 2), (14, 4, 768, 16, 16)]
for side, width in ((56, 64), (28, 128), (14, 256), (7, 512)):
    CONVS += [(side, width, width, 3, 1), (side, width // 2, width, 3, 2), (side, width, width, 1, 1)]
    CONVS += [
        (side, width, 4 * width, 1, 1),
        (side, 4 * width, width, 1, 1),
        (side, 4 * width, 2 * width, 1, 1),
    ]
for side, width in ((112, 16), (56, 24), (28, 32), (14, 64), (14, 96), (7, 160), (7, 320)):
    CONVS += [(side, width, 6 * width, 1, 1), (side, 6 * width, width, 1, 1)]
for side in (56, 28, 14):
    CONVS += [(side, 128, 32, 3, 1), (side, 10752 // side, 128, 1, 1)]
for side, width in ((128, 128), (64, 320), (32, 640), (16, 1280), (8, 1280)):
    CONVS += [(side, width, width, 3, 1)]
CONVS += [(64, 96, 32, 3, 1), (64, 192, 64, 3, 1), (128, 64, 4, 3, 1)]
# (tokens, depth, columns)
MATMULS = [(1, 512, 1000), (1, 2048, 1000)]
ENCODERS = [(128, 384), (197, 768), (49, 768), (196, 384), (784, 192), (3136, 96)]
for tokens, width in [*ENCODERS, (320, 1024), (600, 512), (1400, 384)]:
    MATMULS += [(tokens, width, n * width) for n in (1, 3, 4)] + [(tokens, 4 * width, width)]
PACKED_MATMULS = [
    (tokens, depth, cols)
    for tokens in (8, 24, 64, 200, 512, 1024)
    for width in (576, 1024, 2048, 4096)
    for depth, cols in ((width, width), (width, width // 4), (width, 3 * width), (3 * width, width))
]
KINDS = ["tensor fp16", "tensor fp32", "tensor packed"]
KINDS += [f"{form}{arithmetic}" for form in ("tiled", "register") for arithmetic in ("", " half", " byte")]


def _network(dtype: type, is_packed: bool) -> Network:
    """Every product reads the one input, which stays in cache as a fresh activation would."""
    g, source = Builder(), allocate((40 << 20,), dtype)
    pool = np.random.default_rng(0).standard_normal(4 << 20, np.float32).astype(dtype) / 32
    results = {}

    def operands(shape, weight_shape):
        weight = constant(np.resize(pool, weight_shape), label=str(weight_shape))
        return source.slice(0, 0, int(np.prod(shape))).viewed(shape), weight

    def finish(y, bias_shape):
        bias = constant(pool[: bias_shape[0]].reshape(bias_shape))
        results[str(len(results))] = g.map(lambda v, b: ex.maximum(v + b, 0), y, bias)

    for tokens, depth, cols in PACKED_MATMULS if is_packed else ():
        codes = np.random.default_rng(2).integers(0, 256, (cols, depth // 2), np.uint8)
        scales = np.full((cols, depth // 32), 0.01, np.float16)
        weights = PackedWeights(
            f"{depth}x{cols}", depth, 4, 32, lambda codes=codes: codes, scales, np.array(8.0)
        )
        x, y = source.slice(0, 0, tokens * depth).viewed((tokens, depth)), allocate((tokens, cols), dtype)
        finish(
            g.emit(PackedMatMul(output=y.value, expr=ex.accumulator(y.dtype), a=x, weights=weights), y),
            (cols,),
        )
    for batch in () if is_packed else BATCHES:
        for side, channels, filters, size, stride in CONVS:
            if batch * (side * stride) ** 2 * channels > source.size:
                continue
            pad = size // 2 if size % 2 else 0
            x, weight = operands(
                (batch, side * stride, side * stride, channels), (filters, size, size, channels)
            )
            window = Window((size, size), (stride, stride), (1, 1), (pad, pad), (side, side))
            finish(g.conv2d(x.move_axis(3, 1), weight.move_axis(3, 1), window, 1), (filters, 1, 1))
        for tokens, depth, cols in (x for x in MATMULS if batch * x[0] * x[1] <= source.size):
            x, weight = operands((batch * tokens, depth), (cols, depth))
            finish(g.matmul(x, weight.permute((1, 0))), (cols,))
    return Network(tuple(fuse_into_producers(Network(tuple(g.layers), {}, results))), {"x": source}, {})


def _measure(kind: str, tiles: list[dict], lock) -> dict:
    from clinfer.engine.device.executor import Engine
    from clinfer.runtime.devices import choose_device

    dtype = np.float16 if kind.endswith(("fp16", "half", "byte", "packed")) else np.float32
    options = Options(
        precision="fp16" if dtype == np.float16 else "fp32",
        round_activations=True,
        disable=("megakernel",) if kind.startswith("tensor") else ("matrix", "megakernel"),
    )
    engine = Engine(choose_device("gpu"), options, profiling=True)
    network = _network(dtype, is_packed=kind.endswith(("byte", "packed")))
    feeds = {"x": np.tile(np.random.default_rng(1).standard_normal(1 << 20).astype(dtype), 40)}
    whole = schedule(network, engine.info, engine.options)
    problems, keys = whole.problems, [layer.problem for layer in whole.plan.layers]
    allowed = {key: candidates(problem, engine.info) for key, problem in problems.items()}
    ballast = [cl.Buffer(engine.device.context, cl.mem_flags.READ_WRITE, 512 << 20) for _ in range(2)]
    rows = []
    for tile in tiles:
        for splits in sorted({choice.splits for choices in allowed.values() for choice in choices}):
            choice = replace(Choice(**tile), splits=splits)
            tuning = {key: asdict(choice) for key in problems if choice in allowed[key]}
            if not tuning:
                continue
            chosen = replace(
                network, layers=tuple(x for x, key in zip(network.layers, keys) if key in tuning)
            )
            scheduled = schedule(chosen, engine.info, engine.options, tuning)
            engine.programs.prepare(scheduled.plan.kernels)
            executable = engine.replay(engine.load(scheduled.plan, scheduled.contents))
            with lock:
                executable.run(feeds)
                times = np.zeros((3, len(chosen.layers)))
                for repeat in times:
                    # Busy with these copies, the GPU lets the host get ahead, and then runs without gaps.
                    copies = [cl.enqueue_copy(engine.queue, *ballast) for _ in range(12)]
                    events = [copies[-1], *executable.enqueue()]
                    engine.queue.finish()
                    for launch, before, event in zip(scheduled.plan.launches, events, events[1:]):
                        repeat[launch.layer] += (event.profile.end - before.profile.end) / 1000
            for layer, time in zip(scheduled.plan.layers, np.median(times, axis=0)):
                rows.append([kind, tile, splits, asdict(problems[layer.problem]), round(time, 2)])
    return {"device": asdict(engine.info), "rows": rows}


def measure(path: Path, kinds: list[str]) -> None:
    table = json.loads(TILE_TABLE.read_text())
    spawn = multiprocessing.get_context("spawn")
    with spawn.Manager() as manager, spawn.Pool() as pool:
        lock = manager.Lock()
        jobs = [
            (k, [e["choice"] for e in table[k][i : i + 2]], lock)
            for k in kinds
            for i in range(0, len(table[k]), 2)
        ]
        parts = pool.starmap(_measure, jobs, chunksize=1)
    path.write_text(json.dumps({"device": parts[0]["device"], "rows": [r for p in parts for r in p["rows"]]}))


def _non_negative_fit(terms: np.ndarray, times: np.ndarray, weights: np.ndarray) -> np.ndarray:
    from scipy.optimize import nnls

    return nnls(terms * (weights / times)[:, None], weights)[0]


def fit(path: Path) -> None:
    measured, table = json.loads(path.read_text()), json.loads(TILE_TABLE.read_text())
    device = DeviceInfo(**measured["device"])
    samples = defaultdict(list)
    best: dict[tuple[str, str, Problem], float] = defaultdict(lambda: np.inf)
    for kind, tile, splits, fields, time in measured["rows"]:
        problem, choice = Problem(**fields), replace(Choice(**tile), splits=splits)
        time += 3 * (not choice.is_on_tensor_cores and splits > 1)  # a second launch costs the host too
        samples[kind, json.dumps(tile)].append((problem, cost_terms(problem, choice, device), time))
        for rivals in ("all", tile["variant"]):
            best[kind, rivals, problem] = min(best[kind, rivals, problem], time)
    for kind in {kind for kind, _ in samples}:
        picks: dict[Problem, tuple[float, float]] = {}
        for entry in table[kind]:
            problems, terms, times = zip(*samples[kind, json.dumps(entry["choice"])])
            matrix = np.array([list(row.values()) for row in terms], float)
            # A cost must be right where its tile is a contender. Most GPUs have no warpgroups to lose to.
            rivals = "tensor" if entry["choice"]["variant"] == "tensor" else "all"
            weights = np.array([best[kind, rivals, problem] / time for problem, time in zip(problems, times)])
            cost = _non_negative_fit(matrix, np.array(times), weights)
            entry["cost"] = {name: float(f"{weight:.4g}") for name, weight in zip(terms[0], cost)}
            for problem, estimate, time in zip(problems, matrix @ cost, times):
                picks[problem] = min(picks.get(problem, (np.inf, 0)), (estimate, time))
        losses = np.array([time / best[kind, "all", problem] for problem, (_, time) in picks.items()])
        print(f"{kind}: the chosen tile takes {losses.mean():.3f} of the best, at worst {losses.max():.2f}")
    sections = (
        f' "{k}": [\n' + ",\n".join(f"  {json.dumps(e)}" for e in v) + "\n ]" for k, v in table.items()
    )
    TILE_TABLE.write_text("{\n" + ",\n".join(sections) + "\n}\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=("measure", "fit"))
    parser.add_argument("times", type=Path)
    parser.add_argument(
        "--kind", action="append", help="a section of tiles.json; default: all that have costs"
    )
    arguments = parser.parse_args()
    if arguments.action == "measure":
        measure(arguments.times, arguments.kind or KINDS)
    else:
        fit(arguments.times)
