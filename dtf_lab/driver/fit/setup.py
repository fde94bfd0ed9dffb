"""Gather the facts for a fit's plan, and open the feeds and the nodes of each attempt."""

from __future__ import annotations

import math
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from dtf_lab.common.logs import best_effort, warn
from dtf_lab.data.feed.row_order import Position
from dtf_lab.driver.fit.request import FitRequest
from dtf_lab.driver.fit.state import resuming
from dtf_lab.driver.fit.state.node_group import NodeGroup
from dtf_lab.driver.inputs.base import Feed, FeedOrder
from dtf_lab.driver.inputs.opening import FitInputs, InputOpener
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.formats.checkpoints import Checkpoint, Identity
from dtf_lab.models.base import Validator
from dtf_lab.networks import in_place
from dtf_lab.networks.copying.blueprint import Blueprint
from dtf_lab.networks.copying.growing import Growth
from dtf_lab.networks.state import Division, TrainerSetup
from dtf_lab.networks.tracing import tracing
from dtf_lab.networks.training.messages import TraceStep
from dtf_lab.protocol.records import Allocation
from dtf_lab.protocol.status import PS
from dtf_lab.protocol.to_scheduler import UpdateJob


@dataclass(frozen=True)
class OpenAttempt:
    """The nodes of one attempt at a fit, and what they read."""

    nodes: NodeGroup
    training: Feed
    validation: Feed | None


