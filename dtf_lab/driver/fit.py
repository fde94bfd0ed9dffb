"""Drive a fit, in rounds.

Between rounds every worker stands still, so the weights, the optimizer and the position in the data
agree. That checkpoint is kept here, outside every node; after a loss, training goes on from it.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dtf_lab.data.plan import Position
from dtf_lab.driver import evaluation, resuming
from dtf_lab.driver.budget import Budget
from dtf_lab.driver.callbacks import Callbacks
from dtf_lab.driver.checkpoints import Checkpoint
from dtf_lab.driver.errands import Errands
from dtf_lab.driver.intake import Intake
from dtf_lab.driver.link import Link
from dtf_lab.driver.outcome import Outcome
from dtf_lab.driver.planner import Planner
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.driver.request import FitRequest
from dtf_lab.driver.team import Team
from dtf_lab.driver.welcome import Welcome
from dtf_lab.model import keras_internals
from dtf_lab.model.state import FitPlan, Opened, Round, Tally, patched, unseen_rows
from dtf_lab.protocol.errors import (
    ArgumentError,
    ClusterError,
    DataError,
    NodeLost,
    Reshaped,
    TrainingFailed,
)
from dtf_lab.protocol.logs import event, tolerating
from dtf_lab.protocol.records import Wish
from dtf_lab.protocol.runs import PRUNED, NoteEpochs, RunFacts
from dtf_lab.protocol.status import PS, WORKER
from dtf_lab.protocol.to_scheduler import UpdateJob


@dataclass(frozen=True)
class Trial:
    """What makes a fit part of a search. `prunes` is told of each epoch, and may end it."""

    intake: Intake
    facts: RunFacts
    prunes: Callable[[int, dict[str, Any]], bool]


class Fit:
    """`model` is the driver's own copy of the model, once callbacks or the end have needed one."""

    def __init__(
        self, link: Link, request: FitRequest, counts: dict[str, int], trial: Trial | None = None
    ) -> None:
        self._trial = trial
        self._request, self._epochs = request, request.options.epochs
        self._mode = request.fit.mode or ("ps" if PS in counts else "sync")
        if self._mode == "ps" and counts and PS not in counts:
            raise ArgumentError("mode='ps' needs ps nodes. Start some, or use mode='sync'.")
        self._budget = Budget(request.max_restarts, request.interval)
        self._intake = trial.intake if trial else Intake(link.client, request)
        self._planner = Planner(request, self._intake, self._mode)
        self._opened = Opened("", 0)
        self._stored: Checkpoint | None = None
        self._kept: Checkpoint | None = None
        self._callbacks: Callbacks | None = None
        self._welcome: Welcome | None = None
        self.errands: Errands | None = None
        self._begun_epoch, self._batch = -1, 0
        self._written_at = time.monotonic()
        self._shared_at = time.monotonic()
        wish = Wish("fit", (WORKER, PS) if self._mode == "ps" else (WORKER,), request.fit.workers)
        self.remote = RemoteJob(link, wish, trial.facts if trial else request.facts())

    @property
    def model(self) -> Any:
        return self._callbacks.model if self._callbacks else None

    def outcome(self) -> Outcome | None:
        """The state as last kept. Any thread may ask, during the fit or after it."""
        if (kept := self._kept) is None:
            return None
        earlier = self._request.earlier.history if self._request.earlier else []
        encoding = self._intake.training.learnt_encoding
        state = kept.state
        if kept.position.marks:
            state = patched(state, unseen_rows(state, self._opened.id_tables))
        return Outcome(self._planner.blueprint, encoding, state, earlier + kept.history)

    def run(self) -> None:
        with contextlib.closing(self._intake), self.remote:
            try:
                self._train()
            finally:
                self._welcome = None  # It may hold rows on Dask.
                self.remote.keep(self.outcome())

    def _train(self) -> None:
        checkpoints = self._request.checkpoints
        if self.remote.attempt.number and not checkpoints:
            raise ClusterError(
                "The Dask worker that drove this fit was lost. With checkpoint_dir, it would go on."
            )
        self._stored = checkpoints.latest() if checkpoints else None
        while True:
            try:
                self._attempt()
                return self._finish()
            except Reshaped:
                self.remote.retry("")
            except NodeLost as loss:
                self._recover(loss)

    def _recover(self, loss: NodeLost) -> None:
        try:
            if not self._budget.spend(loss):
                raise ClusterError(
                    f"Nodes were lost {self._budget.losses} times with no training kept in between "
                    "(dtf.recovery.max-restarts)."
                )
            self.remote.stop.wait(self._budget.pause)
            self.remote.retry(str(loss))
            self._intake.forget()
        except ClusterError as error:
            kept = " The last good weights are in this error's `trained`." if self._kept else ""
            raise TrainingFailed(
                f"Training could not go on. {error}{kept} Last loss: {loss}"
            ) from None

    def _attempt(self) -> None:
        remote, intake, stored = self.remote, self._intake, self._stored
        self._welcome = None
        producers = [remote.producer("fit")]
        remote.link.call(
            UpdateJob(
                remote.attempt, epochs=self._epochs, mode=self._mode, note="preparing the data"
            )
        )
        intake.prepare(producers[0].group_bytes, remote.stop, stored)
        if stored:
            resuming.require_same_data(stored, intake.training.fingerprint())
            intake.training.group_size = stored.group_size
        resumed = self._kept or stored
        start = resumed.position if resumed else Position()
        producers[0].last_epoch, producers[0].most_groups = start.epoch + 1, 1
        plan = self._planner.plan(remote.allocation)
        allowance = intake.allowance()
        remote.feed(producers[0], intake.training, start, self._epochs, allowance)
        if intake.validation:
            producers.append(remote.producer("validation"))
            producers[1].last_epoch, producers[1].most_groups = start.epoch, 0
            remote.feed(
                producers[1], intake.validation, Position(start.epoch), self._epochs, allowance
            )
        remote.link.call(UpdateJob(remote.attempt, note="building the model"))
        team = self._team(plan)
        self._opened = team.opened
        if self._kept is None:
            self._kept, self._stored = self._planner.first_state(team, plan, stored), None
            self._note_epochs(0)
        team.restore(self._kept.state)
        if self._request.callbacks and self._callbacks is None:
            self._notify(team, "on_train_begin", {})
        for producer in producers:
            producer.most_groups = math.inf
        while self._kept.position.epoch < self._epochs and not self._kept.stopped:
            producers[0].last_epoch = self._kept.position.epoch + 1
            producers[-1].last_epoch = max(producers[-1].last_epoch, self._kept.position.epoch)
            self._epoch(team, [producer.name for producer in producers])

    def _team(self, plan: FitPlan) -> Team:
        """While the nodes build the model, build the copy that callbacks will need."""
        with ThreadPoolExecutor(1, "dtf-team") as pool:
            opening = pool.submit(Team, self.remote, plan)
            if self._request.callbacks:
                # The nodes explain a faulty model better.
                with tolerating("build the model in the driver", Exception):
                    self._planner.model()
            return opening.result()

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
            if time.monotonic() - self._written_at >= self._request.interval:
                self._write()
        if not self._now.tally.rows:
            raise DataError(
                "There are no rows to train on: the data, or the transform's output, is empty."
            )
        team.load(unseen := unseen_rows(self._now.state, self._opened.id_tables))
        self._kept = replace(self._now, state=patched(self._now.state, unseen))
        logs = team.results(self._now.tally)
        remote = self.remote
        if self._intake.validation:
            remote.link.call(
                UpdateJob(remote.attempt, rows=self._now.position.rows, note="validating")
            )
            self._notify(team, "on_test_begin", {})
            validated = evaluation.score(remote, feeds[1], "There are no rows to validate on.")
            self._notify(team, "on_test_end", validated)
            logs |= {f"val_{name}": value for name, value in validated.items()}
        # The epoch counts as done before its callbacks run, so that a loss never repeats them.
        history = [*self._now.history, logs]
        self._kept = replace(
            self._now, position=Position(epoch + 1), tally=Tally(), history=history
        )
        self._notify(team, "on_epoch_end", self._earlier_epochs + epoch, logs)
        logs.update({name: _plain(value) for name, value in logs.items()})
        numbers = {name: value for name, value in logs.items() if isinstance(value, float)}
        remote.link.call(UpdateJob(remote.attempt, metrics=numbers))
        self._note_epochs(epoch)
        self._write()
        if self._trial and self._trial.prunes(epoch + 1, logs):
            self._kept, remote.last_note = replace(self._now, stopped=True), PRUNED

    def _note_epochs(self, first: int) -> None:
        rows = enumerate(self._now.history[first:], first + 1)
        numbers = {e: {k: v for k, v in row.items() if isinstance(v, float)} for e, row in rows}
        self.remote.link.call(NoteEpochs(self.remote.attempt.job, numbers))

    def _round(self, team: Team, feed: str) -> bool:
        """Train for a while and keep the outcome; return whether the epoch is over."""
        position = self._now.position
        per_batch = self._callbacks is not None and self._callbacks.per_batch
        rows, attempt = self._intake.training.epoch_rows, self.remote.attempt
        if self.remote.link.call(
            UpdateJob(attempt, "", position.epoch + 1, None, position.rows, rows)
        ):
            self._change_size()
        if per_batch:
            self._notify(team, "on_train_batch_begin", self._batch, {})
        steps = team.opened.steps_per_execution if per_batch else None
        results = team.train(Round(feed, position.epoch, self._budget.round_seconds, steps))
        self._kept = replace(
            self._now,
            state=patched(self._now.state, team.export()),
            position=position.advanced(mark for result in results for mark in result.marks),
            tally=sum((result.tally for result in results), self._now.tally),
        )
        if made := max(result.steps for result in results):
            self._budget.progressed()
        if per_batch and made:
            self._batch += made
            self._notify(team, "on_train_batch_end", self._batch - 1, team.results(self._now.tally))
        return self._now.stopped or all(result.epoch_ended for result in results)

    def _change_size(self) -> None:
        position = self._now.position
        if self._welcome is None:
            self._welcome = Welcome(self.remote, self._planner, self._intake, position)
        elif self._welcome.ready:
            self._welcome.leave_rows(position)
            raise Reshaped

    def _write(self) -> None:
        self._written_at = now = time.monotonic()
        if self._request.detached and now - self._shared_at >= self._request.interval:
            self._shared_at = now
            self.remote.keep(self.outcome())
        if (checkpoints := self._request.checkpoints) and checkpoints.write(self._now):
            at = self._now.position
            event(
                self.remote.link.client,
                "checkpoint",
                folder=checkpoints.shown,
                epoch=at.epoch,
                rows=at.rows,
            )

    @property
    def _earlier_epochs(self) -> int:
        return len(self._request.earlier.history) if self._request.earlier else 0

    def _local(self) -> Callbacks:
        """The driver's copy of the model, holding the kept state."""
        if self._callbacks is None:
            epochs = self._earlier_epochs + self._epochs
            self._callbacks = Callbacks(self._planner.model(), self._request.callbacks, epochs)
        self._callbacks.show(self._now.state)
        return self._callbacks

    def _call(self, callbacks: Callbacks, hook: str, *args: Any) -> None:
        call = partial(callbacks.call, hook, *args)
        self.errands.ask(call, self.remote.stop) if self.errands else call()

    def _notify(self, team: Team | None, hook: str, *args: Any) -> None:
        if not self._request.callbacks:
            return
        callbacks = self._local()
        self._call(callbacks, hook, *args)
        changes = callbacks.changes()
        stopped = self._now.stopped or bool(callbacks.model.stop_training)
        self._kept = replace(self._now, state=patched(self._now.state, changes), stopped=stopped)
        if team:
            team.load(changes)

    def _finish(self) -> None:
        self.remote.stop_feeding()
        if not (self._request.callbacks or self._opened.finalizes):
            return
        callbacks = self._local()
        optimizer = callbacks.model.optimizer
        optimizer.finalize_variable_values(keras_internals.optimized(optimizer))
        self._call(
            callbacks, "on_train_end", dict(self._now.history[-1]) if self._now.history else {}
        )
        self._kept = replace(self._now, state=patched(self._now.state, callbacks.changes()))


def _plain(value: Any) -> Any:
    value = value.numpy() if hasattr(value, "numpy") else value
    return value.tolist() if hasattr(value, "tolist") else value
