"""The first step of each kind of job on a node."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed.messages import FillQueue
from dtf_lab.data.tables.table import Table
from dtf_lab.model.building import id_reads, tracing
from dtf_lab.model.building.blueprint import Blueprint
from dtf_lab.model.pipelines.base import Share
from dtf_lab.model.state import FitPlan, Opened
from dtf_lab.model.training.messages import (
    BeginPass,
    OpenPipeline,
    OpenScorer,
    OpenServer,
    OpenTrainer,
)
from dtf_lab.model.training.sharding import ShardPlan
from dtf_lab.model.training.tables import OpenTables, Rule
from dtf_lab.node.exchange.ps_server import ParameterServer
from dtf_lab.node.meter import COMPUTING
from dtf_lab.node.own_code import cell, remote_queues
from dtf_lab.node.own_code.handle import Node
from dtf_lab.node.own_code.strategies import Strategies
from dtf_lab.node.tables.server import TableServer
from dtf_lab.node.trainer import Trainer
from dtf_lab.node.training.pipeline_queue import PipelineQueue
from dtf_lab.node.training.scorer import Scorer
from dtf_lab.node.work import Work
from dtf_lab.protocol.messages import handles
from dtf_lab.protocol.to_hosts import RunCell, RunFunction
from dtf_lab.protocol.to_scheduler import UpdateJob


class Opener:
    """Later steps of a fit or an evaluation go to the session that these leave in `work`."""

    def __init__(
        self, work: Work, server: Any, tf_spec: dict[str, list[str]], strategies: Strategies
    ) -> None:
        self._work, self._server, self._tf_spec, self._strategies = (
            work,
            server,
            tf_spec,
            strategies,
        )

    @handles(RunFunction)
    def run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        work = self._work
        node = Node(work, self._server, self._tf_spec, self._strategies)
        work.meter.enter(COMPUTING)
        try:
            return function(node, *args)
        except Exception:
            if node._feed_error:
                raise node._feed_error from None
            raise
        finally:
            for name in node._cursors:
                work.close_stream(name)

    @handles(RunCell)
    def run_cell(self, source: str) -> None:
        self.run(cell.execute, (source,))

    @handles(FillQueue)
    def fill_queue(self, name: str) -> None:
        if name not in self._work.streams:
            remote_queues.fill(self._work, name, self._server.target)

    @handles(OpenTrainer)
    def open_trainer(self, plan: FitPlan) -> Opened:
        work = self._work
        if not (isinstance(work.session, Trainer) and work.session.suits(plan)):
            work.session = Trainer(work.spec.name, plan, partial(self._show_tracing, plan))
        return work.session.join(work, plan)

    def _show_tracing(self, plan: FitPlan) -> None:
        if plan.first and not plan.allocation.rank(self._work.spec.name):
            self._work.ask(UpdateJob(self._work.attempt, "tracing the step"))

    @handles(OpenServer)
    def open_server(self, plan: ShardPlan) -> Opened:
        work = self._work
        if not (isinstance(work.session, ParameterServer) and work.session.suits(plan)):
            work.session = ParameterServer(work, plan)
        return work.session.join(work, plan)

    @handles(OpenTables)
    def open_tables(
        self, tables: tuple[Table, ...], rule: Rule, servers: list[str], token: bytes
    ) -> tuple[str, int, bool]:
        work = self._work
        if not (work.tables and work.tables.servers == servers):
            work.tables = TableServer(work.spec.name, tables, rule, servers)
        return work.tables.join(work, token)

    @handles(OpenPipeline)
    def open_pipeline(self, feed: str, share: Share) -> Opened:
        queue = self._work.pipelines[feed] = PipelineQueue(self._work, share)
        return Opened(self._work.host, queue.port)

    @handles(BeginPass)
    def begin_pass(self, feed: str, epoch: int, changes: dict[str, Any], dealer: Opened) -> None:
        self._work.pipelines[feed].begin(epoch, changes, dealer)

    @handles(OpenScorer)
    def open_scorer(self, blueprint: Blueprint, encoding: Encoding) -> None:
        trace = tracing.build(blueprint, encoding, 0, training=False)
        self._work.session = Scorer(self._work, trace, id_reads.find(trace.model, encoding))