class FitSetup:
    """The plan may change with each `settle`, and afterwards only in its mode and its workers."""

    def __init__(self, remote: RemoteJob, request: FitRequest, shared: FitInputs | None) -> None:
        self._remote, self._shared = remote, shared
        self._inputs = shared.for_one_fit() if shared else None
        self._stored = stored = request.checkpoints.latest() if request.checkpoints else None
        if stored:
            request = replace(request, model=stored.model_for(request.model))
        self.request = request.knowing(resumed=stored and stored.plan)
        self.plan, self.validator = self.request.plan(), Validator()
        self._has_statistics, self._warned = False, set[str]()
        self._network: Any = None

    @property
    def inputs(self) -> FitInputs:
        assert self._inputs
        return self._inputs

    def forget(self) -> None:
        if self._inputs:
            self._inputs.forget()

    def close(self) -> None:
        if self._inputs:
            self._inputs.close(but=self._shared)

    def settle(self) -> OpenAttempt:
        """Finish the plan, take the nodes that it asks for, and open the first attempt."""
        remote = self._remote
        remote.link.call(UpdateJob(remote.attempt, "preparing the data", mode=self.plan.mode))
        self._read_data()
        self._resolve(workers=len(remote.allocation.workers))
        self._take_planned_nodes()
        start = self._stored.position if self._stored else Position()
        attempt, orders, feeds = remote.attempt, self._feed_orders(start), self._open_feeds(start)
        setup = self.trainer_setup(remote.allocation)
        with ThreadPoolExecutor(1, "dtf-nodes") as pool:
            traced = pool.submit(remote.perform, remote.allocation.workers, TraceStep(setup))
            if self.request.callbacks:  # Meanwhile, build the copy that they will need.
                with best_effort("build the model in the driver", Exception):  # The nodes say why.
                    self.network()
            self._resolve(step=traced.result()[0])
        if self._take_planned_nodes() or self._feed_orders(start) != orders:
            return self.reopen(start, renews=remote.attempt == attempt)
        self._announce()
        setup = self.trainer_setup(remote.allocation)
        setup = replace(setup, blueprint=setup.blueprint.without_weights())
        return OpenAttempt(NodeGroup(remote, setup), *feeds)

    def reopen(self, start: Position, renews: bool = False) -> OpenAttempt:
        """Open an attempt on the nodes that the plan allows now. With `renews`, begin a new one."""
        if not self._take_planned_nodes() and renews:
            self._remote.retry(None)
        self._announce()
        feeds = self._open_feeds(start)
        nodes = NodeGroup(self._remote, self.trainer_setup(self._remote.allocation))
        return OpenAttempt(nodes, *feeds)

    @property
    def needs_trial(self) -> bool:
        """Whether workers are about to divide batches, though no trial has shown that they may."""
        plan, step = self.plan, self.request.facts.step
        is_exempt = plan.schedule.pace or step.has_sharded_tables or step.division != Division()
        return plan.divides and len(self._remote.allocation.workers) > 1 and not is_exempt

    def take_trial(self, division: Division) -> bool:
        """Plan with what a trial has shown. Return whether the present attempt can go on."""
        before, workers = self.plan, len(self._remote.allocation.workers)
        self._resolve(step=replace(self.request.facts.step, division=division))
        if (
            goes_on := self.plan.mode == before.mode
            and (self.plan.most_workers or workers) >= workers
        ):
            self._announce()
        return goes_on

    def _announce(self) -> None:
        remote, plan = self._remote, self.plan
        said = plan.described(len(remote.allocation.workers))
        if plan.warns and plan.reason not in self._warned:
            self._warned.add(plan.reason)
            warn(f"The fit uses {said}")
        assert remote.journal
        remote.journal.about["plan"] = said
        remote.link.call(UpdateJob(remote.attempt, mode=plan.mode, plan=said))

    def _read_data(self) -> None:
        remote, stored = self._remote, self._stored
        if self._has_statistics:
            return
        if self._inputs is None:
            opener = InputOpener(remote, len(remote.allocation.workers))
            self._inputs = self.request.open_inputs(opener, stored.encoding if stored else None)
        training = self._inputs.training
        assert remote.journal
        remote.journal.about["seed"] = training.order.seed
        if stored and (name := training.difference(stored, self.plan.feed)):
            raise resuming.refusal(stored, f"other data (it differs in {name})")
        rows = self._inputs.encoded_rows(remote.stop)
        model, self.validator = self.request.model.with_statistics(rows)
        self.request = replace(self.request, model=model).knowing(
            data=training.facts(), encoding=training.encoding, order=training.order
        )
        self._has_statistics = True

    def _resolve(self, **facts: Any) -> None:
        before, self.request = self.plan, self.request.knowing(**facts)
        self.plan = self.request.plan()
        if self.plan.model != before.model:
            self._network = None

    def _take_planned_nodes(self) -> bool:
        """Return whether the fit had to change its nodes, which begins a new attempt."""
        remote, plan = self._remote, self.plan
        too_many = len(remote.allocation.workers) > (plan.most_workers or math.inf)
        lacks_ps = plan.uses_ps and not remote.allocation.servers
        if too_many or lacks_ps:
            remote.retry(None, (PS,) if lacks_ps else (), (too_many and plan.most_workers) or 0)
        return too_many or lacks_ps

    def _feed_orders(self, start: Position) -> tuple[FeedOrder, FeedOrder]:
        plan, several = self.plan, len(self._remote.allocation.workers) > 1
        # A built-in model has no Keras program to match, and an old checkpoint keeps its order.
        is_exact = not plan.schedule.pace and plan.batches_per_update == 1
        training = FeedOrder(
            purpose="fit",
            start=start,
            epochs=plan.schedule.epochs,
            batch_size=plan.batch_size,
            flexible=plan.mode != "sync" and several,
            is_divided=plan.divides and several,
            as_one_worker=plan.divides and several and is_exact,
            defers_maps=self.request.options.workers != 1,
        )
        return training, FeedOrder(
            purpose="validation",
            start=Position(start.epoch),
            epochs=training.epochs,
            batch_size=plan.validation_batch_size,
            as_one_worker=is_exact,
            defers_maps=training.defers_maps,
        )

    def _open_feeds(self, start: Position) -> tuple[Feed, Feed | None]:
        remote, plan, validation = self._remote, self.plan, self.inputs.validation
        epochs, orders = plan.schedule.epochs, self._feed_orders(start)
        training = self.inputs.training.open_feed(remote, orders[0])
        held_out = validation.open_feed(remote, orders[1]) if validation else None
        remote.link.call(
            UpdateJob(remote.attempt, "building the model", epochs=epochs, mode=plan.mode)
        )
        return training, held_out

    def blueprint(self) -> Blueprint:
        plan, previous = self.plan, self.request.previous
        blueprint = plan.model.blueprint(self.request.starts[0])
        defaults = replace(blueprint.defaults, shards_tables=plan.shards_tables)
        if previous and not plan.data.is_dataset:
            encoding, widens = self.inputs.training.encoding, blueprint.is_built
            growth = Growth.between(previous.encoding, encoding, previous.embeddings, widens)
            blueprint = replace(blueprint, growth=growth)
        return replace(blueprint, defaults=defaults, callback_variables={})

    def network(self) -> Any:
        """Return what the nodes build: the user's own model, or else the driver's copy."""
        if self._network is None:
            blueprint, training = self.blueprint(), self.inputs.training
            if (given := self.request.given_model) is not None:
                self._network = in_place.for_callbacks(given, blueprint, training.encoding)
            else:
                own, seed = blueprint.with_own_variables(), training.order.seed
                self._network = tracing.built_network(own, training.encoding, seed)
        return self._network

    def epoch_steps(self, allocation: Allocation) -> int:
        sharing = 1 if self.plan.divides else len(allocation.workers)
        return math.ceil((self.plan.epoch_batches or 1) / sharing)

    def trainer_setup(self, allocation: Allocation) -> TrainerSetup:
        plan, training = self.plan, self.inputs.training
        encoding, rows = training.encoding, plan.data.rows
        is_even = plan.data.is_arrays and not (rows % plan.batch_size or plan.schedule.pace)
        return TrainerSetup(
            blueprint=self.blueprint(),
            encoding=encoding,
            mode=plan.mode,
            seed=training.order.seed,
            class_weight=plan.class_weight,
            allocation=allocation,
            token=secrets.token_bytes(32),
            batch_size=plan.batch_size,
            step_rows=math.ceil(plan.batch_size / (plan.workers if plan.divides else 1)),
            epoch_steps=self.epoch_steps(allocation),
            epochs=plan.schedule.epochs,
            local_steps=plan.local_steps,
            compiled_steps=plan.compiled_steps,
            schedule_stride=plan.batches_per_update if plan.divides else 0,
            static_rows=encoding.batch_rows or (plan.batch_size if is_even else None),
            is_built_in=bool(plan.schedule.pace or plan.model_facts.plain_loss),
            reseeds=self.request.options.feed.seed is not None,
        )

    def first_checkpoint(self, nodes: NodeGroup) -> Checkpoint:
        """Return the state that training starts from: as built, or as a checkpoint has it."""
        request, plan, training = self.request, self.plan, self.inputs.training
        facts = plan.model_facts
        settings = {
            **(facts.arguments or nodes.info.settings),
            "class_weight": str(plan.class_weight),
        }
        if request.options.batch_size:
            settings["batch_size"] = str(plan.batch_size // plan.batches_per_update)
        network = None
        if facts.network_version and request.checkpoints:
            network = {"version": facts.network_version, "configs": nodes.network_configs()}
        identity = Identity(
            signature=nodes.info.signature,
            settings=settings,
            data=training.fingerprint(plan.feed),
            frozen_digest=nodes.info.digests[0],
            continues=request.history_digest,
        )
        built = Checkpoint(
            nodes.initial_state(with_frozen=not request.starts[0].layers),  # Or else it has them.
            plan,
            identity,
            training.whole_encoding(with_means=False),
            network,
            frozen=nodes.frozen,
            extra_batches=request.previous.extra_batches if request.previous else 0,
        )
        if self._stored is None:
            return built
        first = resuming.resumed(
            self._stored, built, nodes.info.rate[0] if nodes.info.rate else None
        )
        self._stored = None  # It may be large.
        return first
