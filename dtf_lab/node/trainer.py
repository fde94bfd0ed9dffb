"""A worker's part in `fit`: the one training loop, whatever the mode."""

from __future__ import annotations

import math
import time
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import keras
import numpy as np
from numpy.typing import NDArray

from dtf_lab.common.errors import ArgumentError
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.networks import tensors
from dtf_lab.networks.copying.blueprint import Blueprint
from dtf_lab.networks.inspecting import fingerprint, variables
from dtf_lab.networks.optimizing import optimizers, schedules
from dtf_lab.networks.sharded_embedding import sharded_layers, tables_of
from dtf_lab.networks.state import (
    AS_BUILT,
    UNTRACKED,
    Division,
    NodeInfo,
    Patch,
    Round,
    RoundResult,
    Scored,
    StepFacts,
    Tally,
    TrainerSetup,
)
from dtf_lab.networks.tracing import id_reads, tracing
from dtf_lab.networks.tracing.embeddings import Lookup
from dtf_lab.networks.training.messages import (
    Connect,
    DescribeNetwork,
    InitialState,
    Load,
    PlanShards,
    Results,
    Score,
    ShareState,
    Train,
    TryDividing,
    Validate,
    WarmUp,
)
from dtf_lab.networks.training.sharding import ShardPlan
from dtf_lab.networks.training.tables import ConnectTables, DescribeTables, TablesDescription
from dtf_lab.node import pinning
from dtf_lab.node.exchange.base import Exchange
from dtf_lab.node.exchange.local import LocalExchange
from dtf_lab.node.exchange.ps_worker import PsExchange
from dtf_lab.node.exchange.single_worker import SingleWorkerExchange
from dtf_lab.node.exchange.sync import SyncExchange
from dtf_lab.node.job_context import COMPUTING, JobContext
from dtf_lab.node.ps.rows import row_optimizer_of
from dtf_lab.node.tables.lookups import ShardedLookups
from dtf_lab.node.training import calls, dividing, step_facts, steps
from dtf_lab.node.training.batches import Batches, batches_of
from dtf_lab.node.training.scorer import Scorer
from dtf_lab.node.training.seeds import WorkerSeeds
from dtf_lab.protocol.messages import handles

_REPORT_SECONDS = 0.5
_LEAST_FROZEN = 4096
_EXCHANGES: dict[str, type[Exchange]] = {"sync": SyncExchange, "local": LocalExchange}


def _layout(plan: TrainerSetup) -> tuple[type[Exchange], int]:
    """Return what an exchange's traced steps depend on, which the number of workers is not."""
    if plan.mode == "ps":
        return PsExchange, len(plan.allocation.servers)
    return SingleWorkerExchange if len(plan.allocation.workers) == 1 else _EXCHANGES[plan.mode], 0


def _bytes_of(values: NDArray[Any]) -> NDArray[np.uint8]:
    return values.reshape(-1).view(np.uint8)


