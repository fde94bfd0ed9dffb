"""Drive a fit, in rounds.

Between rounds every worker stands still, so the weights, the optimizer and the position in the data
agree. That checkpoint is kept here, outside every node; after a loss, training goes on from it.
"""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from dtf_lab.common.errors import (
    ArgumentError,
    ClusterError,
    DataError,
    NodeLost,
    TrainingFailed,
)
from dtf_lab.common.logs import event, tolerating
from dtf_lab.data.feed import limits
from dtf_lab.data.feed.plan import Position
from dtf_lab.driver import evaluation
from dtf_lab.driver.caller_thread import CallerThread
from dtf_lab.driver.feed.producer import Producer
from dtf_lab.driver.fit import resuming, states
from dtf_lab.driver.fit.callbacks import Callbacks
from dtf_lab.driver.fit.checkpoints import Checkpoint
from dtf_lab.driver.fit.inputs import Inputs
from dtf_lab.driver.fit.node_group import NodeGroup
from dtf_lab.driver.fit.planner import Planner
from dtf_lab.driver.fit.request import FitRequest
from dtf_lab.driver.fit.resize import Resize
from dtf_lab.driver.fit.schedule import Review
from dtf_lab.driver.link import Link
from dtf_lab.driver.outcome import Outcome
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.model import keras_internals
from dtf_lab.model.report import Report
from dtf_lab.model.training.state import FitPlan, Opened, Patch, Round, Tally, patched, unseen_rows
from dtf_lab.protocol.records import NodeRequest
from dtf_lab.protocol.runs import PRUNED, NoteEpochs, RunFacts
from dtf_lab.protocol.status import PS, WORKER
from dtf_lab.protocol.to_scheduler import UpdateJob


@dataclass(frozen=True)
class Trial:
    """What makes a fit a trial or a fold. `prunes` is told of each epoch, and may end it."""

    inputs: Inputs
    facts: RunFacts
    prunes: Callable[[int, dict[str, Any]], bool] | None = None


