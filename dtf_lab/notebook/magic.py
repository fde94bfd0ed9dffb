"""The `%dtf` and `%%dtf` magics."""

from __future__ import annotations

import difflib
from dataclasses import dataclass, fields
from html import escape
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from dtf_lab.client.calls.prepared import OF_EACH_FIT
from dtf_lab.common.errors import ArgumentError, ClusterError, DataError, NodeLost, suggestion
from dtf_lab.data.options import FeedOptions
from dtf_lab.driver.fit.arguments.options import FitOptions
from dtf_lab.notebook import cells, completion, words
from dtf_lab.notebook.display import session_bundle
from dtf_lab.notebook.session import NEW_LOCAL, Session
from dtf_lab.views import status_table

_FEED_KEYS = tuple(FeedOptions.names())
_FIT_KEYS = (*(field.name for field in fields(FitOptions) if field.metadata), "into", "detach")
_JOBS = ("ps", "worker", "chief", "evaluator")
_NAME_VARIABLES = ("transform", "validation_data", "callbacks", "class_weight", "client")
_PREPARE_KEYS = (*(key for key in _FEED_KEYS if key not in OF_EACH_FIT), "name", "model", "into")


@dataclass(frozen=True)
class Command:
    usage: str
    purpose: str
    keys: tuple[str, ...] = ()
    words: range = range(1)


COMMANDS = {
    "start": Command(
        "ps=2 worker=4 [client=ADDRESS]",
        "Start a cluster and bind it to `dtf`",
        (*_JOBS, "client"),
    ),
    "connect": Command("[client=ADDRESS]", "Attach to a running cluster", ("client",)),
    "status": Command("", "Show the nodes and the job"),
    "feed": Command(
        "DATA [label=y ...]", "Stream a dataframe", (*_FEED_KEYS, "name", "broadcast"), range(1, 2)
    ),
    "fit": Command(
        "MODEL DATA label=y [into=trained ...]", "Train", (*_FEED_KEYS, *_FIT_KEYS), range(2, 3)
    ),
    "prepare": Command(
        "DATA label=y [into=rows ...]",
        "Keep encoded rows on the cluster",
        _PREPARE_KEYS,
        range(1, 2),
    ),
    "runs": Command("", "Show every fit and trial, with curves"),
    "scale": Command("worker=8", "Change the number of nodes", _JOBS),
    "adapt": Command("[minimum=1] [maximum=64]", "Follow the Dask workers", ("minimum", "maximum")),
    "logs": Command("[NODE]", "Print what the nodes printed", ("node",), range(2)),
    "dashboard": Command("", "Link to the dashboard page"),
    "cancel": Command("", "Cancel running jobs and feeds"),
    "restart": Command("", "Give every node a new process"),
    "stop": Command("[discard=True]", "Stop the cluster", ("discard",)),
    "help": Command("", "Show this"),
}
_RUN = Command("[job=worker]", "Run the cell on nodes, with `node` defined", ("job",))


