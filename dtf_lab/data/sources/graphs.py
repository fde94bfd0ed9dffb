"""Cut a collection's task graph down to a few partitions at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from dask.core import toposort

from dtf_lab.common.dask_internals import convert_legacy_graph

Graph = dict[Any, Any]

_MANY = 3
_FEW_TO_KEEP = 8


def materialize(collections: Sequence[Any]) -> Graph:
    graph: Graph = {}
    for collection in collections:
        graph.update(convert_legacy_graph(dict(collection.__dask_graph__())))
    return graph


def _needs(task: Any) -> Iterable[Any]:
    return getattr(task, "dependencies", ())


def cull(graph: Graph, keys: Iterable[Any]) -> Graph:
    """The tasks behind `keys`, found in time proportional to their own number."""
    found: Graph = {}
    pending = list(keys)
    while pending:
        key = pending.pop()
        if key not in found and key in graph:
            found[key] = graph[key]
            pending.extend(_needs(graph[key]))
    return found


def _spread(order: Iterable[Any], seeds: dict[Any, set[Any]], edges: Graph) -> set[Any]:
    """The keys that at least `_MANY` seeds reach along `edges`."""
    reached: dict[Any, set[Any]] = {}
    for key in order:
        own = set(seeds.get(key, ()))
        for other in edges[key]:
            if len(own) < _MANY:
                own |= reached[other]
        reached[key] = own
    return {key for key, own in reached.items() if len(own) >= _MANY}


def worth_keeping(graph: Graph, outputs: Sequence[Sequence[Any]]) -> list[Any]:
    """The keys to hold in Dask's memory so that upstream work is not repeated for every group.

    A task that reads many partitions and serves many is such a key: a mean, say. Where there are
    a lot of them, or a shuffle, the partitions themselves are held, and Dask spills them to disk.
    """
    needs = {key: [d for d in _needs(task) if d in graph] for key, task in graph.items()}
    serves: Graph = {key: [] for key in graph}
    for key, dependencies in needs.items():
        for dependency in dependencies:
            serves[dependency].append(key)
    order = toposort(graph, dependencies=needs)
    wide_in = _spread(order, {key: {key} for key in graph if not needs[key]}, needs)
    ends = {key: {number} for number, keys in enumerate(outputs) for key in keys}
    shared = wide_in & _spread(reversed(order), ends, serves)
    frontier = [key for key in shared if any(user not in shared for user in serves[key])]
    if len(frontier) > _FEW_TO_KEEP or any("shuffle-barrier" in str(key) for key in graph):
        return list(ends)
    return frontier
