"""Get ready for a change of size while the fit trains on.

The new workers build the model and rehearse its step, and Dask reads the rows that come next,
since every worker's share of them changes. The fit then stands still only to connect and to hand
the new workers its state.
"""

from __future__ import annotations

import copy
import threading
from concurrent.futures import Future, ThreadPoolExecutor

from dtf_lab.common.errors import DtfError
from dtf_lab.common.logs import tolerating
from dtf_lab.data.feed.pipeline import Stock
from dtf_lab.data.feed.plan import Position
from dtf_lab.driver.fit.inputs import Inputs
from dtf_lab.driver.fit.planner import Planner
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.model.training.messages import OpenTrainer, WarmUp
from dtf_lab.model.training.state import FitPlan
from dtf_lab.protocol.to_scheduler import PauseJob, ReserveNewNodes

# The group that is begun, the new workers' first, and one for the training done in the meantime.
_LEAST_GROUPS = 3


class Resize:
    """Begins at once. When it is `ready`, it ends the round of training that is under way."""

    def __init__(
        self, remote: RemoteJob, planner: Planner, inputs: Inputs, position: Position
    ) -> None:
        self._remote = copy.copy(remote)  # The copy keeps to this attempt, and stops with it.
        self._remote.stop = threading.Event()
        self._planner, self._inputs, self._position = planner, inputs, position
        self._stock: Stock = {}
        self.ready = False
        remote.aside(self._prepare, self._remote.stop)

    def leave_rows(self, position: Position) -> None:
        """Leave the rows that were read to the next attempt, which starts from `position`."""
        pipeline = self._inputs.training
        pipeline.keep_stock(self._stock, pipeline.steps(position, self._horizon(position)))
        self._stock.clear()

    def _horizon(self, position: Position) -> int:
        """By the end of the next epoch, every partition has had its turn."""
        return min(position.epoch + 2, self._inputs.training.options.epochs)

    def _prepare(self, stop: threading.Event) -> None:
        remote = self._remote
        known = remote.allocation.workers
        # Nothing here is needed. The next attempt meets a failure again, and reports it.
        with tolerating("get ready for new nodes", Exception), ThreadPoolExecutor(1) as pool:
            while allocation := remote.link.long_call(ReserveNewNodes(remote.attempt), stop):
                new, known = [n for n in allocation.workers if n not in known], allocation.workers
                building = pool.submit(self._build, new, self._planner.plan(allocation))
                if self._inputs.training.source.repeatable:
                    self._read_ahead(building, stop)
                building.result()
        self.ready = True
        with tolerating("end a round of training", DtfError):
            remote.link.long_call(PauseJob(remote.attempt), stop)

    def _build(self, workers: list[str], plan: FitPlan) -> None:
        if workers:
            self._remote.hand_out(workers, OpenTrainer(plan))
            self._remote.perform(workers, WarmUp())

    def _read_ahead(self, building: Future[None], stop: threading.Event) -> None:
        """Past the first groups, go on while there is time, and room as for a cache."""
        pipeline, room = self._inputs.training, self._inputs.allowance()
        steps = pipeline.steps(self._position, self._horizon(self._position))
        groups = ((epoch, indices) for epoch, _, indices in steps if indices)
        for number, (epoch, indices) in enumerate(groups):
            fits = room is not None and room.take(pipeline.group_bytes)
            if number >= _LEAST_GROUPS and (building.done() or not fits):
                return
            pipeline.read_ahead(epoch, indices, self._stock, stop)
