"""Cheap calls of traced functions, and the choice of when XLA is worth its compile time."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dtf_lab.common.logs import logger
from dtf_lab.networks import tf_internals

# XLA takes about a second to compile a step, and saves a small model about 0.2 ms in each.
_LEAST_STEPS = 4000
# Past this many multiplications in a step, TensorFlow's own CPU kernels are as fast.
_MOST_WORK = 12_000_000
# The first steps run without XLA, so that training starts at once and errors keep their messages.
PLAIN_STEPS = 64
# XLA ignores assertions and bad indices, and it is slow at recurrences and at sparse updates.
_UNFIT_FOR_XLA = re.compile(
    r"Assert|CheckNumerics|Print|PyFunc|Gather|Scatter|Segment|Sparse|While|String|Table"
    r"|Unique|^Where$|^Random|Summary|Cudnn"
)
_SLOW_ON_CPU = re.compile("Conv|Pool")


def operations(concrete: Any) -> list[Any]:
    graph = concrete.graph.as_graph_def()
    return [*graph.node, *(node for f in graph.library.function for node in f.node_def)]


def may_print(concrete: Any) -> bool:
    return any(op.op.startswith("Print") or "PyFunc" in op.op for op in operations(concrete))


def has_gpu() -> bool:
    return bool(tf.config.list_logical_devices("GPU"))


def single_threaded() -> bool:
    return tf.config.threading.get_intra_op_parallelism_threads() == 1 and not has_gpu()


class Call:
    """A function of NumPy arrays, traced at its first call."""

    def __init__(
        self, function: Callable[..., Any], specs: Sequence[Any], xla: bool = False
    ) -> None:
        self._traced, self._specs = tf.function(function, autograph=False, jit_compile=xla), specs
        self._call: Callable[..., list[NDArray[Any]]] | None = None

    def prepare(self) -> None:
        concrete = self._traced.get_concrete_function(*self._specs)
        # This executor saves a hand-over for each op, but can deadlock on a loop or a branch.
        branches = any(op.op.endswith(("If", "While", "Case")) for op in operations(concrete))
        executor = "SINGLE_THREADED_EXECUTOR" if single_threaded() and not branches else ""
        self._call = tf_internals.caller(concrete, executor)
        self._optimise = partial(tf_internals.optimize_graph, concrete, executor)

    def __call__(self, *arrays: Any) -> list[NDArray[Any]]:
        if self._call is None:
            self.prepare()
        assert self._call is not None
        return self._call(*arrays)

    def warm_up(self) -> None:
        """Have TensorFlow optimise the graph now."""
        if self._call is None:
            self.prepare()
        self._optimise()


def is_heavy(work: int) -> bool:
    """Whether a step of `work` multiplications spends its time in kernels, not between them."""
    return work > _MOST_WORK


def xla_pays_off(steps: int, work: int, concrete: Any = None) -> bool:
    """Whether XLA would win back its compile time over `steps` steps of `work` multiplications.

    Nothing is timed, so that all workers decide alike.
    """
    if steps < _LEAST_STEPS:
        return False
    ops = operations(concrete) if concrete else []
    if not has_gpu() and (is_heavy(work) or any(_SLOW_ON_CPU.search(op.op) for op in ops)):
        return False
    # The gradient of a mean picks sizes out of a shape, which no data can make fail.
    shapes = {op.name for op in ops if op.op == "Shape"}
    return not any(
        _UNFIT_FOR_XLA.search(op.op)
        and not (op.op == "GatherV2" and op.input[0].split(":")[0] in shapes)
        for op in ops
    )


class XlaCall:
    """A function compiled by XLA. A call returns None if XLA refuses it, and it is then dropped."""

    def __init__(self, function: Callable[..., Any], specs: Sequence[Any], wanted: bool) -> None:
        self._call = Call(function, specs, xla=True) if wanted else None
        self._specs, self._has_run = specs, False

    def warm_up(self, *last: Any) -> None:
        """Compile it now, for zeros and then the `last` arguments. These must change nothing."""
        if self._call:
            self(*zeros(self._specs[: len(self._specs) - len(last)]), *last)

    def due(self, steps_made: int) -> bool:
        """Whether to use it after so many steps."""
        return self._call is not None and steps_made >= PLAIN_STEPS

    def __call__(self, *arrays: Any) -> list[NDArray[Any]] | None:
        assert self._call is not None
        try:
            results = self._call(*arrays)
        except (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError):
            if self._has_run:
                raise
            logger.info("XLA cannot compile this step; training goes on without.", exc_info=True)
            self._call = None
            return None
        self._has_run = True
        return results


def with_rows(specs: Sequence[Any], rows: int) -> list[Any]:
    return [tf.TensorSpec((rows, *spec.shape[1:]), spec.dtype) for spec in specs]


def zeros(specs: Sequence[Any]) -> list[NDArray[Any]]:
    """Return zeros for each spec, with 0 for any size that is left open."""
    return [np.zeros([n or 0 for n in spec.shape], spec.dtype.as_numpy_dtype) for spec in specs]
