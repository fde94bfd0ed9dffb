"""Trace a fit's step, and find in it what the planner must know."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from dtf_lab.networks import hub, keras_internals
from dtf_lab.networks.sharded_embedding import sharded_layers
from dtf_lab.networks.state import Division, StepFacts, TrainerSetup
from dtf_lab.networks.tracing import tracing, work
from dtf_lab.networks.tracing.embeddings import Lookup
from dtf_lab.node.training import calls, dividing, steps


def traced(setup: TrainerSetup, lookup: Lookup, on_built: Callable[[], None]) -> tracing.Trace:
    """Leave the number of rows open, so that batches can be divided, unless the step needs it."""
    build = partial(
        tracing.build,
        setup.blueprint,
        seed=setup.seed,
        class_weight=setup.class_weight,
        lookup=lookup,
        for_dividing=True,
        on_built=on_built,
    )
    with contextlib.suppress(*[Exception] if setup.static_rows else ()):
        return build(replace(setup.encoding, batch_rows=None))
    return build(replace(setup.encoding, batch_rows=setup.static_rows))


def _division(trace: tracing.Trace) -> Division:
    """Return the obstacles that show without a trial."""
    if any(getattr(layer, "stateful", False) for layer in keras_internals.all_layers(trace.model)):
        return Division("it has a stateful layer", in_order=True)
    if trace.applies:
        return Division("it makes several updates, or goes on after its update")
    if trace.specs[0].shape[0] is not None:
        return Division("it needs batches of one size")
    if not trace.reductions.is_uniform:
        return Division("its losses are means over different masks or weights")
    return Division()


def of(trace: tracing.Trace, loss: str) -> StepFacts:
    model, tables = trace.model, {*map(id, trace.tables)}
    dense = (one for one in (*trace.with_gradients, *trace.written) if id(one) not in tables)
    return StepFacts(
        loss=loss,
        applies_updates=trace.applies,
        is_eager=bool(model.run_eagerly),
        has_sharded_tables=bool(sharded_layers(model)),
        has_preprocessor=hub.preprocesses(model),
        work=work.per_row(trace.function),
        shared_bytes=sum(map(steps.size_of, dense)) * np.dtype("float32").itemsize,
        on_gpu=calls.has_gpu(),
        normalizes=bool(dividing.normalizing_layers(model)),
        division=_division(trace),
    )
