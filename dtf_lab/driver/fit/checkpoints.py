"""A fit's progress, and the files that keep it: one `.npz` each, with no pickle in it."""

from __future__ import annotations

import contextlib
import io
import json
import re
import time
import zipfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from dtf_lab.common import settings, storage
from dtf_lab.common.errors import DataError
from dtf_lab.common.logs import tolerating, warn
from dtf_lab.data.feed.plan import Position
from dtf_lab.data.tables.saving import TableFolder, manifest
from dtf_lab.data.tables.table import Table
from dtf_lab.model.frozen import AS_BUILT
from dtf_lab.model.training.state import Tally, Values

FORMAT = 5
_RETRY_SECONDS = (0.2, 1.0)
T = TypeVar("T")
_NAME = re.compile(r"checkpoint-(\d+)\.npz")


@dataclass(frozen=True)
class Checkpoint:
    """Weights and optimizer state, with exactly the rows that went into them.

    `tally` holds the metrics of the epoch so far. `seed`, `group_size`, `fixed_shares` and
    `striped` settle the order of rows.
    """

    state: Values
    seed: int
    group_size: int
    model: str
    data: dict[str, Any]
    position: Position = field(default_factory=Position)
    tally: Tally = field(default_factory=Tally)
    history: list[dict[str, Any]] = field(default_factory=list)
    stopped: bool = False
    settings: dict[str, str] | None = None  # Format 1 has none.
    fixed_shares: bool = False  # Formats 1 and 2 cut each epoch afresh.
    best: Values = field(default_factory=list)  # The state of the best epoch, under "auto".
    average: Values = field(default_factory=list)  # Of the weights, if the schedule keeps one.
    recipe: int = 1  # Which of a `ModelSpec`'s recipes it follows. Before format 4 there was one.
    striped: bool = False  # Before format 5, every group was whole partitions.
    frozen: tuple[int, ...] = ()  # The places in the state that no file holds.
    frozen_digest: int = 0
    tables: tuple[Table, ...] = ()
    best_tables: tuple[Table, ...] = ()
    origin: str = ""  # The file that it was read from.

    def to_bytes(self) -> bytes:
        header = {
            "format": FORMAT,
            "seed": self.seed,
            "group_size": self.group_size,
            "model": self.model,
            "data": self.data,
            "position": self.position.to_json(),
            "rows": self.tally.rows,
            "history": self.history,
            "stopped": self.stopped,
            "settings": self.settings,
            "fixed_shares": self.fixed_shares,
            "recipe": self.recipe,
            "striped": self.striped,
            "frozen": self.frozen,
            "frozen_digest": self.frozen_digest,
            "tables": [*map(manifest, self.tables)],
            "best_tables": [*map(manifest, self.best_tables)],
        }
        arrays: dict[str, Any] = {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)}
        for prefix, values in (
            ("state", self.state),
            ("tally", self.tally.values),
            ("best", self.best),
            ("average", self.average),
        ):
            for number, value in enumerate(values):
                value = AS_BUILT if prefix != "tally" and number in self.frozen else value
                # NumPy's files know no bfloat16; assigning it later casts it back exactly.
                arrays[f"{prefix}/{number}"] = (
                    value.astype("f4") if value.dtype.kind == "V" else value
                )
        buffer = io.BytesIO()
        np.savez(buffer, **arrays)
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, content: bytes, name: str, folder: TableFolder) -> Checkpoint:
        with np.load(io.BytesIO(content), allow_pickle=False) as stored:
            header = json.loads(stored["header"].tobytes())
            if header["format"] > FORMAT:
                raise DataError(
                    f"{name} is in format {header['format']}, and this dtf_lab reads up to "
                    f"{FORMAT}. Upgrade dtf_lab."
                )

            def values(prefix: str) -> Values:
                count = sum(key.startswith(f"{prefix}/") for key in stored.files)
                return [stored[f"{prefix}/{number}"] for number in range(count)]

            return cls(
                values("state"),
                header["seed"],
                header["group_size"],
                header["model"],
                header["data"],
                Position.from_json(header["position"]),
                Tally(header["rows"], values("tally")),
                header["history"],
                header["stopped"],
                header.get("settings"),
                header.get("fixed_shares", False),
                values("best"),
                values("average"),
                header.get("recipe", 1),
                header.get("striped", False),
                tuple(header.get("frozen", ())),
                header.get("frozen_digest", 0),
                folder.read(header.get("tables", ())),
                folder.read(header.get("best_tables", ())),
                name,
            )


def _persisting(action: Callable[[], T]) -> T:
    """Each store raises errors of its own, and most of them are no `OSError`."""
    for seconds in _RETRY_SECONDS:
        with tolerating("reach the checkpoints", Exception):
            return action()
        time.sleep(seconds)
    return action()


class Checkpoints:
    """A folder of numbered checkpoints."""

    def __init__(self, url: Any, options: Mapping[str, Any] | None) -> None:
        self._store, self._folder = storage.filesystem(url, options)
        self.shown, self._tables = storage.redacted(url), TableFolder(url, options)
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

    def latest(self) -> Checkpoint | None:
        numbered = self._read(self._numbered)
        for _, path in reversed(numbered):
            name = f"{self.shown}/{path.rsplit('/', 1)[-1]}"
            try:
                return Checkpoint.from_bytes(
                    self._read(partial(self._store.cat_file, path)), name, self._tables
                )
            except DataError:
                raise
            except (ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
                warn(f"{name} is damaged ({error}); trying the one before.")
        if numbered:
            raise DataError(f"Every checkpoint in {self.shown} is damaged. Use another folder.")
        return None

    def write(self, checkpoint: Checkpoint) -> Checkpoint | None:
        """A failure costs only this checkpoint: it warns, and training goes on.

        The file that lists the tables' segments is written after them.
        """
        try:
            tables = _persisting(partial(self._tables.write, checkpoint.tables))
            best = _persisting(partial(self._tables.write, checkpoint.best_tables))
            _persisting(partial(self._write, checkpoint.to_bytes()))
        except Exception as error:
            warn(f"Could not write a checkpoint to {self.shown}, and training goes on: {error}")
            return None
        with tolerating("remove old segments", Exception):
            if tables:
                headers = [self._header(path) for _, path in self._numbered()]
                self._tables.keep_only(
                    m for one in headers for m in one["tables"] + one["best_tables"]
                )
        return replace(checkpoint, tables=tables, best_tables=best)

    def _header(self, path: str) -> dict[str, Any]:
        with self._store.open(path, "rb") as file, np.load(file) as stored:
            return json.loads(stored["header"].tobytes())

    def _write(self, content: bytes) -> None:
        numbered = self._numbered()
        number = numbered[-1][0] + 1 if numbered else 1
        storage.write(self._store, f"{self._folder}/checkpoint-{number:06}.npz", content)
        with tolerating("remove old checkpoints", Exception):
            stale = [p for p in self._paths() if _NAME.search(p) and p.endswith(storage.PARTIAL)]
            for old in stale + [p for _, p in numbered[: max(len(numbered) + 1 - self._keep, 0)]]:
                storage.remove(self._store, old)
