"""A dataset's graph: what it says of the dataset, and how it reaches another process."""

from __future__ import annotations

import importlib
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from dtf_lab.common import pickling
from dtf_lab.common.errors import ArgumentError
from dtf_lab.networks.pipelines import data_internals, python_functions

_SEED_GENERATOR = "DummySeedGenerator"
_OWN_STATE = {"Shuffle": _SEED_GENERATOR, "Random": _SEED_GENERATOR, "Cache": "DummyMemoryCache"}
_OP_LIBRARIES = ("tensorflow_text", "tensorflow_io")


def steps_of(dataset: Any) -> Iterator[Any]:
    """Yield a dataset and all that it is made from, the last step first."""
    yield dataset
    for earlier in data_internals.dataset_inputs(dataset):
        yield from steps_of(earlier)


def batch_rows(dataset: Any) -> int:
    """Return the size of the dataset's last `batch`, or 0 if it has none."""
    return next(filter(None, map(data_internals.batch_size, steps_of(dataset))), 0)


def unseeded_shuffles(dataset: Any) -> set[bool]:
    """For the shuffles that have no seed, return whether they shuffle anew in each pass."""
    found = filter(None, map(data_internals.shuffle_settings, steps_of(dataset)))
    return {anew for seeds, anew in found if not any(seeds)}


def seed_generator(shuffled: Any) -> Any:
    """Return the handle from which a shuffle takes each pass's seeds. Only its graph has it."""
    graph = tf.compat.v1.GraphDef.FromString(data_internals.graph_of(shuffled))
    nodes = {node.name: node for node in graph.node}
    end = next(node for node in graph.node if node.op == "_Retval")
    handle = nodes[nodes[end.input[0]].input[4]].attr["value"].tensor
    return tf.io.parse_tensor(handle.SerializeToString(), tf.resource)


def _renew_state(graph: Any) -> None:
    """Replace the seed generators and caches of the process that made the graph."""
    nodes = {node.name: node for node in graph.node}
    for node in nodes.values():
        kind = re.sub(r"Dataset(V\d+)?$", "", node.op)
        for place, name in enumerate(node.input) if kind in _OWN_STATE else ():
            attributes = nodes[name.split(":")[0]].attr
            if "dtype" in attributes and attributes["dtype"].type == tf.resource:
                new = graph.node.add(name=f"dtf_lab_{len(graph.node)}", op=_OWN_STATE[kind])
                node.input[place] = new.name


@dataclass(frozen=True)
class PackedDataset:
    """A dataset for a detached fit: its graph, and the Python functions that this calls."""

    graph: bytes
    specs: Any
    functions: pickling.Pickled
    libraries: list[str]  # The modules that register further ops.

    @classmethod
    def of(cls, dataset: Any) -> PackedDataset:
        if False in unseeded_shuffles(dataset):
            raise ArgumentError(
                "The dataset has a fixed shuffle with no seed, so a detached fit would shuffle and "
                "split it otherwise than this process does. Give that shuffle a seed=."
            )
        try:
            content = data_internals.graph_of(dataset)
            functions = python_functions.pack(tf.compat.v1.GraphDef.FromString(content))
        except (tf.errors.OpError, ArgumentError, ValueError) as error:
            cause = " ".join(str(error).split())[:200]
            raise ArgumentError(
                f"The dataset cannot be sent to a detached fit: {cause} Pass a function that "
                "returns it, or pass its arrays themselves."
            ) from error
        libraries = [name for name in _OP_LIBRARIES if name in sys.modules]
        return cls(content, dataset.element_spec, functions, libraries)

    def unpacked(self) -> Any:
        for name in self.libraries:
            importlib.import_module(name)
        graph = tf.compat.v1.GraphDef.FromString(self.graph)
        _renew_state(graph)
        called = python_functions.attach(graph, self.functions)
        dataset = data_internals.dataset_of(graph.SerializeToString(), self.specs)
        dataset.dtf_lab_functions = called
        return dataset