class Magic:
    def __init__(self, session: Session) -> None:
        self._session = session

    def __call__(self, line: str, cell: str | None = None) -> Any:
        try:
            return self._dispatch(line, cell)
        except NodeLost:
            raise
        except (ArgumentError, DataError, ClusterError) as error:
            raise UsageError(" ".join(str(error).split())) from None

    def _dispatch(self, line: str, cell: str | None) -> Any:
        given, pairs = words.split(line)
        if not given and not pairs and cell is None:
            self._session.running()
            return display(session_bundle(self._session), raw=True)
        commands = COMMANDS if cell is None else {"run": _RUN}
        name, *rest = given or [""]
        if name == "run" and cell is None:
            raise ArgumentError("run takes a whole cell: begin the cell with %%dtf run.")
        if name not in commands:
            hint = suggestion(name, commands) or f" Try one of: {', '.join(commands)}."
            raise ArgumentError(f"Unknown command {name!r}.{hint}")
        command = commands[name]
        if len(rest) not in command.words:
            raise ArgumentError(f"Usage: %dtf {name} {command.usage}")
        for key in pairs.keys() - set(command.keys):
            hint = suggestion(key, command.keys)
            # Any job name may start, but not one that is a slip for a usual word.
            if name not in ("start", "scale") or _is_slip(key, command.keys):
                raise ArgumentError(f"{name} has no option {key!r}.{hint}")
        options = {key: self._value(key, text) for key, text in pairs.items()}
        return getattr(self, f"_{name}")(*rest, *([] if cell is None else [cell]), **options)

    def _value(self, key: str, text: str) -> Any:
        if key == "into" and not str(into := words.value(text)).isidentifier():
            raise ArgumentError(f"into must be a variable's name, not {into!r}.")
        if key in _NAME_VARIABLES and text.isidentifier() and text not in ("None", NEW_LOCAL):
            return self._session.variable(text)
        return text if key == "name" and not words.is_quoted(text) else words.value(text)

    def _data(self, word: str) -> Any:
        return self._session.variable(word) if word.isidentifier() else words.value(word)

    def _start(self, client: Any = None, **jobs: Any) -> None:
        print(self._session.start(jobs, client))
        if link := self._session.require().dashboard_link:
            print(f"Dashboard: {link}")

    def _connect(self, client: Any = None) -> None:
        print(self._session.connect(client))
        if (cluster := self._session.cluster) and (job := cluster.status().job):
            print(f"Last job: {job}")

    def _status(self) -> Any:
        return self._session.require().status()

    def _feed(self, data: str, /, **options: Any) -> Any:
        return self._session.require().feed(self._data(data), **options)

    def _fit(self, model: str, data: str, /, into: Any = None, **options: Any) -> Any:
        session = self._session
        trained = session.require().fit(session.model(model), self._data(data), **options)
        print(session.keep(trained, into or ("run" if options.get("detach") else "trained")))
        return trained

    def _prepare(self, data: str, /, model: Any = None, into: Any = None, **options: Any) -> Any:
        session = self._session
        model = model and session.model(model)
        rows = session.require().prepare(self._data(data), model=model, **options)
        print(session.keep(rows, into or "rows"))
        return rows

    def _runs(self) -> Any:
        return (self._session.running() or self._session.cluster or self._session.require()).runs

    def _scale(self, **jobs: Any) -> None:
        (cluster := self._session.require()).scale(**jobs)
        print(f"Scaled to {status_table.shape(cluster.status().counts)}.")

    def _adapt(self, **bounds: Any) -> None:
        self._session.require().adapt(**bounds)
        print("The workers now follow the Dask workers, until you scale.")

    def _logs(self, node: str | None = None) -> None:
        print(self._session.require().logs(node) or "The nodes have printed nothing.")

    def _dashboard(self) -> None:
        if (link := self._session.require().dashboard_link) is None:
            raise ClusterError("The Dask scheduler serves no dashboard.")
        anchor = f'<a href="{escape(link)}" target="_blank">{escape(link)}</a>'
        display({"text/plain": link, "text/html": anchor}, raw=True)

    def _cancel(self) -> None:
        print("Cancelled." if self._session.require()._cancel() else "Nothing is running.")

    def _restart(self) -> None:
        self._session.require().restart()
        print("Restarted.")

    def _stop(self, discard: Any = False) -> None:
        if not isinstance(discard, bool):
            raise ArgumentError(f"discard must be True or False, not {discard!r}.")
        print(self._session.stop(discard))

    def _help(self) -> None:
        print(help_text())

    def _run(self, cell: str, /, job: Any = "worker") -> None:
        cells.run(self._session.require(), cell, job if isinstance(job, list) else [job])


def _is_slip(key: str, known: tuple[str, ...]) -> bool:
    return bool(difflib.get_close_matches(key, known, cutoff=0.8))


def help_text() -> str:
    rows = [("%dtf", "Show the panel")]
    rows += [(f"%dtf {name} {c.usage}", c.purpose) for name, c in COMMANDS.items()]
    rows.append((f"%%dtf run {_RUN.usage}", _RUN.purpose))
    lines = [f"{usage:50}{purpose}" for usage, purpose in rows]
    return "\n".join([*lines, "", f"Feed options: {', '.join(_FEED_KEYS)}"])


def register(shell: Any) -> None:
    if hasattr(shell, "dtf_session"):
        return
    shell.dtf_session = session = Session(shell.user_ns)
    magic = Magic(session)

    def dtf(line: str, cell: str | None = None) -> Any:
        return magic(line, cell)

    dtf.__doc__ = help_text()
    shell.register_magic_function(dtf, "line_cell")
    keys = {name: command.keys for name, command in COMMANDS.items()}
    shell.Completer.custom_matchers.append(completion.matcher(session, keys))
    if hasattr(shell, "kernel"):
        shell.events.register("post_run_cell", session.announce)
