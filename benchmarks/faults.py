"""A Dask cluster to strike, and the faults that the chaos run strikes it with."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path
from typing import Any

import psutil
from distributed import Client

from benchmarks.hosts import DASK, Network, end

_HOSTS = (1, 2, 3)
_ANCESTORS = {"kill": 0, "freeze": 0, "kill launcher": 1, "kill Dask worker": 2}


class Stage(contextlib.ExitStack):
    """Three Dask workers. For root, each is on a host of its own, whose link can be cut."""

    def __init__(self) -> None:
        super().__init__()
        self.network = None if os.geteuid() else self.enter_context(Network(1 + len(_HOSTS)))
        if self.network:
            self.enter_context(self.network.inside(0))
        self.client = self.enter_context(
            Client(n_workers=0, host=self._address(0), dashboard_address="127.0.0.1:0")
        )
        self._dask_workers: dict[int, subprocess.Popen[bytes]] = {}
        self.replenish()
        self.client.wait_for_workers(len(_HOSTS))

    def _address(self, host: int) -> str:
        return self.network.address(host) if self.network else "127.0.0.1"

    def _host_of(self, node: Any) -> int:
        return next(host for host in _HOSTS if f"//{self._address(host)}:" in node.dask_worker)

    def replenish(self) -> None:
        """Replace the Dask workers that have ended: by retiring, or when they were cut off."""
        words = [DASK, "worker", self.client.scheduler.address, "--nthreads=1", "--no-dashboard"]
        for host in _HOSTS:
            if host not in self._dask_workers or self._dask_workers[host].poll() is not None:
                own = [*words, "--host", self._address(host)]
                command = self.network.command(host, *own) if self.network else own
                self._dask_workers[host] = subprocess.Popen(command, stderr=subprocess.DEVNULL)
                self.callback(end, self._dask_workers[host])

    def strike(self, node: Any, fault: str) -> contextlib.ExitStack:
        """Return what mends the fault, for those that last until they are mended."""
        mend = contextlib.ExitStack()
        if fault == "retire Dask worker":
            self.client.retire_workers([node.dask_worker], close_workers=True)
        elif fault in _ANCESTORS:
            process = psutil.Process(node.pid)
            victim = [process, *process.parents()][_ANCESTORS[fault]]
            victim.send_signal(signal.SIGSTOP if fault == "freeze" else signal.SIGKILL)
        else:
            assert self.network
            changes = {"cut a host off": ([self._host_of(node)], "nomaster", "master lan")}
            isolated = "type bridge_slave isolated"
            changes["cut the hosts apart"] = list(_HOSTS), f"{isolated} on", f"{isolated} off"
            hosts, cut, joined = changes[fault]
            for host in hosts:
                self.network.ip("switch", f"link set port{host} {cut}")
                mend.callback(self.network.ip, "switch", f"link set port{host} {joined}")
        return mend


def block(folder: Path) -> None:
    """For two seconds a file stands in the folder's place, so that every write fails."""
    link = folder.readlink()
    (stand_in := folder.with_suffix(".new")).touch()
    stand_in.replace(folder)
    time.sleep(2)
    stand_in.symlink_to(link)
    stand_in.replace(folder)


def blockable(folder: Path) -> Path:
    """A link to a new folder, since a link can be swapped for a file in one step."""
    (real := folder.with_suffix(".real")).mkdir()
    folder.symlink_to(real)
    return folder
