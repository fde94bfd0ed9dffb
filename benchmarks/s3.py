"""A real S3 server on loopback."""

from __future__ import annotations

import contextlib
import json
import random
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import s3fs

from benchmarks.hosts import end

SECRET = "dummy-secret-key"


def _writable(store: Any) -> bool:
    with contextlib.suppress(Exception):
        store.makedirs("lab", exist_ok=True)
        # In its first seconds the server takes one write at a time, and fails several at once.
        for _ in range(3):
            store.pipe({f"lab/ready/{number}": b"yes" for number in range(16)})
        return True
    return False


def _quiet_ports() -> Iterator[int]:
    """Yield free ports below those that the kernel hands out, so that they stay free a while."""
    for port in random.Random().sample(range(20_000, 30_000), 1000):
        with contextlib.suppress(OSError):
            socket.create_server(("127.0.0.1", port)).close()
            yield port


@contextlib.contextmanager
def s3_server(weed: str, folder: Path) -> Iterator[dict[str, str]]:
    """Yields the `storage_options` of a SeaweedFS server that has the bucket `lab`."""
    keys = {"accessKey": "dummy", "secretKey": SECRET}
    user = {"name": "test", "credentials": [keys], "actions": ["Admin", "Read", "Write", "List"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user]}))
    usage = subprocess.run([weed, "server", "-h"], capture_output=True, text=True).stderr
    parts = ("master", "volume", "filer", "s3")
    names = [f"{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = dict(zip(names, _quiet_ports(), strict=False))
    unused = {name: 0 for name in ("s3.port.iceberg", "s3.port.lance") if f"-{name}" in usage}
    flags: dict[str, object] = {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": folder,
        **ports,
        **unused,
    }
    flags |= {"master.telemetry": "false", "s3.config": folder / "users.json"}
    flags |= {"master.volumeSizeLimitMB": 16, "volume.max": 200, "master.raftHashicorp": "true"}
    options = {"key": "dummy", "secret": SECRET}
    options["endpoint_url"] = f"http://127.0.0.1:{ports['s3.port']}"
    command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
    process = subprocess.Popen(
        command, cwd=folder, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL
    )
    try:
        store, deadline = s3fs.S3FileSystem(**options), time.monotonic() + 90
        while not _writable(store):
            if time.monotonic() > deadline:
                raise TimeoutError("The S3 server did not start.")
            time.sleep(0.1)
        yield options
    finally:
        end(process)
