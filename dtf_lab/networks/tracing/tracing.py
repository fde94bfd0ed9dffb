"""Trace a model's `train_step` or `test_step` into a graph that returns unapplied gradients."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import keras
import tensorflow as tf

from dtf_lab.common.errors import ArgumentError, DtfError
from dtf_lab.common.overrides import overriding, replaced
from dtf_lab.data.encoding.codecs.categories import ClassLabel
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.networks import hub, keras_internals, tensors
from dtf_lab.networks.copying.blueprint import Blueprint
from dtf_lab.networks.inspecting import user_code, variables
from dtf_lab.networks.sharded_embedding import ROWS, sharded_layers
from dtf_lab.networks.tracing import custom_steps, data_flow, embeddings, input_errors
from dtf_lab.networks.tracing.embeddings import Lookup
from dtf_lab.networks.tracing.logs import LogSources, weighing_losses_by_rows
from dtf_lab.networks.tracing.reductions import Reductions

_READS = {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "Identity"}


def _average_precision(metric: Any, sought: int) -> Any:
    hits, misses = metric.true_positives.value, metric.false_positives.value
    if not sought:
        hits, misses = metric.true_negatives.value[::-1], metric.false_negatives.value[::-1]
    precision = tf.math.divide_no_nan(hits[:-1], hits[:-1] + misses[:-1])
    return tf.math.divide_no_nan(tf.reduce_sum((hits[:-1] - hits[1:]) * precision), hits[0])


def _average_precisions(model: Any, encoding: Encoding) -> dict[str, Any]:
    """Compute each binary label's average precision from the counts that its AUC keeps.

    Keras's PR curve would not do, since the class that is sought may be the first.
    """
    labels = {
        field.name or "": column
        for field in encoding.role("y")
        if isinstance(column := field.columns[0], ClassLabel) and len(column.counts) == 2
    }
    inner = (one for metric in model.metrics for one in getattr(metric, "metrics", ()))
    areas = [one for one in inner if isinstance(one, keras.metrics.AUC) and one.name == "auc"]
    if len(areas) != len(labels):
        return {}
    several = len(encoding.role("y")) > 1
    results = {}
    for name, area in zip(sorted(labels), areas, strict=True):
        prefix = f"{name}_" if several else ""
        results[f"{prefix}average_precision"] = _average_precision(area, labels[name].sought)
    return results


@contextlib.contextmanager
def without_cudnn(model: Any) -> Iterator[None]:
    """Trace recurrent layers without cuDNN's op, which Keras chooses whenever it sees a GPU."""
    with contextlib.ExitStack() as patches:
        for layer in keras_internals.all_layers(model):
            if hasattr(layer, "use_cudnn"):
                patches.enter_context(replaced(layer, "use_cudnn", False))
        yield


def without_cudnn_for_empty_lists(
    model: Any, encoding: Encoding
) -> contextlib.AbstractContextManager[None]:
    """Avoid cuDNN if a list may be empty, since it refuses a sequence that is wholly masked."""
    masks = any(
        isinstance(layer, keras.layers.Masking) or getattr(layer, "mask_zero", False)
        for layer in keras_internals.all_layers(model)
    )
    padded = any(column.padded for column in encoding.columns)
    return without_cudnn(model) if masks and padded else contextlib.nullcontext()


@contextlib.contextmanager
def _reporting_no_penalties(model: Any) -> Iterator[None]:
    """Leave the regularization out of the reported loss, though it is still trained on."""
    loss, tracker = keras_internals.compiled_loss(model), keras_internals.loss_tracker(model)
    compute, note, computed = loss.call, tracker.update_state, []

    def computing(*args: Any, **kwargs: Any) -> Any:
        computed.append(compute(*args, **kwargs))
        return computed[-1]

    def noting(_: Any, **kwargs: Any) -> None:
        note(computed[-1], **kwargs)

    with replaced(loss, "call", computing), replaced(tracker, "update_state", noting):
        yield


def _written_handles(function: Any) -> set[int]:
    """Return the ids of the captured variable handles that a concrete function may write."""

    def only_reads(op: Any, handle: Any) -> bool:
        if op.type in _READS:
            return True
        declared = op.node_def.attr.get("_read_only_resource_inputs")
        places = [place for place, tensor in enumerate(op.inputs) if tensor is handle]
        return declared is not None and set(places) <= set(declared.list.i)

    return {
        id(outer)
        for outer, inner in function.graph.captures
        if inner.dtype == tf.resource and not all(only_reads(op, inner) for op in inner.consumers())
    }


