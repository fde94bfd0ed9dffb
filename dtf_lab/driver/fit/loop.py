"""Drive a fit from its request to its outcome, through losses of nodes and changes of size."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass
from typing import Any, NoReturn

from dtf_lab.common.errors import ClusterError, NodeLost, TrainingFailed
from dtf_lab.common.options import settings
from dtf_lab.driver import leases
from dtf_lab.driver.caller_thread import CallerThread
from dtf_lab.driver.fit import state_machine
from dtf_lab.driver.fit.request import FitRequest
from dtf_lab.driver.fit.resize import Resize
from dtf_lab.driver.fit.setup import FitSetup
from dtf_lab.driver.fit.training import Pruner, Replanned, Training
from dtf_lab.driver.inputs.opening import FitInputs
from dtf_lab.driver.link import Link
from dtf_lab.driver.outcome import Outcome
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.protocol.records import NodeRequest
from dtf_lab.protocol.runs import RunFacts
from dtf_lab.protocol.status import PS, WORKER
from dtf_lab.protocol.to_scheduler import UpdateJob


@dataclass(frozen=True)
class PartOfRun:
    """What a trial or a fold gets from the run that it belongs to."""

    inputs: FitInputs
    facts: RunFacts
    prunes: Pruner | None = None


class Fit:
    def __init__(self, link: Link, request: FitRequest, part: PartOfRun | None = None) -> None:
        self._request, self._part = request, part
        self._training: Training | None = None
        self._resize: Resize | None = None
        self.caller: CallerThread | None = None  # The thread in which callbacks are to run.
        self._most_restarts = settings.count("recovery.max-restarts")
        self._interval = settings.seconds("recovery.checkpoint-interval")
        plan = request.plan()
        wanted = NodeRequest("fit", (WORKER, PS) if plan.uses_ps else (WORKER,), plan.most_workers)
        self.remote = RemoteJob(link, wanted, part.facts if part else request.run_facts())

    @property
    def network(self) -> Any:
        """The driver's own copy of the network, if callbacks have given it the final state."""
        return self._training.hooks.model if self._training else None

    def outcome(self) -> Outcome | None:
        return self._training.outcome() if self._training else None

    def run(self) -> None:
        with contextlib.ExitStack() as closing, self.remote:
            self._started = time.monotonic()
            shared = self._part.inputs if self._part else None
            self._setup = FitSetup(self.remote, self._request, shared)
            closing.callback(self._setup.close)
            try:
                self._train()
            finally:
                if self._training and self._training.tables:
                    state, remote = self._training.state, self.remote
                    state.update(
                        tables=leases.lease_tables(remote.link, remote.name, state.now.tables)
                    )
                self.remote.keep(self.outcome())

    def _train(self) -> None:
        machine = state_machine.FitMachine(self._most_restarts, self._interval)
        instruction: state_machine.Instruction = state_machine.Prepare()
        while not isinstance(instruction, state_machine.Finish):
            try:
                happened = self._follow(instruction)
            except NodeLost as loss:
                happened = loss
            instruction = machine.handle(happened)
        assert self._training
        self._training.finish()

    def _follow(self, instruction: state_machine.Instruction) -> state_machine.Event:
        training = self._training
        match instruction:
            case state_machine.TrainRound(seconds, prepare_resize) if training:
                if prepare_resize:
                    self._resize = Resize(self.remote, self._setup.trainer_setup)
                with contextlib.suppress(Replanned):
                    return self._round_ended(training, training.round(seconds))
                self.remote.retry(None)
            case state_machine.DrainNodes():
                if training and training.tables:  # Their copies may all be on workers that leave.
                    training.write()
                self.remote.retry(None)
            case state_machine.Recover(loss, pause):
                try:
                    self.remote.stop.wait(pause)
                    self.remote.retry(str(loss))
                    self._setup.forget()
                except ClusterError as error:
                    self._give_up(str(error), loss)
            case state_machine.GiveUp(loss, losses):
                why = f"Nodes were lost {losses} times with no training kept in between"
                self._give_up(f"{why} (dtf.recovery.max-restarts).", loss)
            case _:
                return self._round_ended(self._prepare(), progressed=False)
        return state_machine.NodesDrained()

    def _prepare(self) -> Training:
        self._resize = None
        if self._training:
            attempt = self._setup.reopen(self._training.state.now.position)
            self._training.join(attempt, is_first=False)
            return self._training
        attempt, prunes = self._setup.settle(), self._part.prunes if self._part else None
        self._training = Training(
            self.remote, self._setup, attempt, self._started, self.caller, prunes
        )
        self._training.join(attempt, is_first=True)
        return self._training

    def _give_up(self, why: str, loss: NodeLost) -> NoReturn:
        kept = " The last good weights are in this error's `trained`." if self._training else ""
        raise TrainingFailed(
            f"Training could not go on. {why}{kept} If memory ran out, use smaller partitions or "
            f"more memory. Last loss: {loss}"
        ) from None

    def _round_ended(self, training: Training, progressed: bool) -> state_machine.RoundEnded:
        """Tell the views where the fit is, and hear whether its nodes are to change."""
        if training.is_done:
            return state_machine.RoundEnded(done=True)
        now = training.state.now
        update = UpdateJob(
            self.remote.attempt,
            note="",
            epoch=now.position.epoch + 1,
            rows=now.tally.rows,
            epoch_rows=training.epoch_rows,
        )
        resize_wanted = self.remote.link.call(update)
        return state_machine.RoundEnded(
            progressed=progressed,
            resize_wanted=resize_wanted,
            new_nodes_ready=bool(self._resize and self._resize.ready),
        )
