"""Whether a checkpoint fits the fit at hand, and what to tell the user of it."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from dtf_lab.common.errors import DataError
from dtf_lab.common.logs import warn
from dtf_lab.data.tables.table import Table
from dtf_lab.formats.checkpoints import Checkpoint
from dtf_lab.networks.inspecting import fingerprint
from dtf_lab.networks.state import State


def refusal(stored: Checkpoint, origin: str) -> DataError:
    folder = stored.origin.rsplit("/", 1)[0]
    return DataError(
        f"The checkpoint in {folder} comes from {origin}. It was left as it is; choose another "
        "checkpoint_dir."
    )


def _announce(stored: Checkpoint, built: Checkpoint) -> None:
    """Say that the fit resumes, or refuse a checkpoint that cannot give what was asked for."""
    identity, epochs = built.identity, built.plan.schedule.epochs
    changed = fingerprint.differences(stored.identity.settings, identity.settings)
    position = stored.position
    ended = stored.stopped or position.epoch >= epochs
    if stored.identity.signature != identity.signature:
        raise refusal(stored, f"another model ({changed})" if changed else "another model")
    if stored.frozen and stored.identity.frozen_digest != identity.frozen_digest:
        raise refusal(stored, "a model with other frozen weights")
    if stored.identity.continues not in (None, identity.continues):
        raise refusal(stored, "a fit that began from another trained model, or from none")
    if ended and changed:
        raise refusal(stored, f"a fit that has ended, with other settings ({changed})")
    text = f"Resuming from {stored.origin}, after {position.epoch} of {epochs} epochs"
    text += f" and {position.rows:,} rows of the next." if position.rows else "."
    if ended:
        text += " That fit had ended, so nothing is trained now."
    if changed:
        text += f" The rest is trained with the new settings: {changed}."
    warn(f"{text} To start afresh, choose another checkpoint_dir.")


def resumed(stored: Checkpoint, built: Checkpoint, rate: str | None) -> Checkpoint:
    """Return the stored progress, for the model that was built just now.

    Args:
        rate: The name of the learning rate in the state. A new setting for it wins.
    """
    # The same signature means the same variables in the same order.
    names = dict(zip(stored.state, built.state, strict=False))
    then, now = stored.identity.settings, built.identity.settings
    rates = {
        k: then[k] for k in now if k.endswith("learning_rate") and then.get(k, now[k]) != now[k]
    }
    reached = (stored.state[old] for old, new in names.items() if new == rate)
    if rate and any(np.array_equal(one, built.state[rate]) for one in reached):
        # A callback of that very fit has left the user's optimizer at this rate.
        built, rates = replace(built, identity=replace(built.identity, settings=now | rates)), {}
    _announce(stored, built)
    as_built = {names[name] for name in stored.frozen} | ({rate} if rate and rates else set())

    def renamed(state: State) -> State:
        found = {names[name]: values for name, values in state.items()}
        return found | {name: built.state[name] for name in as_built & found.keys()}

    return replace(
        stored,
        plan=built.plan,
        identity=built.identity,
        encoding=built.encoding,
        network=built.network,
        state=built.state | renamed(stored.state),
        best=stored.best and built.state | renamed(stored.best),
        average=renamed(stored.average),
        frozen=tuple(names[name] for name in stored.frozen),
    )


def with_tables(kept: Checkpoint, built: tuple[Table, ...]) -> Checkpoint:
    if kept.tables and [table.rows for table in kept.tables] != [table.rows for table in built]:
        raise refusal(kept, "a model with tables of other sizes")
    return replace(kept, tables=kept.tables or built)
