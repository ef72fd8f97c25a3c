"""Runs a model on a table's rows, a block at a time."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from clinfer.engine.model import Model
from clinfer.errors import ClinferError, InputError
from clinfer.files.tables.reading import Block, Expectations, TableReader
from clinfer.ir.graph import Graph, Node, Port, all_nodes
from clinfer.ir.tensor import Array

_MOST_ROWS, _MOST_ELEMENTS = 8192, 1 << 24  # in a block, and in its widest tensor
_AS_WIDE_AS_A_ROW = ("ngram_indexes", "cats_int64s", "coefficients")  # attributes
_MISSING_BRANCHES = "nodes_missing_value_tracks_true"


def _after(graph: Graph, name: str) -> Iterator[Node]:
    """The nodes that an input has a say in."""
    reached = {name}
    for node in all_nodes(graph):
        if not reached.isdisjoint(node.reads):
            reached.update(node.outputs)
            yield node


def _takes_gaps(node: Node) -> bool:
    return node.op in ("Imputer", "IsNaN") or bool(np.any(node.attributes.get(_MISSING_BRANCHES, 0)))


def expectations(graph: Graph, ports: Sequence[Port]) -> Expectations:
    """A column that is also split into words is free text, and has no categories."""
    categories, take_gaps = {}, set()
    for port in ports:
        nodes = list(_after(graph, port.name))
        if any(map(_takes_gaps, nodes)):
            take_gaps.add(port.name)
        coder = next((node for node in nodes if node.op == "CodeStrings"), None)
        if coder and not any(node.op in ("Tokenizer", "MurmurHash3") for node in nodes):
            categories[port.name] = coder.attributes["table"]
    return Expectations(categories, take_gaps)


def block_rows(graph: Graph) -> int:
    """The widest tensor is judged by the weights: a vocabulary, say, or the neighbours to compare with."""
    widths = [size for array in graph.initializers.values() for size in array.shape]
    widths += [len(node.attributes.get(name, ())) for node in all_nodes(graph) for name in _AS_WIDE_AS_A_ROW]
    return min(max(_MOST_ELEMENTS // max([*widths, 1]), 1), _MOST_ROWS)


class TableRun:
    """`shared` holds the inputs that every row has in common."""

    def __init__(self, session: Model, ports: Sequence[Port], shared: Mapping[str, Array]) -> None:
        self._session, self._shared = session, shared
        if odd := [port.name for port in ports if port.containers]:
            raise InputError(f"input {odd[0]!r} is no tensor, so a table cannot give it")
        self._scalars = {port.name for port in ports if port.shape == ()}
        sizes = (port.shape[0] if port.shape else 1 for port in ports if port.shape is not None)
        self._fixed = next((size for size in sizes if isinstance(size, int)), 0)  # rows of each run

    def _run(self, feeds: Mapping[str, Array], start: int, stop: int) -> dict[str, Array]:
        count = self._fixed or stop - start
        rows = np.minimum(np.arange(start, start + count), stop - 1)  # the last fills a fixed size up
        given = {name: x[rows].reshape(()) if name in self._scalars else x[rows] for name, x in feeds.items()}
        results = {}
        for port, value in zip(self._session.outputs, self._session.run(None, given | dict(self._shared))):
            if count == 1 and isinstance(value, np.ndarray) and value.shape[:1] != (1,):
                value = value[None]
            if not isinstance(value, np.ndarray) or value.shape[:1] != (count,):
                raise ClinferError(f"output {port.name!r} does not have a row for each row of the table")
            results[port.name] = value[: stop - start]
        return results

    def _blamed(
        self, reader: TableReader, block: Block, start: int, stop: int, error: InputError
    ) -> InputError:
        """The first row that fails, found by halving."""
        while stop - start > 1:
            middle = (start + stop) // 2
            try:
                self._run(block.feeds, start, middle)
                start = middle
            except InputError as narrower:
                stop, error = middle, narrower
        return InputError(f"{reader.where_unknown(block.rows[start])}: {error}")

    def results(self, reader: TableReader, most: int) -> Iterator[dict[str, Array]]:
        for block in reader.blocks(most):
            count, parts = len(block.rows), []
            for start in range(0, count, self._fixed or count):
                stop = min(start + (self._fixed or count), count)
                try:
                    parts.append(self._run(block.feeds, start, stop))
                except InputError as error:
                    raise self._blamed(reader, block, start, stop, error) from None
            if any(
                part[name].shape[1:] != array.shape[1:] for part in parts for name, array in parts[0].items()
            ):
                raise ClinferError("the results' rows differ in length, so no table can hold them")
            yield {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def ranked(scores: Array, count: int, names: Sequence[str] | None) -> dict[str, Array]:
    """Columns for each row's best classes, with the titles that a job's table has."""
    scores = scores.reshape(len(scores), -1)
    order, columns = np.argsort(-scores.astype(np.float64), axis=1, kind="stable")[:, :count], {}
    for rank, best in enumerate(order.T, 1):
        columns[f"class_{rank}"] = best
        columns |= {f"label_{rank}": np.array(names, object)[best]} if names else {}
        columns[f"score_{rank}"] = scores[np.arange(len(scores)), best]
    return columns
