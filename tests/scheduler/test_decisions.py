"""The scheduler's decisions, with no process behind them."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dtf_lab.common.errors import DtfError
from dtf_lab.protocol.job_names import count_warnings
from dtf_lab.protocol.messages import Attempt, Attempts
from dtf_lab.protocol.records import NodeRequest
from dtf_lab.protocol.to_scheduler import AwaitNodes
from dtf_lab.scheduler.jobs.allocations import Allocations
from dtf_lab.scheduler.nodes import placement
from dtf_lab.scheduler.runs import thinned
from dtf_lab.scheduler.silence import to_exclude

NODES = ["ps/0", "worker/0", "worker/1", "worker/2"]


def fit(workers=None, *groups):
    return NodeRequest("fit", ("worker", *groups), workers)


def held(allocations, job):
    return (found := allocations.granted(job)) and [name[0] + name[-1] for name in found.nodes]


def test_fits_share_the_ps_nodes_and_none_overtakes():
    allocations = Allocations()
    for job, request in {"a": fit(1, "ps"), "b": fit(1, "ps"), "c": fit(2), "d": fit(1)}.items():
        allocations.request(job, request, NODES)
    assert [held(allocations, job) for job in "abcd"] == [["w0", "p0"], ["w1", "p0"], None, None]
    with pytest.raises(DtfError, match="ps/0 is busy"):
        allocations.request("e", NodeRequest("run", ("ps",)), NODES)
    allocations.free("a", NODES)
    assert [held(allocations, job) for job in "cd"] == [["w0", "w2"], None]


def test_a_fit_follows_the_nodes_on_offer():
    allocations = Allocations()
    allocations.request("a", fit(), NODES)
    assert not allocations.is_outdated("a", NODES)
    for nodes, expected in (([*NODES, "worker/3"], 4), (NODES[:2], 1)):
        assert allocations.is_outdated("a", nodes)
        allocations.renew("a", nodes)
        assert len(held(allocations, "a")) == expected


@given(st.lists(st.tuples(st.integers(1, 3), st.booleans()), max_size=12))
def test_no_worker_is_held_twice_and_every_job_is_served(requests):
    allocations, open_jobs = Allocations(), []
    for job, (workers, free_one) in enumerate(requests):
        allocations.request(str(job), fit(workers), NODES)
        open_jobs.append(str(job))
        if free_one:
            allocations.free(open_jobs.pop(0), NODES)
        assert all(len(allocations.holders(name)) <= 1 for name in NODES)
    for job in open_jobs:
        assert len(held(allocations, job)) == requests[int(job)][0]
        allocations.free(job, NODES)


def test_only_displaced_nodes_that_share_a_dask_worker_move():
    homes = {"worker/0": "a", "worker/1": "a", "worker/2": "a", "ps/0": "b"}
    assert placement.crowded(homes, ["ps/0", "worker/1", "worker/2"], "abc") == ["worker/1"]
    assert placement.crowded(homes, ["worker/1"], "ab") == []


def test_a_silent_dask_worker_is_given_up_only_if_awaited_and_there_is_another():
    assert to_exclude({"a": 30, "b": 30, "c": 0}, ["a"], 20) == ["a"]
    assert to_exclude({"a": 30, "b": 30}, ["a"], 20) == []


def test_messages_of_an_earlier_attempt_are_dropped():
    attempts, first = Attempts(), Attempt("job")
    attempts.close(first)
    attempts.admit(AwaitNodes(first.next()))
    with pytest.raises(DtfError, match="has ended"):
        attempts.admit(AwaitNodes(first))


def test_a_long_history_is_thinned_and_keeps_its_end():
    kept = thinned({epoch: {} for epoch in range(1, 5002)})
    assert 500 < len(kept) <= 1000 and max(kept) == 5001


@pytest.mark.parametrize(
    ("counts", "doubt"),
    [({"ps": 1, "wokrers": 2}, "Did you mean 'worker'"), ({"ps": 1}, "no worker nodes")],
)
def test_odd_job_names_earn_a_warning(counts, doubt):
    assert doubt in count_warnings(counts)[0] and not count_warnings({"worker": 1, "reader": 1})
