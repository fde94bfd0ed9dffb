"""Hosts of our own on this machine: network namespaces on a bridge. This needs root."""

from __future__ import annotations

import contextlib
import ctypes
import os
import socket
import subprocess
import sys
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
from distributed import Client

DASK = str(Path(sys.executable).with_name("dask"))


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(psutil.Error):
        parent = psutil.Process(process.pid)
        for one in [*parent.children(recursive=True), parent]:
            with contextlib.suppress(psutil.Error):
                one.kill()
    process.wait()


@contextlib.contextmanager
def outside_scheduler() -> Iterator[tuple[Client, int]]:
    """A scheduler in a process of its own, with two Dask workers. Yields a client and its pid."""
    port = free_port()
    address = f"tcp://127.0.0.1:{port}"
    local = ["--host", "127.0.0.1", "--dashboard-address", "127.0.0.1:0"]
    with contextlib.ExitStack() as stack:
        pids = []
        for command in (["scheduler", "--port", str(port)], ["worker", address, "--nworkers", "2"]):
            process = subprocess.Popen([DASK, *command, *local], stderr=subprocess.DEVNULL)
            stack.callback(end, process)
            pids.append(process.pid)
        client = stack.enter_context(Client(address))
        client.wait_for_workers(2)
        yield client, pids[0]


class Network(contextlib.ExitStack):
    """Hosts 0 to `count - 1`. The bridge has a namespace too, so this machine's own is untouched.

    The links of the `delayed` hosts pass through vde's wirefilter, which adds 1 ms each way.
    """

    def __init__(self, count: int, delayed: tuple[int, ...] = (), folder: Path = Path()) -> None:
        super().__init__()
        self._name = f"dtf{uuid.uuid4().hex[:6]}"
        try:
            for host in ("switch", *range(count)):
                subprocess.run(["ip", "netns", "add", f"{self._name}-{host}"], check=True)
                self.callback(subprocess.run, ["ip", "netns", "delete", f"{self._name}-{host}"])
                self.ip(host, "link set lo up")
            self.ip("switch", "link add lan up type bridge")
            for host in range(count):
                peer = f"peer name eth0 netns {self._name}-{host}"
                self.ip("switch", f"link add port{host} up master lan type veth {peer}")
                self.ip(host, f"address add {self.address(host)}/24 dev eth0")
                self.ip(host, "link set eth0 up")
            for host in delayed:
                self._delay(host, folder / f"{self._name}-{host}")
        except BaseException:
            self.close()
            raise

    def _delay(self, host: int, hub: Path) -> None:
        self.ip("switch", f"link add slow{host} up type bridge")
        self.ip("switch", f"link set port{host} master slow{host}")
        for tap, bridge in ((f"near{host}", f"slow{host}"), (f"far{host}", "lan")):
            self.ip("switch", f"tuntap add {tap} mode tap")
            self.ip("switch", f"link set {tap} up master {bridge}")
        quiet: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
        self.start("switch", "vde_switch", "--hub", "--tap", f"near{host}", "--sock", hub, **quiet)
        wire = f"sleep 1; exec wirefilter -v {hub}:tap://far{host} -d 1"
        self.start("switch", "sh", "-c", wire, **quiet)

    @staticmethod
    def address(host: int) -> str:
        return f"10.77.0.{host + 1}"

    def command(self, host: object, *words: object) -> list[str]:
        return ["ip", "netns", "exec", f"{self._name}-{host}", *map(str, words)]

    @contextlib.contextmanager
    def inside(self, host: int) -> Iterator[None]:
        """Put this thread, and all that it starts, on a host."""

        def enter(namespace: Any) -> None:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), "cannot enter a network namespace")

        with open("/proc/self/ns/net") as own, open(f"/run/netns/{self._name}-{host}") as other:
            enter(other)
            try:
                yield
            finally:
                enter(own)

    def ip(self, host: object, words: str) -> None:
        subprocess.run(["ip", "-n", f"{self._name}-{host}", *words.split()], check=True)

    def start(self, host: object, *words: object, **options: Any) -> subprocess.Popen[bytes]:
        process = subprocess.Popen(self.command(host, *words), **options)
        self.callback(end, process)
        return process

    def start_dask(self, workers: list[int], scheme: str = "tcp", **environment: str) -> str:
        """A scheduler on host 0 and a Dask worker on each of `workers`. Returns its address."""
        address = f"{scheme}://{self.address(0)}:8786"
        options: dict[str, Any] = {"env": os.environ | environment, "stderr": subprocess.DEVNULL}
        self.start(0, DASK, "scheduler", "--host", address, **options)
        for host in workers:
            own = ["--host", self.address(host), "--nthreads", 1, "--no-nanny"]
            self.start(host, DASK, "worker", address, *own, **options)
        return address
