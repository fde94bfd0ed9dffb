"""Which node goes where, and with which cores and GPUs."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral

from dask.utils import format_bytes

from dtf_lab.protocol.errors import ArgumentError, ClusterError
from dtf_lab.protocol.records import Host
from dtf_lab.protocol.status import PS, WORKER

_MISSPELT = {
    WORKER: {"workers", "n_workers", "nworkers", "num_workers", "n_worker", "wroker", "woker"},
    PS: {"pss", "n_ps", "num_ps", "ps_nodes", "parameter_server", "parameter_servers"},
    "chief": {"chiefs"},
    "evaluator": {"evaluators"},
}


def checked_counts(jobs: Mapping[str, object], limit: int) -> dict[str, int]:
    counts = {}
    for job, count in jobs.items():
        for right, wrong in _MISSPELT.items():
            if job != right and job.lower() in wrong | {right}:
                raise ArgumentError(f"Write {right}={count}, not {job}={count}.")
        if not re.fullmatch(r"[a-z][a-z0-9_]*", job):
            raise ArgumentError(f"{job!r} is no job name: use lower-case letters, digits and _.")
        if isinstance(count, bool) or not isinstance(count, Integral) or int(count) < 0:
            raise ArgumentError(f"{job} must be a whole number from 0 up, not {count!r}.")
        if count:
            counts[job] = int(count)
    if jobs and not counts:
        raise ArgumentError("A cluster needs at least one node. Try worker=2.")
    if (total := sum(counts.values())) > limit:
        raise ArgumentError(
            f"{total:,} nodes are more than the limit of {limit}. Ask for fewer, or raise the "
            "setting dtf.max-nodes."
        )
    return counts


def job_of(name: str) -> str:
    return name.split("/")[0]


def place(
    names: Sequence[str], hosts: Sequence[Host], placed: Mapping[str, Host]
) -> dict[str, Host]:
    """Give each name a Dask worker: first spread over machines, then over their Dask workers."""
    result = dict(placed)
    on_ip = Counter(host.ip for host in placed.values())
    on_dask_worker = Counter(host.dask_worker for host in placed.values())
    sharers = Counter(host.ip for host in hosts)
    exclusive = len(names) + len(placed) <= len(hosts)

    def load(host: Host) -> tuple[bool, int, int, int]:
        taken = on_dask_worker[host.dask_worker]
        return exclusive and taken > 0, on_ip[host.ip], taken, -sharers[host.ip]

    for name in sorted(names, key=lambda name: job_of(name) != WORKER):
        host = result[name] = min(hosts, key=load)
        on_ip[host.ip] += 1
        on_dask_worker[host.dask_worker] += 1
    return result


def _by_machine(placed: Mapping[str, Host]) -> list[list[str]]:
    machines: dict[str, list[str]] = {}
    for name in sorted(placed, key=lambda name: job_of(name) != WORKER):
        machines.setdefault(placed[name].ip, []).append(name)
    return list(machines.values())


def share(placed: Mapping[str, Host]) -> dict[str, tuple[int, tuple[str, ...]]]:
    """Each node's threads and GPUs. With fewer GPUs than nodes, nodes share them in turn."""
    shares = {}
    for names in _by_machine(placed):
        each, odd = divmod(max(placed[name].cores for name in names), len(names))
        gpus = list(dict.fromkeys(gpu for name in names for gpu in placed[name].gpus))
        users = [name for name in names if job_of(name) != PS]
        for number, name in enumerate(names):
            own: list[str] = []
            if gpus and name in users:
                turn = users.index(name)
                own = gpus[turn :: len(users)] or [gpus[turn % len(gpus)]]
            shares[name] = (max(each + (number < odd), 1), tuple(own))
    return shares


def require_memory(placed: Mapping[str, Host], per_node: int) -> None:
    for names in _by_machine(placed):
        host = placed[names[0]]
        if len(names) * per_node > host.memory:
            raise ClusterError(
                f"{len(names)} nodes need at least {format_bytes(len(names) * per_node)} on "
                f"{host.ip}, which has {format_bytes(host.memory)} free. Ask for fewer nodes."
            )