class Trace:
    """One step of a model as a graph function from a batch to (gradients, plain logs, weight).

    Attributes:
        with_gradients: The variables that get a gradient.
        written: The weights that the step assigns, such as BatchNormalization's moving mean.
        sparse: The matrices whose gradient has a row for each id that was looked up.
        tables: The variables with gradients that only their Embedding reads, given a `lookup`.
        plain_logs: The names of the step's logs that no metric tracks.
        applies: Whether the step applies its own updates, and so returns no gradients.
        reductions: What the step has shown of its loss, if it was traced `for_dividing`.
    """

    def __init__(
        self,
        model: Any,
        encoding: Encoding,
        *,
        training: bool,
        class_weight: dict[int, float] | None = None,
        lookup: Lookup | None = None,
        plain_loss: bool = False,
        applies: bool = False,
        for_dividing: bool = False,
    ) -> None:
        self.applies, self.reductions, self._sources = applies, Reductions(), LogSources(model)
        self.model, self.plain_loss = model, plain_loss
        self.with_gradients: list[Any] = []
        self._encoding, self._training, self._class_weight = encoding, training, class_weight
        self.specs = tensors.specs(encoding)
        jit = bool(model.jit_compile) and all(spec.dtype != tf.string for spec in self.specs)
        jit &= (lookup is None or lookup.fetch is None) and not hub.preprocesses(model)
        jit &= not (sharded_layers(model) or model.run_eagerly)
        self._lookup, self.remote = lookup, lookup.remote if lookup else None
        step = tf.function(self._served_step, autograph=False, jit_compile=jit)
        with contextlib.ExitStack() as patches:
            patches.enter_context(without_cudnn_for_empty_lists(model, encoding))
            patches.enter_context(keras_internals.rematerializing(model))
            if for_dividing and not (applies or model.run_eagerly):
                patches.enter_context(self.reductions.watching())
            if plain_loss:
                patches.enter_context(_reporting_no_penalties(model))
            if lookup:
                for layer in embeddings.layers_of(model):
                    patches.enter_context(replaced(layer, "call", partial(lookup.rows, layer)))
            self.function = step.get_concrete_function(*self.specs)
        self._keep = step  # A concrete function holds its parent only weakly.
        handles = _written_handles(self.function)

        def changes(variable: Any) -> bool:
            return model.run_eagerly or id(variable.value.handle) in handles

        held = [*model.weights, *user_code.untracked_variables(model)]
        self.written = [v for v in held if changes(v) and (training or not model.run_eagerly)]
        self.metrics = [m for m in model.metrics if any(map(changes, m.variables))]
        gradients, logs, _ = self.function.structured_outputs
        pairs = zip(self.with_gradients, gradients, strict=True)
        self.sparse = [v for v, own in pairs if isinstance(own, tf.IndexedSlices) and v.ndim == 2]
        self.tables = (
            embeddings.tables_among(self.with_gradients, gradients, self.function) if lookup else []
        )
        self.plain_logs = list(logs)

    def again(self) -> Trace:
        """Trace the training step anew, to try it for dividing."""
        options: Any = {"class_weight": self._class_weight, "lookup": self._lookup}
        return Trace(self.model, self._encoding, training=True, for_dividing=True, **options)

    def metric_results(self) -> dict[str, Any]:
        return self._sources.results() | _average_precisions(self.model, self._encoding)

    def _weights_of(self, batch: list[Any]) -> Any:
        """Return the batch's sample weights times its class weights, or None."""
        given = batch[-1] if self._encoding.role("w") else None
        if not self._class_weight:
            return given
        y = batch[len(self._encoding.role("x"))]
        if y.shape.rank > 1:
            y = y[..., 0] if y.shape[-1] == 1 else tf.argmax(y, axis=-1)
        y = tf.cast(tf.round(tf.cast(y, tf.float32)), tf.int64)
        weights = tf.ones(tf.shape(y))
        for label, weight in self._class_weight.items():
            weights = tf.where(tf.equal(y, label), float(weight), weights)
        return weights if given is None else weights * given

    def _served_step(self, *batch: Any) -> tuple[list[Any], dict[str, Any], Any]:
        serving = self.remote and self.remote(self.model, batch, self._training)
        # Without a server for sharded tables, the step only builds the model or scores it.
        with serving or overriding(
            ROWS, lambda layer, ids: layer.look_up_stored(ids, traced_only=True)
        ):
            return self._step(*batch)

    def _data(self, batch: Sequence[Any]) -> Any:
        data = tensors.for_model(self.model, self._encoding, list(batch))
        if self._class_weight:
            data = (*data[:2], self._weights_of(list(batch)))
        return hub.preprocessed(self.model, data)

    def _step(self, *batch: Any) -> tuple[list[Any], dict[str, Any], Any]:
        model = self.model
        if model.run_eagerly:
            step = model.train_step if self._training else model.test_step
            run = partial(custom_steps.eagerly, model, lambda *given: step(self._data(given)))
            return [], run(batch, self._sources), None
        with self._sources.noting(), weighing_losses_by_rows(model, tf.shape(batch[0])[0]):
            gradients, logs = self._graph_step(self._data(batch))
        return gradients, self._sources.untracked(logs), self.reductions.weight()

    def _graph_step(self, data: Any) -> tuple[list[Any], Any]:
        model = self.model
        gradients: dict[int, Any] = {}
        updates: list[int] = []  # For each update, the number of operations before it.

        def keep(grads: Any, trainable_variables: Any = None) -> None:
            updates.append(len(graph.get_operations()))
            variables = trainable_variables or model.trainable_variables
            for gradient, variable in zip(grads, variables, strict=True):
                if id(variable) in gradients or tf.compat.v1.get_default_graph() is not graph:
                    raise custom_steps.StepAppliesUpdates
                if gradient is not None:
                    gradients[id(variable)] = gradient

        graph = tf.compat.v1.get_default_graph()
        if self._training and self.applies:
            with contextlib.ExitStack() as patches:
                for one in variables.optimizers_of(model).values():
                    apply = custom_steps.checked(model, one)
                    patches.enter_context(replaced(one, "apply", apply))
                logs = model.train_step(data)
        elif self._training:
            with replaced(model.optimizer, "apply", keep):
                logs = model.train_step(data)
            self.with_gradients = [v for v in model.trainable_variables if id(v) in gradients]
            slots = (one for one in model.optimizer.variables if one.name != "learning_rate")
            goes_on = updates and data_flow.touches(
                graph, updates[0], [*self.with_gradients, *slots]
            )
            if goes_on or len(self.with_gradients) < len(gradients):
                raise custom_steps.StepAppliesUpdates
        else:
            logs = model.test_step(data)
        return [gradients[id(variable)] for variable in self.with_gradients], logs


