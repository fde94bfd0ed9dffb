"""A fit's progress, and the files that keep it: one `.npz` each, with no pickle in it."""

from __future__ import annotations

import contextlib
import io
import json
import re
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import tenacity
from numpy.typing import NDArray

from dtf_lab.common.errors import DataError
from dtf_lab.common.files import storage
from dtf_lab.common.logs import best_effort, warn
from dtf_lab.common.options import settings
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed.row_order import Position
from dtf_lab.data.tables.saving import TableFolder, manifest
from dtf_lab.data.tables.table import Table
from dtf_lab.formats import migrations, old_checkpoints, plans, vocabularies
from dtf_lab.models.base import Model
from dtf_lab.networks.state import AS_BUILT, LastBatch, State, Tally
from dtf_lab.plan.plan import Plan

T = TypeVar("T")
_NAME = re.compile(r"checkpoint-(\d+)\.npz")
# Each store raises errors of its own, and most of them are no `OSError`.
_persisting = tenacity.Retrying(
    stop=tenacity.stop_after_attempt(3), wait=tenacity.wait_incrementing(0.2, 0.8), reraise=True
)


@dataclass(frozen=True)
class CallbackState:
    """The attributes of a callback that have changed in training."""

    kind: str
    plain: dict[str, Any]
    arrays: dict[str, list[NDArray[Any]]]


@dataclass(frozen=True)
class Identity:
    """What tells a fit's model and data from others, so that no other fit resumes from it."""

    signature: str  # Equal for networks whose states can stand in for each other.
    settings: dict[str, str]  # A resumed fit may change these, and is told so.
    data: dict[str, Any]
    frozen_digest: int = 0
    continues: int | None = None  # A digest of the history before this fit. Old files have none.


@dataclass(frozen=True)
class Checkpoint:
    """Weights and optimizer state, with exactly the rows that went into them."""

    state: State
    plan: Plan
    identity: Identity
    encoding: Encoding | None  # Formats before 6 have none.
    network: dict[str, Any] | None = None  # The version and the configs of a built-in one.
    position: Position = field(default_factory=Position)
    tally: Tally = field(default_factory=Tally)  # The metrics of the epoch so far.
    history: list[dict[str, Any]] = field(default_factory=list)
    stopped: bool = False
    best: State = field(default_factory=dict)  # The state of the best epoch, under "auto".
    average: State = field(default_factory=dict)  # Of the weights, if the schedule keeps one.
    workers: State = field(default_factory=dict)  # Their random draws, and local mode's momentum.
    frozen: tuple[str, ...] = ()  # The names in the state that no file holds.
    tables: tuple[Table, ...] = ()
    best_tables: tuple[Table, ...] = ()
    checksums: dict[int, int] = field(default_factory=dict)  # Of the partitions read so far.
    callbacks: tuple[CallbackState, ...] = ()
    extra_batches: int = 0  # The batches of all workers beyond the optimizer's count of steps.
    origin: str = ""  # The file that it was read from.

    def model_for(self, given: Model) -> Model:
        """Return the model that builds the network with which this fit began."""
        if self.network is None:
            return given
        if self.encoding is None:
            return old_checkpoints.model_for(given, self.network["version"])
        return given.with_network(self.network)


def _arrays_of(checkpoint: Checkpoint) -> dict[str, Any]:
    arrays = {f"tally/{n}": values for n, values in enumerate(checkpoint.tally.values)}
    for part in ("state", "best", "average", "workers"):
        for name, values in getattr(checkpoint, part).items():
            arrays[f"{part}/{name}"] = AS_BUILT if name in checkpoint.frozen else values
    for number, callback in enumerate(checkpoint.callbacks):
        for name, held in callback.arrays.items():
            arrays |= {f"callbacks/{number}/{name}/{n}": one for n, one in enumerate(held)}
    # NumPy's files know no bfloat16; assigning it later casts it back exactly.
    return {
        name: one.astype("f4") if one.dtype.kind == "V" else one for name, one in arrays.items()
    }


def _packed(checkpoint: Checkpoint, ids: vocabularies.Files) -> bytes:
    assert checkpoint.encoding
    header = {
        "format": migrations.CHECKPOINT_FORMAT,
        "plan": plans.to_json(checkpoint.plan),
        "identity": vars(checkpoint.identity),
        "encoding": checkpoint.encoding.to_json(),
        "network": checkpoint.network,
        "ids": ids,
        "position": checkpoint.position.to_json(),
        "rows": checkpoint.tally.rows,
        "last_batch": [*vars(checkpoint.tally.last).values()],
        "history": checkpoint.history,
        "stopped": checkpoint.stopped,
        "frozen": checkpoint.frozen,
        "tables": [*map(manifest, checkpoint.tables)],
        "best_tables": [*map(manifest, checkpoint.best_tables)],
        "extra_batches": checkpoint.extra_batches,
        "checksums": [*checkpoint.checksums.items()],
        "callbacks": [[one.kind, one.plain, [*one.arrays]] for one in checkpoint.callbacks],
    }
    buffer, text = io.BytesIO(), np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez(buffer, header=text, **_arrays_of(checkpoint))
    return buffer.getvalue()


def _header(stored: Any, name: str) -> dict[str, Any]:
    header = json.loads(stored["header"].tobytes())
    migrations.update_checkpoint(header, name)
    return header


