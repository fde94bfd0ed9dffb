"""Runs generated examples, and lists every one that differs from Keras.

Each example has a seed of its own, so that one can be run again or shrunk without the others.

| Variable | Meaning |
|---|---|
| `COMPARE_PIPELINES`, `COMPARE_PROGRAMS` | How many examples to run. |
| `COMPARE_LAWS` | How many inputs to compare between Keras and Keras, to check the laws. |
| `COMPARE_SEED` | The first example's seed. The others follow it. |
| `COMPARE_ONLY` | Some seeds, with commas between them, to run in place of all others. |
| `COMPARE_SHRINK` | If set, stop at the first difference and shrink it. |
"""

import os
from collections import Counter

from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from dtf_lab import DtfError

_MOST_REFUSED = _MOST_INVALID = 1 / 20
_ENOUGH_FOR_A_SHARE = 20
_PROGRESS = 25


class Invalid(Exception):
    """Plain Keras fails on the example, so there is nothing to compare with."""


def seeds(variable, default):
    if only := os.environ.get("COMPARE_ONLY"):
        return [*map(int, only.split(","))]
    first = int(os.environ.get("COMPARE_SEED", 0))
    return range(first, first + int(os.environ.get(variable, default)))


def _explore(strategy, number, test, *phases):
    # Hypothesis begins with the simplest example, so the second is the first random one. Its first
    # choice must differ from the simplest, which a number of no meaning takes care of.
    strategy = st.tuples(st.integers(), strategy).map(lambda pair: pair[1])
    limits = settings(max_examples=2, phases=[Phase.generate, *phases], report_multiple_bugs=False)
    seed(number)(limits(given(strategy)(test)))()


def example(strategy, number):
    drawn = []
    _explore(strategy, number, lambda one: drawn.append(one))
    return drawn[-1]


def _brief(error):
    words = " ".join(str(error).split())
    return f"{type(error).__name__}: {words if len(words) < 400 else words[:150] + words[-250:]}"


def is_refusal(error):
    """A failure inside a node is a DtfError too, but only a rejected argument is a refusal."""
    return isinstance(error, DtfError) and isinstance(error, ValueError)


def outcome(differences, case):
    """Return "same", "refused", "invalid" or "different", and the reasons."""
    found = []
    try:
        for reason in differences(case):
            found.append(reason)
    except Invalid as error:
        return "invalid", [_brief(error.__cause__ or error)]
    except Exception as error:
        if os.environ.get("COMPARE_SHRINK") and not is_refusal(error):
            raise
        refused = is_refusal(error) and not found
        return "refused" if refused else "different", [_brief(error), *found]
    return "different" if found else "same", found


def _shrink(strategy, number, differences):
    def is_as_under_keras(case):
        verdict, reasons = outcome(differences, case)
        assert verdict != "different", reasons

    _explore(strategy, number, is_as_under_keras, Phase.shrink)


def survey(strategy, numbers, differences):
    """Print each example that is not the same as it comes, and assert that none differs."""
    counts, differing = Counter(), []
    for number in numbers:
        case = example(strategy, number)
        verdict, reasons = outcome(differences, case)
        counts[verdict] += 1
        if counts.total() % _PROGRESS == 0:
            print(f"\nup to seed {number}: {dict(counts)}", flush=True)
        if verdict != "same":
            print(f"\n{verdict}, seed {number}: {case}", *reasons[:6], sep="\n  - ", flush=True)
        if verdict == "different":
            differing.append(number)
            if os.environ.get("COMPARE_SHRINK"):
                _shrink(strategy, number, differences)
    print(f"\n{dict(counts)}")
    assert not differing, f"The examples with these seeds differ from Keras: {differing}"
    total = max(len(numbers), _ENOUGH_FOR_A_SHARE)
    assert counts["refused"] < _MOST_REFUSED * total, "Too many examples were refused."
    assert counts["invalid"] <= _MOST_INVALID * total, "Keras itself fails on too many examples."
