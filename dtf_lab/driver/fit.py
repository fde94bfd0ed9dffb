"""Drive a fit from the client, in rounds.

Between rounds every worker stands still, so the weights, the optimizer and the position in the data
agree. That checkpoint is kept here, outside every node; after a loss, training goes on from it.
"""

from __future__ import annotations

import contextlib
import secrets
import time
from dataclasses import replace
from typing import Any

from dtf_lab.client.trained import TrainedModel, history_frame
from dtf_lab.data.encoding import Encoding
from dtf_lab.data.engines import DaskEngine
from dtf_lab.data.pipeline import Pipeline
from dtf_lab.data.plan import Position
from dtf_lab.driver.callbacks import Callbacks
from dtf_lab.driver.checkpoints import Checkpoint
from dtf_lab.driver.link import Link
from dtf_lab.driver.producer import Producer
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.driver.request import FitRequest
from dtf_lab.driver.team import Team
from dtf_lab.model import tracing
from dtf_lab.model.state import FitPlan, Patch, Round, Tally, patched
from dtf_lab.protocol import settings
from dtf_lab.protocol.errors import ArgumentError, ClusterError, DataError, NodeLost, TrainingFailed
from dtf_lab.protocol.status import PS, WORKER


class Fit:
    def __init__(self, link: Link, request: FitRequest, counts: dict[str, int]) -> None:
        self._request, self._counts, self._epochs = request, counts, request.options.epochs
        self._mode = request.mode or ("ps" if PS in counts else "sync")
        if self._mode == "ps" and counts and PS not in counts:
            raise ArgumentError("mode='ps' needs ps nodes. Start some, or use mode='sync'.")
        self._interval = settings.seconds("recovery.checkpoint-interval")
        self._max_restarts = settings.count("recovery.max-restarts")
        self._engine = DaskEngine(link.client)
        self._kept: Checkpoint | None = None
        self._callbacks: Callbacks | None = None
        self._validation: Pipeline | None = None
        self._prepared = False
        self._begun_epoch, self._batch = -1, 0
        self._written_at = time.monotonic()
        self.remote = RemoteJob(link, "fit", [WORKER, PS] if self._mode == "ps" else [WORKER])

    def run(self) -> TrainedModel:
        with contextlib.ExitStack() as self._closing, self.remote:
            restarts = 0
            while True:
                try:
                    self._attempt()
                    return self._finish()
                except NodeLost as loss:
                    restarts += 1
                    self._recover(loss, restarts)

    def _recover(self, loss: NodeLost, restarts: int) -> None:
        remote = self.remote
        try:
            if restarts > self._max_restarts:
                raise ClusterError(f"Nodes were lost {restarts} times (dtf.recovery.max-restarts).")
            remote.stop_feeding()
            cluster = remote.link.cluster
            remote.link.long_call("retry_job", cluster, remote.id, str(loss), stop=remote.stop)
        except ClusterError as error:
            kept = " The last good weights are in this error's `trained`." if self._kept else ""
            failure = TrainingFailed(f"Training could not go on. {error}{kept} Last loss: {loss}")
            failure.trained = self._trained() if self._kept else None
            raise failure from None

    def _prepare(self, producer: Producer) -> None:
        request, stop = self._request, self.remote.stop
        self.remote.update(epochs=self._epochs, note="preparing the data")
        stored = request.checkpoints.latest() if request.checkpoints else None
        encoding = request.earlier._encoding if request.earlier else None
        pipeline = self._pipeline = Pipeline(
            request.source, request.options, self._engine, stop, encoding
        )
        self._closing.callback(pipeline.close)
        if stored and request.options.seed is None:
            pipeline.seed = stored.seed
        pipeline.prepare(producer.group_bytes)
        self._data = pipeline.fingerprint()
        if stored:
            if differing := [
                key for key, value in self._data.items() if stored.data.get(key) != value
            ]:
                raise self._foreign(f"other data (it differs in {differing[0]})")
            pipeline.group_size, self._kept = stored.group_size, stored
        if request.validation:
            options, encoding = request.validation_options, pipeline.encoding
            self._validation = Pipeline(request.validation, options, self._engine, stop, encoding)
            self._closing.callback(self._validation.close)
            self._validation.fill_gaps_from = pipeline
            self._validation.prepare(producer.group_bytes)
        self._class_weight = request.class_weights(pipeline.encoding)
        self._prepared = True

    def _foreign(self, origin: str) -> DataError:
        assert self._request.checkpoints
        return DataError(
            f"The checkpoint in {self._request.checkpoints.shown} comes from {origin}. "
            "It was left as it is; choose another checkpoint_dir."
        )

    def _attempt(self) -> None:
        remote = self.remote
        producers = [remote.producer("fit")]
        if not self._prepared:
            self._prepare(producers[0])
        pipeline = self._pipeline
        start = self._kept.position if self._kept else Position()
        producers[0].last_epoch = start.epoch + 1
        remote.feed(producers[0], pipeline, start, self._epochs)
        if self._validation:
            producers.append(remote.producer("validation"))
            producers[1].last_epoch = start.epoch
            remote.feed(producers[1], self._validation, Position(start.epoch), self._epochs)
        remote.update(note="building the model")
        team = Team(remote, self._plan(pipeline.encoding))
        if self._kept is None:
            facts = pipeline.seed, pipeline.group_size, team.opened.signature, self._data
            self._kept = Checkpoint(team.initial_state(), *facts)
        elif self._kept.model != team.opened.signature:
            raise self._foreign("another model")
        team.load([Patch(index, 0, value) for index, value in enumerate(self._kept.state)])
        if self._request.callbacks and self._callbacks is None:
            self._notify(team, "on_train_begin", {})
        while self._kept.position.epoch < self._epochs and not self._kept.stopped:
            producers[0].last_epoch = self._kept.position.epoch + 1
            producers[-1].last_epoch = max(producers[-1].last_epoch, self._kept.position.epoch)
            self._epoch(team, [producer.name for producer in producers])

    def _plan(self, encoding: Encoding) -> FitPlan:
        return FitPlan(
            self._request.blueprint,
            encoding,
            self._mode,
            self._pipeline.seed,
            self._class_weight,
            self._counts[WORKER],
            self._counts.get(PS, 0),
            secrets.token_bytes(32),
        )

    @property
    def _now(self) -> Checkpoint:
        assert self._kept is not None
        return self._kept

    def _epoch(self, team: Team, feeds: list[str]) -> None:
        epoch = self._now.position.epoch
        if epoch > self._begun_epoch:
            self._begun_epoch, self._batch = epoch, 0
            self._notify(team, "on_epoch_begin", self._earlier_epochs + epoch, {})
        while not self._round(team, feeds[0]):
            if time.monotonic() - self._written_at >= self._interval:
                self._write()
        if not self._now.tally.rows:
            raise DataError(
                "There are no rows to train on: the data, or the transform's output, is empty."
            )
        logs = team.results(self._now.tally)
        if self._validation:
            self.remote.update(rows=self._now.position.rows, note="validating")
            self._notify(team, "on_test_begin", {})
            rows, validated = team.validate(feeds[1])
            if not rows:
                raise DataError("validation_data has no rows.")
            self._notify(team, "on_test_end", validated)
            logs |= {f"val_{name}": value for name, value in validated.items()}
        # The epoch counts as done before its callbacks run, so that a loss never repeats them.
        history = [*self._now.history, logs]
        self._kept = replace(
            self._now, position=Position(epoch + 1), tally=Tally(), history=history
        )
        self._notify(team, "on_epoch_end", self._earlier_epochs + epoch, logs)
        logs.update({name: _plain(value) for name, value in logs.items()})
        self.remote.update(metrics={k: v for k, v in logs.items() if isinstance(v, float)})
        self._write()

    def _round(self, team: Team, feed: str) -> bool:
        """Train for a while and keep the outcome; return whether the epoch is over."""
        position = self._now.position
        per_batch = self._callbacks is not None and self._callbacks.per_batch
        self.remote.update(
            epoch=position.epoch + 1,
            rows=position.rows,
            epoch_rows=self._pipeline.epoch_rows,
            note="",
        )
        if per_batch:
            self._notify(team, "on_train_batch_begin", self._batch, {})
        steps = team.opened.steps_per_execution if per_batch else None
        results = team.train(Round(feed, position.epoch, self._interval, steps))
        self._kept = replace(
            self._now,
            state=patched(self._now.state, team.export()),
            position=position.advanced(mark for result in results for mark in result.marks),
            tally=sum((result.tally for result in results), self._now.tally),
        )
        if per_batch and (made := max(result.steps for result in results)):
            self._batch += made
            self._notify(team, "on_train_batch_end", self._batch - 1, team.results(self._now.tally))
        return self._now.stopped or all(result.epoch_ended for result in results)

    def _write(self) -> None:
        self._written_at = time.monotonic()
        if self._request.checkpoints:
            self._request.checkpoints.write(self._now)

    @property
    def _earlier_epochs(self) -> int:
        return len(self._request.earlier.history) if self._request.earlier else 0

    def _local(self) -> Callbacks:
        """The client's copy of the model, holding the kept state."""
        if self._callbacks is None:
            pipeline, request = self._pipeline, self._request
            model = tracing.build(request.blueprint, pipeline.encoding, pipeline.seed).model
            self._callbacks = Callbacks(
                model, request.callbacks, self._earlier_epochs + self._epochs
            )
        self._callbacks.show(self._now.state)
        return self._callbacks

    def _notify(self, team: Team | None, hook: str, *args: Any) -> None:
        if not self._request.callbacks:
            return
        callbacks = self._local()
        callbacks.call(hook, *args)
        changes = callbacks.changes()
        stopped = self._now.stopped or bool(callbacks.model.stop_training)
        self._kept = replace(self._now, state=patched(self._now.state, changes), stopped=stopped)
        if team:
            team.load(changes)

    def _finish(self) -> TrainedModel:
        self.remote.stop_feeding()
        callbacks = self._local()
        model = callbacks.model
        model.optimizer.finalize_variable_values(model.optimizer._trainable_variables)
        callbacks.call("on_train_end", dict(self._now.history[-1]) if self._now.history else {})
        return self._trained()

    def _trained(self) -> TrainedModel:
        earlier = self._request.earlier
        epochs = (earlier.history.to_dict("records") if earlier else []) + self._now.history
        return TrainedModel(
            self._local().model,
            self._pipeline.learnt_encoding,
            history_frame(epochs),
            self._request.blueprint.function,
        )


def _plain(value: Any) -> Any:
    value = value.numpy() if hasattr(value, "numpy") else value
    return value.tolist() if hasattr(value, "tolist") else value
