"""A fit as a `Run`, whichever process drives it, and the list of all runs."""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from html import escape
from typing import TYPE_CHECKING, Any, TypeVar, cast

import pandas as pd

from dtf_lab.client.jobs.job import CANCEL_SECONDS, Job
from dtf_lab.client.models.history import history_frame
from dtf_lab.client.models.trained import TrainedModel, load, trained_from
from dtf_lab.common import pickling
from dtf_lab.common.errors import ClusterError, DtfError, JobCancelled, TrainingFailed, suggestion
from dtf_lab.common.logs import best_effort, import_tensorflow
from dtf_lab.common.overrides import overriding
from dtf_lab.data.tables.table import RECEIVER
from dtf_lab.driver.link import Link
from dtf_lab.driver.outcome import Outcome
from dtf_lab.formats import run_records
from dtf_lab.protocol.runs import GetModel, ListRuns, RunStatus
from dtf_lab.protocol.to_scheduler import CancelJob
from dtf_lab.views import curves, run_tables, time_bars

if TYPE_CHECKING:
    from dtf_lab.client.models.given_model import GivenModel

T = TypeVar("T")
_POLL_SECONDS = 0.1


class Run(Job[T]):
    """A fit, a trial or a detached search. It is a `Job`, and `Cluster.runs` finds it again."""

    def __init__(
        self,
        link: Link,
        status: RunStatus,
        work: Callable[[], T] | None = None,
        stop: threading.Event | None = None,
    ) -> None:
        super().__init__(status.job.kind, work or self._follow, stop or threading.Event())
        self._link, self._known, self._driven_here = link, status, work is not None
        self._outcome: Callable[[], Outcome | None] = self._fetch
        self._trained: TrainedModel | None = None
        self._starting = threading.Lock()
        self._given_model: GivenModel | None = None

    def _status(self) -> RunStatus:
        if not self._known.over:
            with best_effort("ask about a run", ClusterError):
                found = self._link.call(ListRuns(self._link.cluster, self._known.job.id))
                self._known = found[0] if found else self._known
        return self._known

    def __repr__(self) -> str:
        return f"<Run {self._status().job}>"

    def _repr_html_(self) -> str:
        job = (status := self._status()).job
        lines = "".join(f"<div>{escape(line)}</div>" for line in (str(job), job.plan) if line)
        return f"{lines}{time_bars.of_run(job)}{curves.overlaid([status])}"

    @property
    def name(self) -> str:
        return self._known.job.name or self._status().job.name

    @property
    def state(self) -> str:
        """One of "waiting", "running", "finished", "pruned", "failed" and "cancelled"."""
        if (status := self._status()).job.ended or not self._future.done():
            return status.state
        return "cancelled" if isinstance(self._future.exception(), JobCancelled) else "failed"

    @property
    def history(self) -> pd.DataFrame:
        """The metrics so far, with a row for each epoch."""
        if self._driven_here and (outcome := self._outcome()):
            return history_frame(outcome.history)
        epochs = self._status().history
        return history_frame(list(epochs.values()), list(epochs))

    @property
    def seconds_left(self) -> float | None:
        """The estimated time left. It is None until the pace is steady, and 0 at the end."""
        job = self._status().job
        return 0.0 if job.ended else job.seconds_left

    @property
    def trained(self) -> TrainedModel | None:
        """The latest kept model, however the run ended, or None if no model is kept."""
        if self._trained is None:
            over, outcome = self.done(), self._outcome()
            trained = self._model_of(outcome) if outcome else None
            self._trained = trained if over else None
            return trained
        return self._trained

    def _model_of(self, outcome: Outcome, model: Any = None) -> TrainedModel:
        trained, status = trained_from(outcome, self._link, self.name, model), self._status()
        if "started" in (run := outcome.report.run):  # The report predates the run's end.
            last = {"state": status.state, "seconds": status.job.seconds, "epoch": status.job.epoch}
            trained._report = replace(outcome.report, run=run | last)
        earlier = max(len(outcome.history) - max(status.history, default=0), 0)
        trained._within = {earlier + at: row for at, row in status.within.items()}
        return trained

    def _fetch(self) -> Outcome | None:
        pickled = self._link.long_call(GetModel(self._known.job.id))
        if pickled is None:
            return None
        import_tensorflow()
        with overriding(RECEIVER, self._link):
            return pickling.unpack(pickled)

    def _follow(self) -> Any:
        while not (status := self._known).over:
            if not (found := self._link.call(ListRuns(self._link.cluster, status.job.id))):
                raise ClusterError(f"The scheduler no longer knows {status.job.name}.")
            self._known = found[0]
            time.sleep(0 if found[0].over else _POLL_SECONDS)
        job, outcome = status.job, self._fetch()
        if self._given_model:  # It needs the outcome too, which is too large to fetch twice.
            self._outcome = lambda: outcome
        if job.state != "finished":
            error = (JobCancelled if job.state == "cancelled" else TrainingFailed)(job.error)
            raise with_model_location(error, job.name, self._link) if outcome else error
        if outcome is None:
            raise ClusterError(
                f"The model of {job.name} is no longer kept. A search keeps its best few, and the "
                "scheduler as many as fit the setting dtf.runs.kept-bytes."
            )
        self._trained = self._model_of(outcome)
        outcome = replace(outcome, state={}, members=())  # The model has it now.
        if job.kind != "search":
            return self._trained
        return Search(self._trained, outcome.study, listed(self._link, job.id))

    def _start_following(self) -> None:
        with self._starting:
            if not self._thread.ident:
                self._thread.start()

    def done(self) -> bool:
        """Whether the run has ended, in whatever way."""
        return super().done() or (not self._driven_here and self._status().over)

    def result(self, timeout: float | None = None) -> T:
        """Wait for the model, or raise the run's error. A timeout leaves the run going.

        Once the run has ended, the Keras model that was passed to `fit` takes its last kept state.
        """
        self._start_following()
        with self._updating_given_model():
            return super().result(timeout)

    @contextlib.contextmanager
    def _updating_given_model(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            if self._future.done():
                with best_effort("give a model the state that its run has kept", DtfError):
                    self._update_given_model()
            raise
        self._update_given_model()

    def _update_given_model(self) -> None:
        if (given := self._given_model) is None:
            return
        if (outcome := self._outcome()) and (trained := self.trained):
            given.receive(trained, outcome)
        self._given_model = None

    def cancel(self) -> bool:
        """End the run and free its nodes. Return False if it had ended already."""
        if self._driven_here:
            return super().cancel()
        cancelled = self._link.long_call(CancelJob(self._known.job.id))
        deadline = time.monotonic() + CANCEL_SECONDS
        while cancelled and not self.done() and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return cancelled

    async def _awaited(self) -> T:
        self._start_following()
        with self._updating_given_model():
            return await super()._awaited()


def _variable_for(link: Link) -> str:
    """Return the name of the user's variable that holds the cluster, or else "dtf"."""
    known = list(vars(sys.modules["__main__"]).items())
    clusters = ((name, one) for name, one in known if type(one).__name__ == "Cluster")
    names = (name for name, one in clusters if vars(one).get("_line") is link and name[0] != "_")
    return next(names, "dtf")


def with_model_location(error: BaseException, name: str, link: Link) -> BaseException:
    """Say in the error where the run's model is. Errors of other libraries get a note."""
    note = f"The model as last kept is in {_variable_for(link)}.runs[{name!r}].trained."
    if isinstance(error, DtfError):
        first, gap, rest = str(error).partition("\n")
        error.args = (f"{first} {note}{gap}{rest}",)
    else:
        error.add_note(note)
    return error


class Runs(Sequence[Run[Any]]):
    """A list of runs, oldest first. Index it by position, or by name for the newest so named."""

    def __init__(self, runs: list[Run[Any]], unlisted: Sequence[Run[Any]] = ()) -> None:
        self._runs, self._unlisted = runs, unlisted

    def __len__(self) -> int:
        return len(self._runs)

    def __getitem__(self, key: Any) -> Any:
        if not isinstance(key, str):
            return Runs(self._runs[key]) if isinstance(key, slice) else self._runs[key]
        named = {run.name: run for run in (*self._unlisted, *self._runs)}
        if key not in named:
            raise KeyError(f"There is no run named {key!r}.{suggestion(key, named)}")
        return named[key]

    def __contains__(self, item: object) -> bool:
        return any(item is run or item == run.name for run in self._runs)

    def _statuses(self) -> list[RunStatus]:
        return [run._status() for run in self._runs]

    def to_frame(self) -> pd.DataFrame:
        """Return a row per run: its state and times, last metrics, trial parameters and options."""
        rows = []
        for status in self._statuses():
            job, facts = status.job, status.facts
            row = {
                "name": job.name,
                "state": status.state,
                "epoch": max(status.history, default=0),
                "started": pd.Timestamp(job.started, unit="s", tz="UTC"),
                "seconds": job.seconds,
            }
            named_by_user = status.figures | facts.options | facts.params
            # The row's columns come first, and win over any others of the same name.
            rows.append(row | named_by_user | row | {"error": job.error})
        return pd.DataFrame(rows, columns=None if rows else ["name", "state"])

    def __repr__(self) -> str:
        return run_tables.as_text(self._statuses())

    def _repr_html_(self) -> str:
        statuses = self._statuses()
        return run_tables.as_html(statuses) + curves.overlaid(run_tables.chosen(statuses))


def listed(link: Link, search: str = "") -> Runs:
    """Return all runs, or only the trials of the search with this job id."""
    try:
        statuses = link.call(ListRuns(link.cluster, unlisted=True))
    except ClusterError:
        statuses = []
    runs: list[Run[Any]] = []
    unlisted: list[Run[Any]] = []
    for status in statuses or [run._known for run in link.runs.values()]:
        if search in ("", status.job.search):
            run = link.runs.get(status.job.id) or Run(link, status)
            run._known = status
            in_list = status.listed and (status.job.kind != "search" or status.facts.detached)
            (runs if in_list else unlisted).append(run)
    return Runs(runs, unlisted)


def collect_detached(link: Link) -> list[Run[Any]]:
    """Fetch the detached runs' results, so that `listed` finds them once the cluster is gone."""
    runs = [run for run in listed(link) if run._known.facts.detached and not run._known.job.search]
    for run in runs:
        link.runs[run._known.job.id] = run
        with contextlib.suppress(DtfError):  # A failed run may still have a model.
            run.result(CANCEL_SECONDS)
        with best_effort("fetch a detached run's model", DtfError):
            run._trained = run.trained
    return runs


@dataclass(frozen=True, repr=False)
class Search:
    """The result of `search`: the `best` model, Optuna's `study`, and the trials' `runs`."""

    best: TrainedModel
    study: Any
    runs: Runs

    def __repr__(self) -> str:
        return f"<Search of {len(self.runs)} trials, best {self.best!r}>\n{self.runs!r}"

    def _repr_html_(self) -> str:
        return self.runs._repr_html_()


class _StoredRun(Run[TrainedModel]):
    def _status(self) -> RunStatus:
        return self._known

    @property
    def trained(self) -> TrainedModel | None:
        """The model from where it was last saved, or None if another has been saved over it."""
        if self._trained is None and (place := self._known.facts.options["saved"]):
            loaded = load(place)
            self._trained = loaded if loaded.run.get("id") == self._known.job.id else None
        return self._trained

    def result(self, timeout: float | None = None) -> TrainedModel:
        if (trained := self.trained) is None:
            raise ClusterError(f"The model of {self.name} was not saved, or has been saved over.")
        return trained

    def cancel(self) -> bool:
        if not self.done():
            raise ClusterError(f"Connect to the cluster of {self.name} to cancel it.")
        return False


def runs(directory: str | os.PathLike[str] | None = None) -> Runs:
    """Return the runs on disk, oldest first. `directory` defaults to `dtf.runs.directory`."""
    statuses = run_records.read(run_records.default_directory() if directory is None else directory)
    own = (status for status in statuses if status.job.kind != "search")
    return Runs([_StoredRun(cast(Any, None), status) for status in own])
