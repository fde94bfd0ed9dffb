import subprocess
from pathlib import Path

import psutil
import pytest
from distributed import Client

import dtf_lab
from benchmarks.hosts import DASK
from tests.deployments.common import endless_fit, finish, has_workers, run_example
from tests.support import program, until

pytestmark = [pytest.mark.slow, pytest.mark.deployed]


@pytest.fixture
def hosts(network, tmp_path, monkeypatch):
    """An sshd on each host, and a home folder whose SSH config calls them as the manual does."""
    (folder := tmp_path / ".ssh").mkdir()
    for key in ("id_ed25519", "host"):
        subprocess.run(
            [program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
        )
    names = {name: network.address(n) for n, name in enumerate(["head", "host1", "host2", "host3"])}
    (folder / "config").write_text("".join(f"Host {n}\n HostName {a}\n" for n, a in names.items()))
    (folder / "known_hosts").write_text(f"* {(folder / 'host.pub').read_text()}")
    Path("/run/sshd").mkdir(exist_ok=True)
    options = [f"AuthorizedKeysFile={folder}/id_ed25519.pub", "StrictModes=no", "PidFile=none"]
    for host in range(4):
        network.start(
            host,
            program("sshd"),
            "-D",
            "-f/dev/null",
            "-h",
            folder / "host",
            *(f"-o{o}" for o in options),
        )
        until(
            lambda h=host: (
                ":22 " in subprocess.check_output(network.command(h, "ss", "-ltn"), text=True)
            )
        )
    monkeypatch.setenv("HOME", str(tmp_path))


def test_a_fit_loses_a_host_and_takes_up_another(hosts):
    names = run_example("SSH")
    with names["ssh"], names["dtf"] as dtf:
        run = endless_fit(dtf)
        nanny = psutil.Process(dtf.status().workers[1].pid).parents()[2]
        for process in [nanny, *nanny.children(recursive=True)]:
            process.kill()
        until(lambda: dtf.status().job.restarts)
        has_workers(dtf, 2)
        dtf.scale(worker=3)
        until(lambda: dtf.status().workers[2].rows, 60)
        assert len({node.host for node in dtf.status().workers}) == 2
        finish(dtf, run)


def test_dask_workers_behind_a_nat_are_reached_by_their_contact_addresses(network):
    """Each listens on an inner address. The outer one is rewritten to that as packets come in."""
    network.start(0, DASK, "scheduler", "--host", network.address(0), "--no-dashboard")
    for host in (1, 2):
        inner, outer = network.address(host), f"10.88.0.{host}"
        rewrite = f"priority -100; ip daddr {outer} dnat to {inner};"
        chains = (
            f"chain at_{at} {{ type nat hook {at} {rewrite} }};" for at in ("prerouting", "output")
        )
        rule = f"table ip nat {{ {' '.join(chains)} }}"
        subprocess.run(network.command(host, program("nft"), rule), check=True)
        for other in (0, 1, 2):
            network.ip(
                other, f"route add {outer} " + ("dev eth0" if other == host else f"via {inner}")
            )
        places = (
            "--listen-address",
            f"tcp://{inner}:9000",
            "--contact-address",
            f"tcp://{outer}:9000",
        )
        network.start(
            host,
            DASK,
            "worker",
            f"{network.address(0)}:8786",
            *places,
            "--no-nanny",
            "--no-dashboard",
        )
    with Client(f"{network.address(0)}:8786") as client:
        client.wait_for_workers(2)
        with pytest.warns(UserWarning):
            dtf = dtf_lab.start(client, worker=2)
        assert {node.host for node in dtf.status().workers} == {"10.88.0.1", "10.88.0.2"}
        finish(dtf, endless_fit(dtf))
