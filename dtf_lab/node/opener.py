"""The first step of each kind of job on a node."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.feed.messages import FillQueue
from dtf_lab.data.tables.table import Table
from dtf_lab.networks import tensors
from dtf_lab.networks.copying.blueprint import Blueprint
from dtf_lab.networks.inspecting import variables
from dtf_lab.networks.state import NodeInfo, PipelineSetup, StepFacts, TrainerSetup
from dtf_lab.networks.tracing import id_reads, tracing
from dtf_lab.networks.training.messages import (
    ConnectPipeline,
    OpenPipeline,
    OpenScorer,
    OpenServer,
    OpenTrainer,
    TraceStep,
)
from dtf_lab.networks.training.sharding import ShardPlan
from dtf_lab.networks.training.tables import OpenTables, RowOptimizer
from dtf_lab.node.job_context import COMPUTING, JobContext
from dtf_lab.node.ps.server import ParameterServer
from dtf_lab.node.trainer import Trainer
from dtf_lab.node.training.batch_queue import BatchQueue
from dtf_lab.node.training.scorer import Scorer
from dtf_lab.node.training.seeds import WorkerSeeds
from dtf_lab.node.user_code import handle, remote_queues
from dtf_lab.node.user_code.handle import Node
from dtf_lab.node.user_code.strategies import StrategyPatches
from dtf_lab.protocol.messages import handles
from dtf_lab.protocol.to_hosts import RunCell, RunFunction
from dtf_lab.protocol.to_scheduler import UpdateJob


class Opener:
    """Later steps of a fit or an evaluation go to the session that these leave in `context`."""

    def __init__(
        self,
        context: JobContext,
        server: Any,
        tf_spec: dict[str, list[str]],
        strategies: StrategyPatches,
    ) -> None:
        self._context, self._server, self._tf_spec, self._strategies = (
            context,
            server,
            tf_spec,
            strategies,
        )

    @handles(RunFunction)
    def run(self, function: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        context = self._context
        node = Node(context, self._server, self._tf_spec, self._strategies)
        context.meter.enter(COMPUTING)
        try:
            return function(node, *args)
        except Exception:
            if node._feed_error:
                raise node._feed_error from None
            raise
        finally:
            for name in node._cursors:
                context.close_stream(name)

    @handles(RunCell)
    def run_cell(self, source: str) -> None:
        self.run(handle.run_cell_source, (source,))

    @handles(FillQueue)
    def fill_queue(self, name: str) -> None:
        if name not in self._context.streams:
            remote_queues.fill(self._context, name, self._server.target)

    @handles(TraceStep)
    def trace_step(self, setup: TrainerSetup) -> StepFacts:
        context = self._context

        def show_tracing() -> None:
            if not setup.allocation.rank(context.spec.name):
                context.ask(UpdateJob(context.attempt, "tracing the step"))

        context.session = Trainer(context.spec.name, setup, show_tracing)
        return context.session.step_facts()

    @handles(OpenTrainer)
    def open_trainer(self, setup: TrainerSetup) -> NodeInfo:
        context = self._context
        if not (isinstance(context.session, Trainer) and context.session.suits(setup)):
            context.session = Trainer(context.spec.name, setup)
        return context.session.join(context, setup)

    def _parameter_server(self, servers: list[str]) -> ParameterServer:
        server = self._context.session
        if not (isinstance(server, ParameterServer) and server.servers == servers):
            server = self._context.session = ParameterServer(servers)
        return server

    @handles(OpenServer)
    def open_server(self, plan: ShardPlan) -> NodeInfo:
        return self._parameter_server(plan.servers).open_weights(self._context, plan)

    @handles(OpenTables)
    def open_tables(
        self, tables: tuple[Table, ...], optimizer: RowOptimizer, servers: list[str], token: bytes
    ) -> NodeInfo:
        return self._parameter_server(servers).open_tables(self._context, tables, optimizer, token)

    @handles(OpenPipeline)
    def open_pipeline(self, feed: str, setup: PipelineSetup) -> NodeInfo:
        queue = self._context.pipelines[feed] = BatchQueue(self._context, setup)
        return NodeInfo(self._context.host, queue.port)

    @handles(ConnectPipeline)
    def connect_pipeline(self, feed: str, places: dict[str, NodeInfo]) -> None:
        self._context.pipelines[feed].connect(places)

    @handles(OpenScorer)
    def open_scorer(self, blueprint: Blueprint, encoding: Encoding, keeps_writes: bool) -> None:
        trace = tracing.build(blueprint, encoding, 0, training=False)
        reads = id_reads.find(trace.model, encoding)
        if not keeps_writes:  # Dropout that stays on must not draw the same on several workers.
            states = [tensors.current(one) for one in variables.seed_states(trace.model).values()]
            seed = zlib.crc32(b"".join([self._context.spec.name.encode(), *map(bytes, states)]))
            WorkerSeeds(trace.model, seed, 0, continues=False).begin_epoch(0)
        self._context.session = Scorer(
            self._context, trace, reads, keeps_writes=keeps_writes, reports_seeds=True
        )
