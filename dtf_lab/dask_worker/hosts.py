"""What a Dask worker's machine has to offer."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import psutil
from dask.system import CPU_COUNT
from distributed.system import MEMORY_LIMIT

from dtf_lab.common.errors import ClusterError, listing
from dtf_lab.protocol.records import Host


def visible_gpus() -> tuple[str, ...]:
    """The GPUs that this process may use, named as `CUDA_VISIBLE_DEVICES` takes them."""
    if (chosen := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        names = [name.strip() for name in chosen.split(",")]
        # CUDA stops reading at the first entry that is no device, such as "-1".
        valid = [name.isdigit() or name.startswith(("GPU-", "MIG-")) for name in names]
        return tuple(names[: valid.index(False)] if False in valid else names)
    if not (program := shutil.which("nvidia-smi")):
        return ()
    try:
        listed = subprocess.run(
            [program, "-L"], capture_output=True, text=True, timeout=20, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return ()
    # A GPU that is cut into MIG slices is listed before them, and cannot be used as a whole.
    names = re.findall(r"UUID: ((?:GPU|MIG)-[^)]+)\)", listed.stdout)
    pairs = itertools.pairwise([*names, ""])
    return tuple(name for name, after in pairs if name[:3] == "MIG" or after[:3] != "MIG")


def describe(dask_worker: str, ip: str, interface: str | None) -> Host:
    if interface:
        known = psutil.net_if_addrs()
        addresses = [a.address for a in known.get(interface, []) if a.family == socket.AF_INET]
        if not addresses:
            raise ClusterError(
                f"The Dask worker {dask_worker} has no interface {interface!r} with an IPv4 "
                f"address. Set dtf.network.interface to one of {listing(known)}."
            )
        ip = addresses[0]
    memory = min(psutil.virtual_memory().available, MEMORY_LIMIT)
    if sys.platform != "linux":
        return Host(dask_worker, ip, CPU_COUNT, memory, visible_gpus())
    cpus = tuple(sorted(os.sched_getaffinity(0)))
    # Services and logins have cgroups too. Only one that limits the cores sets a job apart.
    limited = (os.cpu_count() or 1) > CPU_COUNT
    cgroup = Path("/proc/self/cgroup").read_text() if limited else ""
    return Host(dask_worker, ip, min(CPU_COUNT, len(cpus)), memory, visible_gpus(), cgroup, cpus)
