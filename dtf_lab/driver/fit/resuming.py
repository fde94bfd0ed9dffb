"""Whether a checkpoint fits the fit at hand, and what to tell the user of it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dtf_lab.common.errors import DataError
from dtf_lab.common.logs import warn
from dtf_lab.data.tables.table import Table
from dtf_lab.driver.fit.checkpoints import Checkpoint
from dtf_lab.model.building import fingerprint
from dtf_lab.model.training.state import Opened, Values


def _foreign(stored: Checkpoint, origin: str) -> DataError:
    folder = stored.origin.rsplit("/", 1)[0]
    return DataError(
        f"The checkpoint in {folder} comes from {origin}. It was left as it is; choose another "
        "checkpoint_dir."
    )


def require_same_data(stored: Checkpoint, data: dict[str, Any]) -> None:
    if differing := [
        key for key in {**data, **stored.data} if stored.data.get(key) != data.get(key)
    ]:
        raise _foreign(stored, f"other data (it differs in {differing[0]})")


def announce(stored: Checkpoint, signature: str, settings: dict[str, str], epochs: int) -> None:
    """Say that the fit resumes, or refuse a checkpoint of another model."""
    changed = fingerprint.differences(stored.settings, settings) if stored.settings else ""
    if stored.model != signature:
        raise _foreign(stored, f"another model ({changed})" if changed else "another model")
    position = stored.position
    text = f"Resuming from {stored.origin}, after {position.epoch} of {epochs} epochs"
    text += f" and {position.rows:,} rows of the next." if position.rows else "."
    if stored.stopped or position.epoch >= epochs:
        text += " That fit had ended, so nothing is trained now."
    if changed:
        text += f" Since it was written, {changed}."
    elif stored.settings is None:
        text += " It does not record the model's settings, so any change in them goes unnamed."
    warn(
        f"{text} The weights, the optimizer's state and its rate are the checkpoint's. To start "
        "afresh, choose another checkpoint_dir."
    )


def with_frozen(stored: Checkpoint, opened: Opened, built: Values) -> Checkpoint:
    """A checkpoint leaves frozen weights out, so the model must come with the same ones."""
    if opened.digests[0] != stored.frozen_digest:
        raise _foreign(stored, "a model with other frozen weights")

    def filled(state: Values) -> Values:
        return [built[n] if n in stored.frozen else value for n, value in enumerate(state)]

    state, best, average = map(filled, (stored.state, stored.best, stored.average))
    return replace(stored, state=state, best=best, average=average)


def with_tables(kept: Checkpoint, built: tuple[Table, ...]) -> Checkpoint:
    if kept.tables and [table.rows for table in kept.tables] != [table.rows for table in built]:
        raise _foreign(kept, "a model with tables of other sizes")
    return replace(kept, tables=kept.tables or built)
