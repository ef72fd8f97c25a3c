"""Shares a matmul among a CPU's cores, in blocks as large as allows the cores to end together."""

from collections.abc import Iterator
from math import gcd

from clinfer.ir.extent import exceeds, is_free, least, select
from clinfer.ir.tensor import ceil_div, round_up
from clinfer.schedule.matmul_choice import Choice, Problem


def _cuts(down: int, across: int, cores: int, are_free: bool) -> Iterator[tuple[int, int]]:
    """Numbers of blocks to try, given the fewest. Formulas can afford only a few."""
    if not are_free:
        yield from ((down + more, across + wider) for more in range(2 * cores) for wider in range(2 * cores))
        return
    for shares in sorted({1, gcd(cores, 2), gcd(cores, 4), cores}):
        yield round_up(down, cores // shares), round_up(across, shares)


def cpu_blocks(problem: Problem, choice: Choice, cores: int) -> tuple[int, int, int]:
    """Rows and panels in a block, and the number of blocks."""
    row_tiles, panels = ceil_div(problem.rows, choice.item_rows), ceil_div(problem.cols, choice.item_cols)
    fewest_down = ceil_div(row_tiles, choice.tile_rows // choice.item_rows)
    fewest_across = ceil_div(panels, choice.tile_cols // choice.item_cols)
    are_free = is_free(row_tiles, panels, problem.batches)

    def count(tiles: int, width: int) -> int:
        return problem.batches * ceil_div(row_tiles, tiles) * ceil_div(panels, width)

    options = []
    for down, across in _cuts(fewest_down, fewest_across, cores, are_free):
        tiles, width = ceil_div(row_tiles, down), ceil_div(panels, across)
        # Beyond its sums, a block pays for fetching its rows of A and its panels of B.
        time = ceil_div(count(tiles, width), cores) * (10 * tiles * width + 3 * tiles + 15 * width)
        options.append((time, count(tiles, width), tiles, width))
    best, _, tiles, width = options[0] if are_free else min(options)
    for time, _, other_tiles, other_width in options[1:] if are_free else ():
        is_better = exceeds(best, time)
        tiles, width = (select(is_better, *pair) for pair in ((other_tiles, tiles), (other_width, width)))
        best = least(best, time)
    return tiles * choice.item_rows, width, count(tiles, width)
