"""Assemble the one snapshot that every view draws."""

from __future__ import annotations

import math
import time
from dataclasses import replace

from dtf_lab.protocol.status import WORKER, ClusterStatus, JobStatus, NodeStatus
from dtf_lab.scheduler import verdict
from dtf_lab.scheduler.feeds import Feeds
from dtf_lab.scheduler.jobs import Jobs
from dtf_lab.scheduler.supervisor import NodeRecord, Supervisor


class Snapshots:
    def __init__(self, supervisor: Supervisor, feeds: Feeds, jobs: Jobs) -> None:
        self._supervisor, self._feeds, self._jobs = supervisor, feeds, jobs
        self._progress = (0, "")
        self._progressed = time.monotonic()

    def _node(self, node: NodeRecord, capacity: int) -> NodeStatus:
        report = node.report
        queues = [
            (ledger.queues[node.name], ledger.layout.batch_size)
            for ledger in self._feeds.ledgers.values()
            if ledger.layout and ledger.ended_at is None and node.name in ledger.queues
        ]
        depth = report.held_items + math.ceil(
            sum(queue.rows / size for queue, size in queues)
            + report.held_rows / (queues[0][1] if queues else math.inf)
        )
        running = node.state == "running"
        return NodeStatus(
            name=node.name,
            job=node.job,
            index=node.index,
            state=node.state,
            busy=report.busy,
            host=node.host,
            port=node.port,
            pid=node.pid,
            dask_worker=node.dask_worker,
            threads=node.spec.threads if node.spec else 0,
            gpus=node.spec.gpus if node.spec else (),
            queue_depth=depth,
            queue_bytes=report.held_bytes + sum(queue.nbytes for queue, _ in queues),
            queue_capacity=capacity * max(len(queues), 1) if node.job == WORKER else 0,
            rows=report.rows,
            batches=report.batches,
            rows_per_second=report.rows_per_second * running,
            batches_per_second=report.batches_per_second * running,
            wait_share=report.wait_share,
            compute_share=report.compute_share,
            cpu=report.cpu,
            memory=report.memory,
            restarts=node.restarts,
            error=node.error,
            metrics=report.metrics,
        )

    def _job(self) -> JobStatus | None:
        records = list(self._jobs.records.values())
        if not records:
            return None
        record = next((r for r in reversed(records) if r.running), records[-1])
        status = record.status
        live: dict[str, list[float]] = {}
        if record.running or status.kind == "run":
            for name in record.nodes:
                for key, value in self._supervisor.nodes[name].report.metrics.items():
                    live.setdefault(key, []).append(value)
        means = {key: sum(values) / len(values) for key, values in live.items()}
        rows = status.rows
        if record.running and record.rows_then is not None:
            rows += max(self._jobs.rows_of(record) - record.rows_then, 0)
        return replace(status, rows=rows, metrics={**status.metrics, **means})

    def take(self) -> ClusterStatus:
        supervisor = self._supervisor
        if not supervisor.id:
            return ClusterStatus(time=time.time())
        capacity = supervisor.queue_bytes()
        nodes = tuple(self._node(node, capacity) for node in supervisor.nodes.values())
        job = self._job()
        progress = (sum(node.rows for node in nodes), f"{job.id}{job.note}" if job else "")
        if progress != self._progress or not progress[0]:
            self._progress, self._progressed = progress, time.monotonic()
        named = {one.name: one.status() for one in self._feeds.ledgers.values() if not one.job}
        status = ClusterStatus(
            id=supervisor.id,
            state=supervisor.state,
            time=time.time(),
            nodes=nodes,
            job=job,
            feeds=tuple(named.values()),
            error=supervisor.error,
        )
        if not status.active:
            return status
        return replace(
            status, verdict=verdict.judge(nodes, job, time.monotonic() - self._progressed)
        )
