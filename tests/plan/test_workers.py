"""How many workers a fit takes, and in which mode."""

import math

import pytest

from dtf_lab.models.base import DataFacts
from dtf_lab.networks.state import Division, StepFacts
from dtf_lab.plan.options import FitOptions
from dtf_lab.plan.workers import choose

LIGHT, HEAVY = {"work": 3e3, "shared_bytes": 4000}, {"work": 3e8, "shared_bytes": 4 * 10**6}
IN_BATCH, STATEFUL = Division("it mixes rows"), Division("it has a state", in_order=True)


def chosen(step, rows=256, costly_maps=False, **given):
    data = DataFacts(has_costly_maps=costly_maps)
    choice = choose(FitOptions.parse(given), None, StepFacts(**step), data, rows, 8)
    return choice.mode, min(choice.most_workers or 8, 8), choice.warns


@pytest.mark.parametrize(
    ("step", "given", "expected"),
    [
        (LIGHT, {}, ("sync", 1, False)),
        (LIGHT, {"workers": 3}, ("sync", 3, False)),
        (LIGHT, {"mode": "sync"}, ("sync", 8, False)),
        (LIGHT, {"mode": "local"}, ("local", 8, False)),
        (LIGHT, {"costly_maps": True}, ("sync", 8, False)),
        (LIGHT | {"work": math.inf}, {}, ("sync", 8, False)),
        (HEAVY, {}, ("sync", 8, False)),
        (HEAVY, {"rows": 4}, ("sync", 4, False)),
        (LIGHT, {"rows": 2, "workers": 3}, ("sync", 2, False)),
        (HEAVY | {"shared_bytes": 10**10}, {}, ("sync", 1, False)),
        (HEAVY | {"normalizes": True}, {"rows": 100}, ("sync", 3, False)),
        (HEAVY | {"division": IN_BATCH}, {}, ("local", 8, False)),
        (LIGHT | {"division": IN_BATCH}, {}, ("sync", 1, False)),
        (LIGHT | {"division": IN_BATCH}, {"workers": 2}, ("local", 2, False)),
        (HEAVY | {"division": IN_BATCH}, {"mode": "sync"}, ("sync", 1, True)),
        (HEAVY | {"division": STATEFUL}, {}, ("sync", 1, False)),
        (HEAVY | {"division": STATEFUL}, {"mode": "local"}, ("local", 1, True)),
        (HEAVY | {"division": Division(batch_metric="dice")}, {}, ("sync", 1, False)),
        (HEAVY | {"division": Division(batch_metric="dice")}, {"workers": 2}, ("sync", 2, True)),
    ],
)
def test_a_fit_takes_the_workers_that_pay_and_keep_its_result(step, given, expected):
    assert chosen(step, **given) == expected
