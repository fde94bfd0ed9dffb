import os
import socket
import subprocess
from pathlib import Path

import pytest

import dtf_lab
from tests.command_line.nightly import blocks, write_clicks
from tests.deployments.common import endless_fit, finish, has_workers, run_example, trains_on
from tests.support import BIN, program, running, until

pytestmark = [pytest.mark.slow, pytest.mark.deployed]
HERE = {
    "cores=8": "cores=1",
    "32GB": "3GB",
    "ib0": "eth0",
    "scale(4)": "scale(2)",
}


def queue():
    return subprocess.check_output(["squeue", "-h", "-o", "%i"], text=True).split()


@pytest.fixture
def slurm(network, tmp_path_factory, monkeypatch):
    """A queue with one node of four cores, which holds its jobs back until it is opened."""
    folder, name = tmp_path_factory.mktemp("slurm"), socket.gethostname().split(".")[0]
    (key := folder / "munge.key").write_bytes(os.urandom(128))
    key.chmod(0o600)
    settings = {
        "ClusterName": "test",
        "SlurmctldHost": f"{name}({network.address(0)})",
        "SlurmUser": "root",
        "AuthInfo": f"socket={folder}/munge",
        "StateSaveLocation": folder,
        "SlurmdSpoolDir": folder,
        "SlurmctldPidFile": folder / "slurmctld.pid",
        "SlurmdPidFile": folder / "slurmd.pid",
        "SlurmctldLogFile": folder / "slurmctld.log",
        "SlurmdLogFile": folder / "slurmd.log",
        "ProctrackType": "proctrack/linuxproc",
        "SelectType": "select/cons_tres",
        "SelectTypeParameters": "CR_Core",
        "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
        "SlurmdParameters": "config_overrides",
        "MpiDefault": "none",
        "NodeName": f"{name} NodeAddr={network.address(0)} CPUs=4 RealMemory=16000",
        "PartitionName": f"all Nodes={name} Default=YES State=DOWN",
    }
    (folder / "slurm.conf").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.chdir(folder)
    files = [f"--{one}-file={folder}/munge.{one}" for one in ("key", "pid", "seed", "log")]
    with running(program("munged"), "-Ff", f"--socket={folder}/munge", *files):
        until((folder / "munge").exists)
        with running(program("slurmctld"), "-Dc"), running(program("slurmd"), "-D"):
            until(lambda: subprocess.run(["sinfo"], capture_output=True).returncode == 0)
            yield
            subprocess.run(["scancel", "--user=root"], check=True)
            until(lambda: not queue(), 60)


def test_a_fit_outlives_every_job_that_it_began_on(slurm):
    opening = "sleep 3; scontrol update PartitionName=all State=UP"
    with running("sh", "-c", opening):
        names = run_example("Slurm and other job queues", HERE)
    cluster, dtf = names["slurm"], names["dtf"]
    with cluster, dtf:
        assert [node.threads for node in dtf.status().workers] == [1, 1]
        run, first = endless_fit(dtf), queue()
        subprocess.run(["scancel", first[0]], check=True)
        has_workers(dtf, 1)
        subprocess.run(["scancel", first[1]], check=True)
        until(lambda: not dtf.client.nthreads(), 60)
        cluster.scale(0)
        until(lambda: not cluster.workers)
        cluster.scale(3)
        has_workers(dtf, 3)
        trains_on(run)
        assert dtf.status().job.restarts == 0, "each job handed over, so no step was lost"
        finish(dtf, run)
    until(lambda: not queue(), 60)


def test_the_manual_s_batch_script_trains_and_saves(slurm, monkeypatch):
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    write_clicks(Path.cwd())
    subprocess.run(["scontrol", "update", "PartitionName=all", "State=UP"], check=True)
    script = blocks("sh")[1].replace("cpus-per-task=8", "cpus-per-task=2")
    subprocess.run(["sbatch", "--wait"], input=script, text=True, check=True, timeout=240)
    assert dtf_lab.load("models/monday").history.val_accuracy.max() > 0.85