class Trainer:
    """Trains one model on this worker. It outlasts a change of size, and joins each attempt."""

    def __init__(
        self, name: str, setup: TrainerSetup, on_built: Callable[[], None] = lambda: None
    ) -> None:
        self._name, self._rank = name, setup.allocation.rank(name)
        keras.utils.set_random_seed(
            int(np.random.default_rng([setup.seed, self._rank]).integers(2**31))
        )
        self._lookups = ShardedLookups()
        self._trace = step_facts.traced(setup, Lookup(remote=self._lookups.tracing), on_built)
        self._model = self._trace.model
        self._settings = fingerprint.settings_of(self._model)
        self._reads = id_reads.find(self._model, setup.encoding)
        continues = not (self._rank or setup.is_built_in or setup.reseeds or setup.mode == "ps")
        self._seeds = WorkerSeeds(self._model, setup.seed, self._rank, continues)
        self._has_joined = self._loaded = False

    def step_facts(self) -> StepFacts:
        return step_facts.of(self._trace, self._settings.get("loss", ""))

    def _first_join(self, setup: TrainerSetup) -> None:
        """Trace the updates for the mode, and take checksums of the state as it was built."""
        counts_updates = setup.is_built_in or setup.mode == "ps"
        self._stretch = None if counts_updates else schedules.ScheduleScaler(self._model)
        self._exchange, self._has_joined = self._new_exchange(setup), True
        state, changing = self._exchange.state, self._exchange.changing()
        self._frozen = tuple(
            n for n, v in state.items() if n not in changing and steps.size_of(v) >= _LEAST_FROZEN
        )
        frozen = rest = 0
        for name, variable in state.items():
            content = _bytes_of(tensors.current(variable)).data
            if name in self._frozen:
                frozen = zlib.crc32(content, frozen)
            else:
                rest = zlib.crc32(content, rest)
        self._digests = frozen, rest
        rate = optimizers.leaves(self._exchange.optimizer)[0].learning_rate
        names = [name for name, variable in state.items() if variable is rate]
        self._rate = (names[0], float(rate.numpy())) if names else None

    def _new_exchange(self, plan: TrainerSetup) -> Exchange:
        exchange = _layout(plan)[0](plan, self._trace)
        exchange.prepare()
        return exchange

    def suits(self, plan: TrainerSetup) -> bool:
        """Whether it can serve this attempt. The seed of its rank is traced into the step."""
        return plan.allocation.rank(self._name) == self._rank

    def join(self, context: JobContext, plan: TrainerSetup) -> NodeInfo:
        if self._model.run_eagerly and len(plan.allocation.workers) > 1:
            raise ArgumentError("run_eagerly=True is for debugging on one worker. Pass workers=1.")
        plan = replace(plan, blueprint=plan.blueprint.without_weights())
        if not self._has_joined:
            self._first_join(plan)
        elif _layout(plan) != _layout(self._exchange.plan):
            self._exchange = self._new_exchange(plan)
        self._context, self._plan, self._epoch = context, plan, -1
        self._scorer: Scorer | None = None
        self._reading: tuple[int, Batches] | None = None  # An epoch, and its batches.
        model, exchange = self._model, self._exchange
        exchange.join(context, plan)
        sharded = sharded_layers(model)
        stored = [v for name, v in exchange.state.items() if not name.startswith(UNTRACKED)]
        local_reads = [read for read in self._reads if read.layer not in sharded]
        return NodeInfo(
            host=context.host,
            port=exchange.port,
            signature=fingerprint.signature(model, stored),
            steps_per_execution=model.steps_per_execution,
            settings=self._settings,
            id_tables=id_reads.untrained_rows(local_reads, exchange.state),
            finalizes=any(map(optimizers.finalizes, variables.optimizers_of(model).values())),
            rate=self._rate,
            loaded=self._loaded,
            frozen=self._frozen,
            digests=self._digests,
            step_counts=tuple(map(exchange.name_of, schedules.step_counts(model))),
            changing=tuple(exchange.changing()),
            prints=calls.may_print(self._trace.function) and not sharded,
            cores=pinning.pinnable_cores(context.spec.threads),
        )

    @handles(WarmUp)
    def warm_up(self) -> None:
        self._exchange.warm_up()
        (tracker := self._exchange.tracker).begin(None)
        tracker.results_of(tracker.tally(0, (0, 0)))

    @handles(PlanShards)
    def plan_shards(self) -> ShardPlan:
        assert isinstance(self._exchange, PsExchange)
        return self._exchange.shard_plan()

    @handles(Connect)
    def connect(self, places: dict[str, NodeInfo]) -> None:
        self._exchange.connect(places)
        allocation, host = self._plan.allocation, self._context.host
        near = {n: places[n].cores for n in allocation.workers if places[n].host == host}
        # Ps nodes need the cores too.
        self._core = None if allocation.servers else pinning.core_for(self._name, near)

    @handles(DescribeTables)
    def describe_tables(self) -> TablesDescription:
        stand_ins = [layer.embeddings for layer in sharded_layers(self._model)]
        averaged = id_reads.untrained_rows(self._reads, dict(enumerate(stand_ins)))
        return TablesDescription(
            tables_of(self._model), row_optimizer_of(self._model.optimizer), averaged
        )

    @handles(ConnectTables)
    def connect_tables(self, places: dict[str, NodeInfo]) -> None:
        self._lookups.connect(self._context, self._model, places, self._plan.token)

    @handles(InitialState)
    def initial_state(self, left_out: tuple[str, ...]) -> dict[str, NDArray[Any] | tuple[Any, ...]]:
        found: dict[str, NDArray[Any] | tuple[Any, ...]] = {}
        for name, variable in self._exchange.state.items():
            values = tensors.current(variable)
            if name in left_out:
                found[name] = AS_BUILT
            else:
                found[name] = values if _bytes_of(values).any() else (values.shape, values.dtype)
        return found

    @handles(DescribeNetwork)
    def describe_network(self) -> dict[str, Any]:
        return Blueprint.described(self._model).configs()

    @handles(ShareState)
    def share_state(self, source: str, blank: list[str], left_out: tuple[str, ...]) -> None:
        """Broadcast by an all-reduce, in which all other workers add zeros to the bytes."""
        for name, variable in self._exchange.state.items():
            if name not in left_out and (own := tensors.current(variable)).size:
                values = np.array(own) if self._name == source else np.zeros_like(own)
                self._exchange.group.sum(_bytes_of(values))
                if self._name in blank:
                    variable.assign(values)

    @handles(Load)
    def load(self, patches: list[Patch]) -> None:
        steps.assign(self._exchange.state, patches)

    def _batches_of(self, feed: str, epoch: int) -> Batches:
        if self._reading is None or self._reading[0] != epoch:
            self._reading = epoch, batches_of(self._context, feed, self._reads, self._lookups)
        return self._reading[1]

    @handles(TryDividing)
    def try_dividing(self, feed: str, epoch: int) -> Division | None:
        if (batch := self._batches_of(feed, epoch).sample()) is None:
            return None
        for read in id_reads.unchecked(self._reads):
            read.check(batch)
        with self._plan.blueprint.defaults.in_force():
            return dividing.try_dividing(self._trace, batch, len(self._plan.allocation.workers))

    @handles(Train)
    def train(self, round_: Round, patches: list[Patch]) -> RoundResult:
        self.load(patches)
        self._loaded = True
        # A pipeline's reading and its maps need cores too.
        with pinning.pinned_to(None if round_.feed in self._context.pipelines else self._core):
            return self._make_round(round_)

    def _make_round(self, round_: Round) -> RoundResult:
        exchange, meter = self._exchange, self._context.meter
        if new_epoch := round_.epoch != self._epoch:
            self._epoch = round_.epoch
            self._seeds.begin_epoch(round_.epoch)
        batches, tracker, made = self._batches_of(round_.feed, round_.epoch), exchange.tracker, 0
        batches.begin_round()
        tracker.begin(None if self._rank else round_.tally)
        meter.enter(COMPUTING)
        now = time.monotonic()
        deadline, report_at, limit = (
            now + round_.seconds,
            now + _REPORT_SECONDS,
            round_.steps or math.inf,
        )
        if self._stretch:
            stride = self._plan.schedule_stride or len(self._plan.allocation.workers)
            self._stretch.begin(round_.extra_batches, stride)
        exchange.begin(round_, new_epoch)
        exchange.restore(round_.worker_state)
        self._seeds.restore(round_.worker_state)
        self._lookups.begin(round_.step, *exchange.table_steps)
        while True:
            advance = exchange.advance(
                batches, limit - made, now > deadline or self._context.pausing
            )
            made, now = made + advance.steps, time.monotonic()
            if not advance.steps or advance.pause or made >= limit:
                break
            if now > report_at and batches.rows:
                report_at = now + _REPORT_SECONDS
                results = tracker.recent(batches.rows)
                meter.metrics = {k: v for k, v in results.items() if isinstance(v, float)}
                # The driver, and a callback such as TerminateOnNaN, should soon know of this.
                self._context.pausing |= not math.isfinite(meter.metrics.get("loss", 0))
        exchange.end_round()
        self._lookups.end_round()
        self._context.pausing = False
        if not advance.steps:
            meter.metrics = {}  # They would hide the figures of later epochs too short to report.
        changes = [] if self._rank or self._plan.mode == "ps" else exchange.export()
        return RoundResult(
            progress=batches.progress(round_.looks_ahead),
            tally=tracker.tally(batches.rows, batches.last),
            steps=made,
            epoch_ended=not advance.steps,
            batches=batches.count,
            changes=changes,
            worker_state=self._seeds.state()
            | ({} if self._rank else exchange.own_state(not advance.steps)),
        )

    @handles(Results)
    def results(self, tally: Tally, scored: Tally | None) -> tuple[dict[str, Any], dict[str, Any]]:
        held_out = self._scorer.results(scored) if scored and self._scorer else {}
        return self._exchange.tracker.results_of(tally), held_out

    def _scoring(self, encoding: Encoding) -> Scorer:
        if self._scorer is None:
            with self._plan.blueprint.defaults.in_force():
                trace = tracing.Trace(
                    self._model,
                    encoding,
                    training=False,
                    lookup=self._exchange.lookup,
                    plain_loss=self._trace.plain_loss,
                )
            trace.written = [v for v in trace.written if not self._exchange.is_table(v)]
            same = encoding.only("x") == self._plan.encoding.only("x")
            reads = self._reads if same else id_reads.find(self._model, encoding)
            is_alone = len(self._plan.allocation.workers) == 1 and self._plan.mode != "ps"
            self._scorer = Scorer(self._context, trace, reads, self._lookups, keeps_writes=is_alone)
        return self._scorer

    @handles(Validate)
    def validate(self, score: Score, patches: list[Patch]) -> Scored:
        state = self._exchange.state
        before = [Patch(one.name, 0, tensors.current(state[one.name])) for one in patches]
        self.load(patches)
        try:
            with self._exchange.newest_weights():
                return self._scoring(score.encoding).score(score)
        finally:
            self.load(before)
