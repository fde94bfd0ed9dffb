"""Whether a checkpoint fits the fit at hand, and what to tell the user of it."""

from __future__ import annotations

from typing import Any

from dtf_lab.common.errors import DataError
from dtf_lab.common.logs import warn
from dtf_lab.driver.fit.checkpoints import Checkpoint
from dtf_lab.model.building import fingerprint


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