class Checkpoints:
    """A folder of numbered checkpoints."""

    def __init__(self, url: Any, options: Mapping[str, Any] | None) -> None:
        self._store, self._folder = storage.filesystem(url, options)
        self.shown, self._tables = storage.redacted(url), TableFolder(url, options)
        self._ids: vocabularies.Files | None = None  # They are written once for each fit.
        self._keep = settings.count("recovery.keep-checkpoints", 1)
        try:
            storage.make_folder(self._store, self._folder)
        except Exception as error:
            raise DataError(f"Cannot write checkpoints to {self.shown}: {error}") from error

    def _paths(self) -> list[str]:
        self._store.invalidate_cache()
        with contextlib.suppress(FileNotFoundError):
            return list(self._store.ls(self._folder, detail=False))
        return []

    def _numbered(self) -> list[tuple[int, str]]:
        found = [(_NAME.fullmatch(path.rsplit("/", 1)[-1]), path) for path in self._paths()]
        return sorted((int(match[1]), path) for match, path in found if match)

    def _read(self, action: Callable[[], T]) -> T:
        try:
            return _persisting(action)
        except Exception as error:  # Starting afresh would pass over the work that is there.
            raise DataError(f"Cannot read the checkpoints in {self.shown}: {error}") from error

    def _encoding(self, header: dict[str, Any]) -> Encoding | None:
        if header["encoding"] is None:
            return None
        encoding = Encoding.from_json(header["encoding"])
        return vocabularies.read(self._store, self._folder, self.shown, encoding, header["ids"])

    def _unpacked(self, content: bytes, name: str) -> Checkpoint:
        with np.load(io.BytesIO(content), allow_pickle=False) as stored:
            header = _header(stored, name)

            def under(prefix: str) -> State:
                keys = [key for key in stored.files if key.startswith(prefix)]
                return {key.removeprefix(prefix): stored[key] for key in keys}

            callbacks = [
                CallbackState(
                    kind, plain, {a: [*under(f"callbacks/{n}/{a}/").values()] for a in arrays}
                )
                for n, (kind, plain, arrays) in enumerate(header["callbacks"])
            ]
            tally = [*under("tally/").values()][: header.get("tally_arrays")]
            return Checkpoint(
                state=under("state/"),
                plan=plans.from_json(header["plan"]),
                identity=Identity(**header["identity"]),
                encoding=self._encoding(header),
                network=header["network"],
                position=Position.from_json(header["position"]),
                tally=Tally(header["rows"], tally, LastBatch(*header["last_batch"])),
                history=header["history"],
                stopped=header["stopped"],
                best=under("best/"),
                average=under("average/"),
                workers=under("workers/"),
                frozen=tuple(header["frozen"]),
                tables=self._tables.read(header["tables"]),
                best_tables=self._tables.read(header["best_tables"]),
                checksums=dict(header["checksums"]),
                callbacks=tuple(callbacks),
                extra_batches=header["extra_batches"],
                origin=name,
            )

    def latest(self) -> Checkpoint | None:
        numbered = self._read(self._numbered)
        for _, path in reversed(numbered):
            name = f"{self.shown}/{path.rsplit('/', 1)[-1]}"
            try:
                return self._unpacked(self._read(partial(self._store.cat_file, path)), name)
            except DataError:
                raise
            except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
                warn(f"{name} is damaged ({error}); trying the one before.")
        if numbered:
            raise DataError(f"Every checkpoint in {self.shown} is damaged. Use another folder.")
        return None

    def latest_plan(self) -> Plan | None:
        """Return the plan of the newest checkpoint that can be read, without its arrays."""
        for _, path in reversed(self._read(self._numbered)):
            with contextlib.suppress(ValueError, KeyError, EOFError, OSError, zipfile.BadZipFile):
                return plans.from_json(self._header(path)["plan"])
        return None

    def write(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """Write a checkpoint, or else warn and return None, so that training goes on.

        The file that lists the tables' segments is written after them.
        """
        try:
            tables = _persisting(self._tables.write, checkpoint.tables)
            best = _persisting(self._tables.write, checkpoint.best_tables)
            if self._ids is None:
                place = self._store, self._folder, checkpoint.encoding
                self._ids = _persisting(vocabularies.write, *place)
            _persisting(self._write, _packed(checkpoint, self._ids))
        except Exception as error:
            warn(f"Could not write a checkpoint to {self.shown}, and training goes on: {error}")
            return None
        with best_effort("remove old segments", Exception):
            if tables:
                headers = [self._header(path) for _, path in self._numbered()]
                self._tables.keep_only(
                    m for one in headers for m in one["tables"] + one["best_tables"]
                )
        return replace(checkpoint, tables=tables, best_tables=best)

    def _header(self, path: str) -> dict[str, Any]:
        with self._store.open(path, "rb") as file, np.load(file) as stored:
            return _header(stored, path)

    def _write(self, content: bytes) -> None:
        numbered = self._numbered()
        number = numbered[-1][0] + 1 if numbered else 1
        storage.write(self._store, f"{self._folder}/checkpoint-{number:06}.npz", content)
        with best_effort("remove old checkpoints", Exception):
            stale = [p for p in self._paths() if _NAME.search(p) and p.endswith(storage.PARTIAL)]
            for old in stale + [p for _, p in numbered[: max(len(numbered) + 1 - self._keep, 0)]]:
                storage.remove(self._store, old)