class Fit:
    """`model` is the driver's own copy of the model, once callbacks or the end have needed one."""

    def __init__(
        self, link: Link, request: FitRequest, counts: dict[str, int], trial: Trial | None = None
    ) -> None:
        self._trial = trial
        self._request = request
        self._mode = request.fit.mode or ("ps" if PS in counts else "sync")
        if self._mode == "ps" and counts and PS not in counts:
            raise ArgumentError("mode='ps' needs ps nodes. Start some, or use mode='sync'.")
        self._machine = states.FitMachine(request.max_restarts, request.interval)
        self._inputs = trial.inputs if trial else Inputs(link.client, request)
        self._planner = Planner(request, self._inputs, self._mode)
        self._report = Report()
        self._opened = Opened("", 0)
        self._stored: Checkpoint | None = None
        self._kept: Checkpoint | None = None
        self._callbacks: Callbacks | None = None
        self._resize: Resize | None = None
        self._producers: list[Producer] = []
        self.caller: CallerThread | None = None
        self._begun_epoch, self._batch = -1, 0
        self._written_at = time.monotonic()
        self._shared_at = time.monotonic()
        wanted = NodeRequest(
            "fit", (WORKER, PS) if self._mode == "ps" else (WORKER,), request.fit.workers
        )
        self.remote = RemoteJob(link, wanted, trial.facts if trial else request.facts())

    @property
    def _epochs(self) -> int:
        return self._planner.schedule.epochs

    @property
    def model(self) -> Any:
        return self._callbacks.model if self._callbacks else None

    def outcome(self) -> Outcome | None:
        """The state as last kept. Any thread may ask, during the fit or after it."""
        if (kept := self._kept) is None:
            return None
        earlier = self._request.earlier.history if self._request.earlier else []
        encoding = self._inputs.training.learnt_encoding
        state = kept.state
        if kept.position.marks:
            state = patched(state, unseen_rows(state, self._opened.id_tables))
        return Outcome(
            self._planner.blueprint, encoding, state, earlier + kept.history, self._report
        )

    def warn_if_cut_short(self) -> None:
        self._planner.warn_if_cut_short()

    def run(self) -> None:
        with contextlib.closing(self._inputs), self.remote:
            try:
                self._train()
            finally:
                self._resize = None  # It may hold rows on Dask.
                self.remote.keep(self.outcome())

    def _train(self) -> None:
        checkpoints, self._started = self._request.checkpoints, time.monotonic()
        self._stored = checkpoints.latest() if checkpoints else None
        instruction: states.Instruction = states.Prepare()
        while not isinstance(instruction, states.Finish):
            try:
                happened = self._follow(instruction)
            except NodeLost as loss:
                happened = loss
            instruction = self._machine.handle(happened)
        self._finish()

    def _follow(self, instruction: states.Instruction) -> states.Event:
        match instruction:
            case states.TrainRound(seconds, prepare_resize):
                if prepare_resize:
                    self._resize = Resize(
                        self.remote, self._planner, self._inputs, self._now.position
                    )
                return self._standing(self._round(seconds))
            case states.Drain():
                assert self._resize
                self._resize.leave_rows(self._now.position)
                self.remote.retry(None)
            case states.Recover(loss, pause):
                try:
                    self.remote.stop.wait(pause)
                    self.remote.retry(str(loss))
                    self._inputs.forget()
                except ClusterError as error:
                    self._give_up(str(error), loss)
            case states.GiveUp(loss, losses):
                why = f"Nodes were lost {losses} times with no training kept in between"
                self._give_up(f"{why} (dtf.recovery.max-restarts).", loss)
            case _:
                self._prepare()
                return self._standing(False)
        return states.Drained()

    def _give_up(self, why: str, loss: NodeLost) -> NoReturn:
        kept = " The last good weights are in this error's `trained`." if self._kept else ""
        hint = " Use smaller partitions, or more memory." * ("of memory" in str(loss))
        raise TrainingFailed(
            f"Training could not go on. {why}{kept}{hint} Last loss: {loss}"
        ) from None

    def _standing(self, progressed: bool) -> states.Standing:
        """Tell the views where the fit is, and hear whether its nodes are to change."""
        at, rows = self._now.position, self._inputs.training.epoch_rows
        out_of_time = self._planner.schedule.seconds_left <= 0 and at.epoch and not at.marks
        if at.epoch >= self._epochs or self._now.stopped or out_of_time:
            return states.Standing(done=True)
        update = UpdateJob(self.remote.attempt, "", at.epoch + 1, None, at.rows, rows)
        wanted = self.remote.link.call(update)
        return states.Standing(False, progressed, wanted, bool(self._resize and self._resize.ready))

    def _prepare(self) -> None:
        remote, inputs, stored = self.remote, self._inputs, self._stored
        self._resize, self._producers = None, [remote.producer("fit")]
        remote.link.call(UpdateJob(remote.attempt, "preparing the data", mode=self._mode))
        inputs.prepare(self._producers[0].group_bytes, remote.stop, stored)
        if stored:
            resuming.require_same_data(stored, inputs.training.fingerprint())
            inputs.training.group_size = stored.group_size
        self._planner.settle(remote.allocation, stored, self._started)
        resumed = self._kept or stored
        start = resumed.position if resumed else Position()
        plan, allowance = self._planner.plan(remote.allocation), inputs.allowance()
        self._producers[0].allow(start.epoch + 1, groups=1)
        remote.feed(self._producers[0], inputs.training, start, self._epochs, allowance)
        if inputs.validation:
            self._producers.append(producer := remote.producer("validation"))
            producer.allow(start.epoch, groups=0)
            remote.feed(producer, inputs.validation, Position(start.epoch), self._epochs, allowance)
        remote.link.call(UpdateJob(remote.attempt, "building the model", epochs=self._epochs))
        self._nodes, self._epoch_steps = self._open_nodes(plan), plan.epoch_steps
        self._opened = self._nodes.opened
        if self._kept is None:
            self._kept, self._stored = self._planner.first_state(self._nodes, plan, stored), None
            self._note_epochs(0)
        self._nodes.restore(self._kept.state)
        if self._request.callbacks and self._callbacks is None:
            self._notify("on_train_begin", {})

    def _open_nodes(self, plan: FitPlan) -> NodeGroup:
        """While the nodes build the model, build the copy that callbacks will need."""
        with ThreadPoolExecutor(1, "dtf-nodes") as pool:
            opening = pool.submit(NodeGroup, self.remote, plan)
            if self._request.callbacks:
                # The nodes explain a faulty model better.
                with tolerating("build the model in the driver", Exception):
                    self._planner.model()
            return opening.result()

    @property
    def _now(self) -> Checkpoint:
        assert self._kept is not None
        return self._kept

    def _round(self, seconds: float) -> bool:
        """Train for a while and keep the outcome. Return whether any step was made."""
        nodes, position, schedule = self._nodes, self._now.position, self._planner.schedule
        if schedule.sets_rate and self._opened.rate:
            done = position.epoch + position.rows / max(self._inputs.training.epoch_rows, 1)
            index, highest = self._opened.rate
            rate = np.array(
                highest * schedule.rate(done, self._review()), self._now.state[index].dtype
            )
            self._patch([Patch(index, 0, rate)])
        for producer, ahead in zip(self._producers, (1, 0), strict=False):
            producer.allow(position.epoch + ahead)
        if position.epoch > self._begun_epoch:
            self._begun_epoch, self._batch = position.epoch, 0
            self._notify("on_epoch_begin", self._earlier_epochs + position.epoch, {})
        if per_batch := self._callbacks is not None and self._callbacks.per_batch:
            self._notify("on_train_batch_begin", self._batch, {})
        steps = (
            nodes.opened.steps_per_execution
            if per_batch
            else schedule.round_steps(self._epoch_steps)
        )
        seconds = schedule.round_seconds(seconds)
        results = nodes.train(Round(self._producers[0].name, position.epoch, seconds, steps))
        self._kept = replace(
            self._now,
            state=patched(self._now.state, nodes.export()),
            position=position.advanced(mark for result in results for mark in result.marks),
            tally=sum((result.tally for result in results), self._now.tally),
        )
        made = max(result.steps for result in results)
        if per_batch and made:
            self._batch += made
            self._notify("on_train_batch_end", self._batch - 1, nodes.results(self._now.tally))
        if self._now.stopped or all(result.epoch_ended for result in results):
            self._end_epoch(position.epoch)
            self._write()
        elif schedule.seconds_left <= 0:
            self._write()  # From here, and not from the next epoch, a later call may go on.
            self._end_epoch(position.epoch)
        elif time.monotonic() - self._written_at >= self._request.interval:
            self._write()
        return made > 0

    def _end_epoch(self, epoch: int) -> None:
        if not self._now.tally.rows:
            raise DataError(limits.no_rows("train on", self._inputs.training.encoding))
        began = time.monotonic()
        self._patch(unseen_rows(self._now.state, self._opened.id_tables))
        logs = self._nodes.results(self._now.tally)
        remote = self.remote
        if self._inputs.validation:
            remote.link.call(
                UpdateJob(remote.attempt, rows=self._now.position.rows, note="validating")
            )
            self._notify("on_test_begin", {})
            validated = evaluation.score(
                remote, self._producers[1].name, "There are no rows to validate on."
            )
            self._notify("on_test_end", validated)
            logs |= {f"val_{name}": value for name, value in validated.items()}
        # The epoch counts as done before its callbacks run, so that a loss never repeats them.
        history = [*self._now.history, logs]
        self._kept = replace(
            self._now, position=Position(epoch + 1), tally=Tally(), history=history
        )
        self._notify("on_epoch_end", self._earlier_epochs + epoch, logs)
        logs.update({name: _plain(value) for name, value in logs.items()})
        numbers = {name: value for name, value in logs.items() if isinstance(value, float)}
        remote.link.call(UpdateJob(remote.attempt, metrics=numbers))
        self._note_epochs(epoch)
        self._planner.schedule.reserve(time.monotonic() - began)
        if self._planner.schedule.auto:
            self._follow_best(epoch)
        if self._trial and self._trial.prunes and self._trial.prunes(epoch + 1, logs):
            self._kept, remote.last_note = replace(self._now, stopped=True), PRUNED

    def _patch(self, patches: list[Patch]) -> None:
        self._kept = replace(self._now, state=patched(self._now.state, patches))
        self._nodes.load(patches)

    def _review(self) -> Review:
        return self._planner.schedule.review(self._now.history)

    def _follow_best(self, epoch: int) -> None:
        if (found := self._review()).best == epoch:
            self._kept = replace(self._now, best=self._now.state)
        if self._planner.schedule.is_over(found):
            self._kept = replace(self._now, stopped=True)
        elif found.plateau:
            self._patch([Patch(index, 0, value) for index, value in enumerate(self._now.best)])

    def _note_epochs(self, first: int) -> None:
        rows = enumerate(self._now.history[first:], first + 1)
        numbers = {e: {k: v for k, v in row.items() if isinstance(v, float)} for e, row in rows}
        self.remote.link.call(NoteEpochs(self.remote.attempt, numbers))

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
        self.caller.ask(call, self.remote.stop) if self.caller else call()

    def _notify(self, hook: str, *args: Any) -> None:
        if not self._request.callbacks:
            return
        callbacks = self._local()
        self._call(callbacks, hook, *args)
        stopped = self._now.stopped or bool(callbacks.model.stop_training)
        self._kept = replace(self._now, stopped=stopped)
        self._patch(callbacks.changes())

    def _finish(self) -> None:
        self.remote.stop_feeding()
        earlier, epochs = self._earlier_epochs, len(self._now.history)
        if self._planner.schedule.auto and self._now.best:
            self._kept, epochs = replace(self._now, state=self._now.best), self._review().best + 1
        survey, validation = self._inputs.survey, self._inputs.validation
        loss = (self._now.settings or {}).get("loss", "")
        baselines = validation.label.baselines(loss) if validation else {}
        if (self._now.settings or {}).get("loss_weights", "None") not in ("None", "1"):
            baselines.pop("loss", None)
        self._report = Report(earlier + epochs, baselines, survey.unused, survey.leaks)
        if not self._trial:
            self.warn_if_cut_short()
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
