import time

import pytest
from distributed import Client, Scheduler, SpecCluster, Worker

import dtf_lab
from tests.support import until

pytestmark = pytest.mark.slow
LOOPBACK = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}


def test_a_working_cluster_is_not_idle_and_keeps_the_whole_queue_job_of_a_node():
    names = [f"Queue-{job}-{process}" for job in (0, 1) for process in (0, 1)]
    workers = {name: {"cls": Worker, "options": {"nthreads": 1, **LOOPBACK}} for name in names}
    with (
        SpecCluster(workers, {"cls": Scheduler, "options": LOOPBACK}) as dask,
        Client(dask, set_as_default=False) as client,
    ):
        scheduler = dask.scheduler
        until(lambda: len(scheduler.workers) == 4)
        with dtf_lab.start(client, worker=1) as dtf:
            home = scheduler.workers[dtf.status().nodes[0].dask_worker].name
            spare = [scheduler.workers[at].name for at in scheduler.workers_to_close(n=9)]
            assert sorted(spare) == [name for name in names if name[:7] != home[:7]]
            job = dtf.run(lambda node: time.sleep(4), wait=False)
            time.sleep(0.5)
            scheduler.idle_timeout = 1.5
            job.result()
            scheduler.idle_timeout = None
            until(scheduler.check_idle)