def build(
    blueprint: Blueprint,
    encoding: Encoding,
    seed: int,
    *,
    training: bool = True,
    class_weight: dict[int, float] | None = None,
    lookup: Lookup | None = None,
    applies: bool = False,
    for_dividing: bool = False,
    on_built: Callable[[], object] = lambda: None,
) -> Trace:
    """Make the model, with every variable created and, for training, its optimizer built."""
    with blueprint.defaults.in_force(), _initializers_seeded(seed):
        model = blueprint.instantiate(encoding)
        on_built()
        applies = training and (applies or custom_steps.applies_updates(model))
        if applies and sharded_layers(model):
            raise ArgumentError(
                "ShardedEmbedding needs a step that makes one update, by one optimizer."
            )
        if lookup and blueprint.add_prior:
            blueprint.add_prior(model, blueprint.new_parts(model))
        lookup = None if applies else lookup
        options: Any = {"training": training, "class_weight": class_weight, "lookup": lookup}
        options["for_dividing"] = for_dividing
        traced = partial(
            Trace, model, encoding, plain_loss=blueprint.plain_loss, applies=applies, **options
        )
        weights = len(model.weights)
        if applies and blueprint.optimizer_values and not blueprint.whole:
            blueprint.build_optimizer(model)
        try:
            trace = traced()
        except custom_steps.StepAppliesUpdates:
            return build(blueprint, encoding, seed, applies=True, **options)
        except Exception as error:
            if isinstance(error, DtfError) or not (cause := input_errors.explain(model, encoding)):
                raise
            raise ArgumentError(cause) from None
        outdated = False
        if len(model.weights) > weights:
            flags = [variable.trainable for variable in model.weights]
            blueprint.fill(model)
            outdated = flags != [variable.trainable for variable in model.weights]
        blueprint.require_equal(model)
        if training and not applies:
            blueprint.build_optimizer(model)
            # Before it was built, a LossScaleOptimizer was traced with a constant scale.
            outdated |= isinstance(model.optimizer, keras.optimizers.LossScaleOptimizer)
        trace = traced() if outdated else trace
    if training and not trace.with_gradients and not trace.written:
        raise ArgumentError(
            "No weight of the model gets a gradient. Check that it has a loss, a label and "
            "trainable layers."
        )
    return trace


def built_network(blueprint: Blueprint, encoding: Encoding, seed: int = 0) -> Any:
    """Return the network with all its variables. Its step is traced only if that makes some."""
    if not blueprint.is_built:
        return build(blueprint, encoding, seed).model
    with blueprint.defaults.in_force(), _initializers_seeded(seed):
        blueprint.build_optimizer(network := blueprint.instantiate(encoding))
    return network


@contextlib.contextmanager
def _initializers_seeded(seed: int) -> Iterator[None]:
    """Seed the `random` module for a while, since Keras's initializers draw their seeds from it."""
    before = random.getstate()
    random.seed(seed)
    try:
        yield
    finally:
        random.setstate(before)
