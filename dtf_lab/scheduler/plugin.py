"""The scheduler's plugin. It owns all state, so every view agrees and none needs the kernel."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections import deque
from collections.abc import Collection
from typing import Any

from distributed import SchedulerPlugin

from dtf_lab.protocol import rpc
from dtf_lab.protocol.errors import (
    ArgumentError,
    ClusterError,
    DtfError,
    JobCancelled,
    NodeLost,
    listing,
)
from dtf_lab.protocol.records import NodeReport, Page
from dtf_lab.protocol.rpc import exposed
from dtf_lab.protocol.settings import ClusterSettings
from dtf_lab.protocol.status import WORKER, ClusterStatus
from dtf_lab.scheduler import placement
from dtf_lab.scheduler.feeds import Feeds
from dtf_lab.scheduler.jobs import Jobs
from dtf_lab.scheduler.snapshot import Snapshots
from dtf_lab.scheduler.supervisor import Supervisor

logger = logging.getLogger(__name__)

HISTORY_SECONDS = 300
_TICK_SECONDS = 0.25
_LOG_SECONDS = 5.0


class Controller(SchedulerPlugin):
    name = rpc.PLUGIN

    def __init__(self, scheduler: Any) -> None:
        self._scheduler = scheduler
        self.supervisor = Supervisor(scheduler, self._interrupt)
        self._feeds = Feeds(scheduler, self.supervisor)
        self._jobs = Jobs(self.supervisor, self._feeds)
        self._snapshots = Snapshots(self.supervisor, self._feeds, self._jobs)
        self.history: deque[ClusterStatus] = deque(maxlen=HISTORY_SECONDS)
        self.page = Page(problem="it has not been mounted")
        self._tasks: set[asyncio.Task[Any]] = set()
        self._heard: dict[str, float] = {}
        scheduler.handlers[rpc.HANDLER] = rpc.handler(
            self, self.supervisor, self._feeds, self._jobs
        )
        self._background(self._tick())

    def _background(self, work: Any) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _interrupt(self, error: DtfError, names: Collection[str] | None) -> None:
        self._jobs.interrupt(error, names)

    async def _tick(self) -> None:
        while True:
            before = time.time()
            await asyncio.sleep(_TICK_SECONDS)
            try:
                if self.supervisor.state in ("starting", "running", "recovering"):
                    self._observe(stalled=time.time() - before > 2)
                last = self.history[-1] if self.history else ClusterStatus()
                live = last.active or self.supervisor.state != last.state
                if live and time.time() - last.time > 0.9:
                    self.history.append(self.status())
            except Exception:
                logger.exception("dtf_lab could not update its snapshot")

    def _observe(self, stalled: bool) -> None:
        workers, now = self._scheduler.workers, time.time()
        if stalled:  # The scheduler itself stood still, so silence proves nothing.
            self._heard = dict.fromkeys(workers, now)
        for node in self.supervisor.nodes.values():
            reports = getattr(workers.get(node.dask_worker), "metrics", {}).get(rpc.PLUGIN, {})
            sent = reports.get(node.name)
            current = sent and node.spec and sent["life"] == node.spec.life
            if current and sent["time"] >= node.report.time:
                node.report = NodeReport(**sent)
        # Dask spaces out its heartbeats as the cluster grows.
        allowance = len(workers) / 50

        def quiet(address: str) -> float:
            if address not in workers:
                return 0.0
            return now - max(workers[address].last_seen, self._heard.get(address, 0)) - allowance

        for address in self.supervisor.check_silence(quiet):
            self.supervisor.dask_worker_left(address, f"fell silent for {quiet(address):.0f} s")
            # Dask would wait minutes before computing that worker's partitions elsewhere.
            self._heard[address] = now
            self._background(
                self._scheduler.remove_worker(address, stimulus_id=f"dtf-silent-{now}")
            )

    def remove_worker(self, scheduler: Any, worker: str, **kwargs: Any) -> None:
        self.supervisor.dask_worker_left(worker, "died or was retired")

    def remove_client(self, scheduler: Any, client: str) -> None:
        gone = JobCancelled("The client that started it has disconnected.")
        self._feeds.end_all(
            gone, lambda ledger: ledger.owner == client and not ledger.published_all
        )
        for ledger in list(self._feeds.ledgers.values()):
            for consumer in [name for name in ledger.consumers if name.startswith(client)]:
                self._feeds.detach(consumer)
        for job, record in self._jobs.records.items():
            if record.running and record.owner == client:
                self._background(self._jobs.finish_job(job, gone))

    def restart(self, scheduler: Any) -> None:
        self._background(self.supervisor.stop("Dask was restarted, which stopped the cluster."))

    async def before_close(self) -> None:
        await self.supervisor.stop("The Dask scheduler is closing.")
        for task in list(self._tasks):
            task.cancel()

    def valid_workers_downscaling(self, scheduler: Any, workers: list[Any]) -> list[Any]:
        nodes = self.supervisor.nodes.values()
        hosting = {node.dask_worker for node in nodes if node.state != "stopped"}
        return [worker for worker in workers if worker.address not in hosting]

    @exposed
    def status(self) -> ClusterStatus:
        return self._snapshots.take()

    @exposed
    def recent(self, seconds: int) -> list[ClusterStatus]:
        return [*list(self.history)[-seconds:], self.status()]

    @exposed
    def dashboard(self) -> Page:
        return self.page

    @exposed
    async def start_cluster(
        self, jobs: dict[str, int], settings: ClusterSettings, exclusive: bool
    ) -> tuple[str, list[str]]:
        """Return the cluster's id and the nodes whose servers could not be confined."""
        counts = placement.checked_counts(jobs, settings.max_nodes)
        if self.supervisor.state in ("stopped", "failed"):
            self._jobs.records.clear()
            self._feeds.ledgers.clear()
            self._feeds.running.clear()
            self.history.clear()
        cluster = await self.supervisor.start(counts, settings, exclusive)
        return cluster, [name for name, node in self.supervisor.nodes.items() if not node.confined]

    @exposed
    async def stop_cluster(self, cluster: str) -> None:
        if cluster == self.supervisor.id:
            await self.supervisor.stop()

    @exposed
    async def restart_cluster(self, cluster: str) -> None:
        await self.supervisor.settled(cluster)
        for record in self._jobs.records.values():
            record.touched.clear()  # Their processes are about to go; there is nothing to clean.
        self._interrupt(JobCancelled("The cluster was restarted."), None)
        self._feeds.running.clear()
        for ledger in self._feeds.ledgers.values():
            ledger.consumers.clear()
        self.supervisor.relaunch(list(self.supervisor.nodes), "starting")
        await self.supervisor.settled(cluster)

    @exposed
    async def cancel(self) -> int:
        """Cancel every running job and feed; return how many there were."""
        cancelled = JobCancelled("The job was cancelled.")
        jobs = [job for job, record in self._jobs.records.items() if record.running]
        feeds = [f.id for f in self._feeds.ledgers.values() if f.ended_at is None and not f.job]
        await asyncio.gather(*(self._jobs.finish_job(job, cancelled) for job in jobs))
        for feed in feeds:
            self._feeds.end_feed(feed, cancelled)
        return len(jobs) + len(feeds)

    @exposed
    async def logs(self, seen: dict[str, int]) -> dict[str, tuple[list[str], int]]:
        """For each named node, the lines after the first `seen`, and how many there are now."""
        nodes = self.supervisor.nodes
        if unknown := [name for name in seen if name not in nodes]:
            raise ArgumentError(f"There is no node {unknown[0]!r}, only {listing(nodes)}.")

        async def one(name: str) -> tuple[list[str], int]:
            with contextlib.suppress(NodeLost, TimeoutError):
                asking = self.supervisor.ask(nodes[name].dask_worker, "log", name, seen[name])
                return await asyncio.wait_for(asking, _LOG_SECONDS)
            return ["Its Dask worker does not answer."], seen[name]

        return dict(zip(seen, await asyncio.gather(*map(one, seen)), strict=True))

    @exposed
    async def call_worker(self, cluster: str, turn: int, method: str, *args: Any) -> Any:
        name, dask_worker = await self.pick_worker(turn, cluster)
        return await self.supervisor.ask(dask_worker, "call_node", name, method, *args)

    @exposed
    async def pick_worker(self, turn: int, cluster: str = "") -> tuple[str, str]:
        await self.supervisor.settled(cluster or self.supervisor.id)
        workers = [node for node in self.supervisor.nodes.values() if node.job == WORKER]
        if not workers:
            raise ClusterError("The cluster has no worker nodes.")
        chosen = workers[turn % len(workers)]
        return chosen.name, chosen.dask_worker

    @exposed
    async def install_legacy(
        self, tf_spec: dict[str, list[str]], dask_spec: dict[str, list[str]]
    ) -> None:
        ask = self.supervisor.ask
        calls = [
            ask(address, "legacy_install", tf_spec, dask_spec)
            for address in self._scheduler.workers
        ]
        await rpc.all_or_first_error(list(calls))
