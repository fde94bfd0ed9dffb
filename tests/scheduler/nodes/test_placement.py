from collections import Counter

import pytest

from dtf_lab.dask_worker import hosts, processes
from dtf_lab.protocol.records import Host
from dtf_lab.scheduler.nodes import placement

NAMES = ["ps/0", "ps/1", "worker/0", "worker/1", "worker/2", "worker/3"]


def host(ip, number=0, gpus=()):
    return Host(f"tcp://{ip}:{number}", ip, 16, 2**30, gpus)


def test_nodes_spread_over_machines_before_they_share_one():
    placed = placement.place(NAMES, [host("a", 0), host("a", 1), host("b")], {})
    assert Counter(placed[name].ip for name in NAMES[2:]) == {"a": 2, "b": 2}
    assert placed["ps/0"].ip != placed["ps/1"].ip


def test_with_enough_dask_workers_each_node_has_its_own():
    known = [host("a", number) for number in range(5)] + [host("b")]
    assert len(set(placement.place(NAMES, known, {}).values())) == 6


def test_cores_and_gpus_are_divided_and_ps_nodes_get_no_gpu():
    shares = placement.share(dict.fromkeys(NAMES, host("a", gpus=tuple("01234567"))))
    assert [shares[name][0] for name in NAMES] == [2, 2, 3, 3, 3, 3]
    assert ["".join(shares[name][1]) for name in NAMES] == ["", "", "04", "15", "26", "37"]
    scarce = placement.share(dict.fromkeys(NAMES, host("a", gpus=("0", "1"))))
    assert ["".join(scarce[name][1]) for name in NAMES] == ["", "", "0", "1", "0", "1"]


def test_more_nodes_than_memory_are_refused():
    with pytest.raises(Exception, match=r"6 nodes need at least 1\.50 GiB on a"):
        placement.require_memory(dict.fromkeys(NAMES, host("a")), 2**28)


@pytest.mark.parametrize(("setting", "gpus"), [("2,0", ("2", "0")), ("", ()), ("1,-1,2", ("1",))])
def test_cuda_visible_devices_is_read_as_cuda_reads_it(monkeypatch, setting, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert hosts.visible_gpus() == gpus


def test_an_exit_is_put_in_words():
    assert processes.cause_of(-9, out_of_memory=True) == "was killed by SIGKILL: out of memory"
    assert processes.cause_of(3) == "exited with code 3"
