"""What must hold between the batches that Keras reads and those that dtf_lab deals.

Each law takes an input's facts and two lists of epochs, and yields a sentence for a difference.
"""

from collections import Counter

import numpy as np

from tests.compare.inputs.rows import CLASS, DRAW, ID, LEVEL, VALUE, WIDTH


def joined(parts):
    """Return the batch whose rows `[rank::workers]` are the parts."""
    sizes = [len(part[0]) for part in parts]
    places = [np.arange(sum(sizes))[rank :: len(parts)] for rank in range(len(parts))]
    assert sizes == [len(one) for one in places], f"A batch was divided into {sizes} rows."
    order = np.argsort(np.concatenate(places))
    return [np.concatenate(leaves)[order] for leaves in zip(*parts, strict=True)]


def _x(batch):
    return next(leaf for leaf in batch if leaf.ndim == 2)


def column(batches, index):
    return np.concatenate([np.zeros(0), *(_x(batch)[:, index] for batch in batches)])


def _all(epochs):
    return [batch for batches in epochs for batch in batches]


def _sizes(batches):
    return [len(batch[0]) for batch in batches]


def _short(values):
    return np.round(values[:12], 3).tolist()


def _types(batch):
    return [("text" if leaf.dtype.kind in "OSU" else leaf.dtype.name, leaf.ndim) for leaf in batch]


def same_types(facts, theirs, ours):
    wanted = _types(_all(theirs)[0])
    if wrong := [_types(batch) for batch in _all(ours) if _types(batch) != wanted]:
        yield f"types: {wrong[0]}, where Keras has {wanted}"


def same_sizes(facts, theirs, ours):
    wanted, found = ([_sizes(batches) for batches in epochs] for epochs in (theirs, ours))
    if (facts.known or facts.sized) and found != wanted:
        yield f"sizes: {found}, where Keras has {wanted}"
    elif not _all(ours):
        yield "sizes: no batch was dealt"


def same_rows_in_order(facts, theirs, ours):
    if not facts.known:
        return
    names = dict(enumerate(["order", "values", "places", "levels", "draws"]))
    skipped = [LEVEL] * (not facts.known_levels) + [DRAW] * (not facts.known_draws)
    for epoch, (wanted, found) in enumerate(zip(theirs, ours, strict=True)):
        for index in (index for index in names if index not in skipped):
            a, b = column(wanted, index), column(found, index)
            if not np.array_equal(a, b):
                yield f"{names[index]}: epoch {epoch} has {_short(b)}, where Keras has {_short(a)}"
                return
        padding = [[_x(batch)[:, WIDTH:].tolist() for batch in one] for one in (wanted, found)]
        if _sizes(wanted) == _sizes(found) and padding[0] != padding[1]:
            yield f"padding: epoch {epoch} is padded in another way"


def each_row_as_often(facts, theirs, ours):
    for epoch, (wanted, found) in enumerate(zip(theirs, ours, strict=True)):
        a, b = Counter(column(wanted, ID).tolist()), Counter(column(found, ID).tolist())
        if facts.complete and a != b:
            yield f"rows: epoch {epoch} lacks {(a - b).total()} and has {(b - a).total()} too many"
            return
        if facts.copies and max(b.values(), default=0) > max(facts.copies, *a.values(), 0):
            yield f"rows: epoch {epoch} has a row {max(b.values())} times"
            return


def pairs_stay_paired(facts, theirs, ours):
    for batch in _all(ours):
        for leaf in (leaf for leaf in batch if leaf.ndim == 1):
            if not np.array_equal(leaf.astype(float), ids := _x(batch)[:, ID]):
                yield f"pairs: the rows {_short(ids)} came with {_short(leaf.astype(float))}"
                return


def maps_are_applied(facts, theirs, ours):
    if facts.known:
        return
    wanted, found = (
        set(zip(column(_all(epochs), ID), column(_all(epochs), VALUE), strict=True))
        for epochs in (theirs, ours)
    )
    seen = dict(wanted)
    if wrong := [row for row, _ in found - wanted if row in seen]:
        yield f"values: the maps gave other results for the rows {_short(wrong)}"


def changes_arrive(facts, theirs, ours):
    for epoch, batches in enumerate(ours if facts.levels else ()):
        allowed = {epoch + 1} if facts.known_levels else set(range(1, epoch + 2))
        if not (found := set(column(batches, LEVEL).tolist())) <= allowed:
            yield f"levels: epoch {epoch} has {found}, and the user had set {epoch + 1}"
            return


def _repeated(batches):
    draws = column(batches, DRAW)
    return len(draws) - len(set(draws))


def no_draw_is_shared(facts, theirs, ours):
    if not facts.draws or (facts.copied_draws and not facts.known):
        return
    spans = list(zip(theirs, ours, strict=True))
    if facts.known or facts.complete:
        spans.append((_all(theirs), _all(ours)))
    for wanted, found in spans:
        if _repeated(wanted) <= 1 and _repeated(found) > 3:  # A few float32 draws meet by chance.
            yield f"shared draws: {_repeated(found)} repeat, and {_repeated(wanted)} under Keras"
            return


def _clumping(batches):
    """Return 0 where batches are as mixed as the whole, and 1 where each has a single class."""

    def pairs(ids):
        counts = np.bincount((ids // CLASS).astype(int))
        return np.array([(counts * (counts - 1)).sum(), len(ids) * (len(ids) - 1)])

    alike, total = sum((pairs(_x(batch)[:, ID]) for batch in batches), np.zeros(2))
    if total < 200:  # Among fewer, chance alone can sort the classes.
        return 0
    chance = np.divide(*pairs(column(batches, ID)))
    return (alike / total - chance) / (1 - chance) if chance < 0.7 else 0


def classes_are_as_well_mixed(facts, theirs, ours):
    wanted, found = _clumping(theirs[0]), _clumping(ours[0])
    if facts.mixed and found > max(wanted, 0) + 0.7:
        yield f"mixing: classes clump by {found:.2f}, and by {wanted:.2f} under Keras"


def shuffles_stay_or_change(facts, theirs, ours):
    if facts.known or len(ours) < 2:
        return
    (a, b), (c, d) = ([column(batches, ID) for batches in one[:2]] for one in (theirs, ours))
    if facts.steady and facts.whole_passes and not np.array_equal(c, d):
        yield "reshuffling: a fixed order changed between epochs"
    changes = facts.mixed and facts.reshuffled and not facts.cached and not np.array_equal(a, b)
    if changes and len(set(c)) >= 12 and np.array_equal(c, d):
        yield "reshuffling: two epochs have the same order"


LAWS = (
    same_types,
    same_sizes,
    same_rows_in_order,
    each_row_as_often,
    pairs_stay_paired,
    maps_are_applied,
    changes_arrive,
    no_draw_is_shared,
    classes_are_as_well_mixed,
    shuffles_stay_or_change,
)
