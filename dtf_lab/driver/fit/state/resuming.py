"""Whether a checkpoint fits the fit at hand, and what to tell the user of it."""

from __future__ import annotations

from dataclasses import replace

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
    _announce(stored, built)
    # The same signature means the same variables in the same order.
    names = dict(zip(stored.state, built.state, strict=False))
    as_built = {names[name] for name in stored.frozen}
    then, now = stored.identity.settings, built.identity.settings
    if rate and any(then.get(k, now[k]) != now[k] for k in now if k.endswith("learning_rate")):
        as_built.add(rate)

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
