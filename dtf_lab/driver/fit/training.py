"""A fit's training, in rounds.

Between rounds every worker stands still, so the weights, the optimizer and the position in the data
agree. That checkpoint is kept here, outside every node, and after a loss training goes on from it.
A dataset's place within an epoch is known only to this process, so no file is written there.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dtf_lab.common.errors import DataError, TrainingFailed
from dtf_lab.common.logs import event
from dtf_lab.common.options import settings
from dtf_lab.data.encoding import growth
from dtf_lab.data.feed import limits
from dtf_lab.data.feed.row_order import Position
from dtf_lab.data.options import FeedOptions
from dtf_lab.driver.caller_thread import CallerThread
from dtf_lab.driver.fit.callbacks.hooks import Hooks
from dtf_lab.driver.fit.output_relay import OutputRelay
from dtf_lab.driver.fit.setup import FitSetup, OpenAttempt
from dtf_lab.driver.fit.state import resuming
from dtf_lab.driver.fit.state.fit_state import FitState
from dtf_lab.driver.fit.state.tables import ShardedTables
from dtf_lab.driver.outcome import Outcome
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.driver.scoring import ScoringPass
from dtf_lab.formats.checkpoints import Checkpoint
from dtf_lab.networks.inspecting import variables
from dtf_lab.networks.sharded_embedding import hold_tables
from dtf_lab.networks.state import (
    OF_EPOCH,
    STEP_COUNT,
    Patch,
    Progress,
    Round,
    State,
    Tally,
    assign,
    patched,
    unseen_rows,
    weights_in,
)
from dtf_lab.plan.schedule import Schedule
from dtf_lab.protocol.runs import NoteEpochs, numbers_in
from dtf_lab.protocol.to_scheduler import UpdateJob

Pruner = Callable[[int, dict[str, Any]], bool]  # From an epoch's number and logs: whether to stop.


class Replanned(Exception):
    """A trial of the step has changed the mode or the workers, so a new attempt must begin."""


class Training:
    def __init__(
        self,
        remote: RemoteJob,
        setup: FitSetup,
        attempt: OpenAttempt,
        started: float,
        caller: CallerThread | None,
        prunes: Pruner | None,
    ) -> None:
        request, plan = setup.request, setup.plan
        self._remote, self._setup, self._request, self._prunes = remote, setup, request, prunes
        self._deadline = started + (plan.schedule.time_limit or math.inf)
        self._validation_seconds = 0.0  # The time limit leaves room for the last validation.
        self._skipped_validation = False  # Then time that runs out does not end the fit yet.
        self._interval = settings.seconds("recovery.checkpoint-interval")
        self._written_at = self._shared_at = time.monotonic()
        self.tables: ShardedTables | None = None
        if request.facts.step.has_sharded_tables:
            self.tables = ShardedTables(
                remote, settings.size("tables.local-bytes", 0), bool(request.checkpoints)
            )
        first = setup.first_checkpoint(attempt.nodes)
        if self.tables:
            first = resuming.with_tables(first, self.tables.first)
        self.state = FitState(first, attempt.nodes, self.tables)
        self._is_within_epoch = False
        self._scoring: ScoringPass | None = None  # A validation that has begun.
        self._counted_rows = 0  # Those of a dataset's last epoch.
        self._report = setup.inputs.training.report()
        self.hooks = Hooks(request, setup.network, self.state, caller, remote.stop)

    @property
    def _now(self) -> Checkpoint:
        return self.state.now

    @property
    def _schedule(self) -> Schedule:
        return self._now.plan.schedule

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic() - self._validation_seconds

    @property
    def is_done(self) -> bool:
        epoch = self._now.position.epoch
        out_of_time = self._seconds_left <= 0 and epoch > 0 and not self._now.tally.rows
        out_of_time = out_of_time and not self._skipped_validation
        return epoch >= self._schedule.epochs or self._now.stopped or out_of_time

    @property
    def epoch_rows(self) -> int:
        return self._counted_rows or self._setup.inputs.training.facts().rows

    def join(self, attempt: OpenAttempt, is_first: bool) -> None:
        """Give an attempt's nodes the state to go on from."""
        remote, nodes = self._remote, attempt.nodes
        self._attempt, self.state.nodes, self._is_new_attempt = attempt, nodes, True
        self._validations = self._now.position.epoch  # The next pass of the validation feed.
        if is_first:
            self._show_epochs(0)
        nodes.fill(self._now, as_built=is_first and not self._now.origin)
        if self.tables:
            self.tables.open(self._now.tables, nodes.token)
            self.state.now = self.tables.commit(self._now)
        self._progress: list[Progress] = []
        shows = nodes.info.prints and not self._request.detached
        self._output_relay = OutputRelay(remote.link, remote.allocation.workers) if shows else None
        self.hooks.begin_training()

    def round(self, seconds: float) -> bool:
        """Train for a while and keep the outcome. Return whether any step was made."""
        attempt, position = self._attempt, self._now.position
        rates = self._lower_rate()
        feed, is_paced = attempt.training, self.hooks.per_batch
        self.hooks.begin_epoch(position.epoch)
        self._is_within_epoch = True
        feed.begin(position.epoch, attempt.nodes.info.steps_per_execution, is_paced)
        feed.read_ahead(position.epoch + 1)
        if attempt.validation:
            attempt.validation.read_ahead(self._validations)
        steps = self._begin_step() if is_paced else self._round_steps()
        self._try_dividing()
        round_ = Round(
            feed=feed.name,
            epoch=position.epoch,
            seconds=math.inf
            if is_paced
            else self._schedule.round_seconds(seconds, self._seconds_left),
            steps=steps,
            tally=self._now.tally,
            is_summed=self._setup.request.facts.step.division.is_summed,
            looks_ahead=is_paced,
            step=int(self._now.state[STEP_COUNT]) if self.tables else 0,
            extra_batches=self._now.extra_batches,
            worker_state=self._now.workers if self._is_new_attempt else {},
        )
        self._is_new_attempt = False
        try:
            results = attempt.nodes.train(round_, [Patch(n, 0, self._now.state[n]) for n in rates])
        finally:
            if self._output_relay:
                self._output_relay.show()
        plan, made = self._now.plan, max(one.steps for one in results)
        batches = made if plan.divides else sum(one.batches for one in results)
        counted = batches * (plan.batches_per_update if plan.divides else 1)
        self._progress = [one.progress for one in results]
        before, has_ended = self._now, all(one.epoch_ended for one in results)
        self.state.commit(
            extra_batches=before.extra_batches + (0 if plan.mode == "ps" else counted - made),
            position=position.advanced(mark for one in self._progress for mark in one.marks),
            tally=sum((result.tally for result in results), Tally()),
            workers={name: array for one in results for name, array in one.worker_state.items()},
        )
        feed.commit(self._progress, has_ended)
        self._require_finite_weights(before)
        del before  # It is a whole copy of the state.
        if self.tables:
            self.tables.keep_only(self._now.tables + self._now.best_tables)
        self.hooks.end_round(batches)
        if has_ended and is_paced and feed.is_dealt and not self._now.stopped and feed.has_step([]):
            self.hooks.begin_batch()  # Keras learns only in one more step that the data has ended.
        if self._now.stopped or has_ended:
            self._end_epoch(position.epoch)
            self.write()
        elif self._seconds_left <= 0:
            self.write()  # From here, and not from the next epoch, a later call may go on.
            self._end_epoch(position.epoch)
        elif time.monotonic() - self._written_at >= self._interval:
            self.write()
        return made > 0

    def _round_steps(self) -> int | None:
        # Fetching the state should take little time beside the steps that lead to it.
        state_bytes = sum(values.nbytes for values in self._now.state.values())
        limits = (
            self._schedule.round_steps(self._setup.epoch_steps(self._remote.allocation)),
            self._attempt.training.most_steps(4 * state_bytes),
        )
        return min(filter(None, limits), default=None)

    def _begin_step(self) -> int:
        """Begin one execution for callbacks that watch batches, and return its steps."""
        feed, steps = self._attempt.training, self._attempt.nodes.info.steps_per_execution
        if feed.has_step(self._progress):
            self.hooks.begin_batch()
        feed.allow(steps * (1 if self._now.plan.divides else len(self._remote.allocation.workers)))
        return steps

    def _try_dividing(self) -> None:
        setup, attempt = self._setup, self._attempt
        if setup.needs_trial and (
            found := attempt.nodes.try_dividing(attempt.training.name, self._now.position.epoch)
        ):
            goes_on = setup.take_trial(found)
            self.state.update(plan=replace(setup.plan, schedule=self._schedule))
            if not goes_on:
                raise Replanned

    def _lower_rate(self) -> list[str]:
        """Set the learning rate for the next round, if that is the driver's. Return its name."""
        now, rate = self._now, self._attempt.nodes.info.rate
        if self._schedule.rate_control != "driver" or not rate:
            return []
        name, highest = rate
        done = now.position.epoch + now.position.rows / max(self.epoch_rows, 1)
        value = highest * self._schedule.rate(done, self._seconds_left, now.history)
        self.state.update(state=now.state | {name: np.array(value, now.state[name].dtype)})
        return [name]

    def _require_finite_weights(self, before: Checkpoint) -> None:
        """Fail if a round has made a weight NaN, unless the fit has its own way to end then."""
        if self._now.best or self.hooks.terminates_on_nan:
            return
        for name, values in weights_in(self._now.state).items():
            old = before.state[name]
            if values is not old and not np.isfinite(values).all() and np.isfinite(old).all():
                self.state.now = before
                epoch = self.hooks.first_epoch + before.position.epoch + 1
                raise TrainingFailed(
                    f"The weights became NaN or infinite in epoch {epoch}. Lower the learning "
                    "rate, clip the gradients, or scale the inputs and see that they hold no NaN. "
                    "The last finite weights are in this error's `trained`."
                )

    def _end_epoch(self, epoch: int) -> None:
        state, schedule, began = self.state, self._schedule, time.monotonic()
        is_dealt = self._attempt.training.is_dealt
        # Keras goes on if a dataset runs dry.
        if not (self._now.tally.rows or (is_dealt and epoch)):
            raise DataError(limits.no_rows("train on", self._setup.inputs.training.encoding))
        state.average_unseen()
        share = None if self.tables else schedule.share_in_average(epoch)
        average = state.averaged(share) if share else {}
        if is_dealt:
            self._counted_rows = self._now.tally.rows
        is_last = epoch + 1 == schedule.epochs or self._now.stopped
        is_due = self._seconds_left <= 0 or schedule.validates(epoch, is_last)
        self._skipped_validation = bool(self._attempt.validation) and not is_due
        self.hooks.metrics = self._now.tally
        if self._attempt.validation and is_due:
            logs = self._validate(average)
        else:
            logs, _ = state.nodes.results(self._now.tally)
        # The epoch counts as done before its callbacks run, so that a loss never repeats them.
        state.update(
            position=Position(epoch + 1),
            tally=Tally(),
            history=[*self._now.history, logs],
            average=average,
            workers={n: one for n, one in self._now.workers.items() if not n.startswith(OF_EPOCH)},
        )
        self._is_within_epoch, self._scoring, self._progress = False, None, []
        self.hooks.end_epoch(epoch, logs)
        self._remote.link.call(UpdateJob(self._remote.attempt, metrics=numbers_in(logs)))
        self._show_epochs(epoch)
        self._validation_seconds = time.monotonic() - began
        if schedule.stops_early:
            state.follow_best_epoch()
        if self._prunes and self._prunes(epoch + 1, logs):
            state.update(stopped=True)
            self._remote.pruned = True

    def _validate(self, average: State) -> dict[str, Any]:
        """Return the epoch's logs. An average of the weights is scored in their place."""
        remote, nodes, feed = self._remote, self.state.nodes, self._attempt.validation
        assert feed and self._setup.inputs.validation
        remote.link.call(UpdateJob(remote.attempt, rows=self._now.tally.rows, note="validating"))
        if self._scoring is None:
            self._scoring = ScoringPass(nodes.info.steps_per_execution)
            self.hooks.notify("on_test_begin", {})
        number, self._validations = self._validations, self._validations + 1
        self._scoring.run(
            feed,
            number,
            self._setup.inputs.validation.encoding,
            remote.allocation.workers,
            partial(nodes.score, average, self._now),
            self.hooks if self.hooks.per_test_batch else None,
        )
        scored = self.hooks.metrics = self._scoring.tally
        self.state.update(state=patched(self._now.state, () if average else self._scoring.changes))
        if not scored.rows:
            raise DataError("There are no rows to validate on.")
        logs, found = nodes.results(self._now.tally, scored)
        found |= self._setup.validator.scores(lambda: self._network_with(self._now.state | average))
        self.hooks.notify("on_test_end", found)
        return logs | {f"val_{name}": value for name, value in found.items()}

    def _network_with(self, state: State) -> Any:
        assign(variables.weights_of(network := self._setup.network()), weights_in(state))
        hold_tables(network, self._now.tables)
        return network

    def _show_epochs(self, first: int) -> None:
        rows = {n: numbers_in(logs) for n, logs in enumerate(self._now.history[first:], first + 1)}
        self._remote.link.call(NoteEpochs(self._remote.attempt, rows))

    def write(self) -> None:
        """Write a checkpoint, and leave a detached fit's model with the scheduler now and then."""
        request = self._request
        self._written_at = time.monotonic()
        if request.detached and self._written_at - self._shared_at >= self._interval:
            self._shared_at = self._written_at
            self._remote.keep(self.outcome())
        if request.checkpoints is None or (
            self._is_within_epoch and self._now.plan.data.is_dataset
        ):
            return
        checksums = self._setup.inputs.training.checksums()
        self.state.update(callbacks=self.hooks.states(), checksums=checksums)
        if written := request.checkpoints.write(self._now):
            self.state.now, at = written, written.position
            client, folder = self._remote.link.client, request.checkpoints.shown
            event(client, "checkpoint", folder=folder, epoch=at.epoch, rows=at.rows)

    def finish(self) -> None:
        """Take the best weights, let the model calibrate them, and tell the views and callbacks."""
        remote, setup = self._remote, self._setup
        remote.stop_feeding()
        why = self._schedule.why_over(self._now.history, self._now.stopped)
        why = "" if remote.pruned else why
        epochs = self.state.take_best_epoch()
        self.state.settle_step_counts()
        epochs = self.hooks.restored_epochs or epochs
        if found := setup.validator.calibrate(lambda: self._network_with(self._now.state)):
            names = {id(one): name for name, one in variables.weights_of(setup.network()).items()}
            self.state.update(state=self._now.state | {names[id(v)]: value for v, value in found})
        chosen, validation = self.state.nodes.info.settings, setup.inputs.validation
        baselines = validation.baselines(chosen.get("loss", "")) if validation else {}
        if chosen.get("loss_weights", "None") not in ("None", "1"):
            baselines.pop("loss", None)
        kept_epoch = len(self._request.earlier_history) + epochs
        self._report = replace(self._report, epoch=kept_epoch, baselines=baselines)
        if epochs:
            figures = numbers_in(self._now.history[epochs - 1])
            remote.link.call(UpdateJob(remote.attempt, metrics=figures, kept_epoch=epochs, why=why))
        self.hooks.end_training()

    def outcome(self) -> Outcome:
        """Return the state as last kept. Any thread may ask, during the fit or after it."""
        now, setup, previous = self._now, self._setup, self._request.previous
        tables, encoding = (
            setup.inputs.tables,
            setup.inputs.training.whole_encoding(with_means=True),
        )
        if previous and now.plan.data.is_dataset and previous.encoding.changes_values:
            encoding = previous.encoding  # A dataset yields what that makes of the raw columns.
        if tables.altered is not None:  # The model's own rows have no range that users could leave.
            altered = previous.encoding.altered if previous else tables.altered
            encoding = replace(encoding, altered=altered, bounds={})
        state = now.state
        if now.position.marks:
            state = patched(state, unseen_rows(state, self.state.nodes.info.id_tables))
        grew = (
            previous
            and not now.plan.data.is_dataset
            and growth.count_new_values(previous.encoding, encoding)
        )
        report = replace(
            self._report,
            baselines=dict(setup.validator.baselines) or self._report.baselines,
            new={str(name): count for name, count in (grew or {}).items()},
            run=self._remote.record,
            extra_batches=now.extra_batches,
            samples=tables.samples,
        )
        return Outcome(
            replace(setup.blueprint(), tables=now.tables),
            encoding,
            state,
            self._request.earlier_history + now.history,
            replace(now.plan, feed=FeedOptions()),  # A transform may hold much, or not travel.
            report,
            metrics=self.hooks.metrics,
        )
