"""A node process: answers its Dask worker's calls, each in a thread of its own."""

from __future__ import annotations

import json
import os
import random
import socket
import sys
import threading
import time
import traceback
from collections import OrderedDict
from concurrent.futures import Future
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtf_lab.data.blocks import Block
from dtf_lab.model import tensors, tracing
from dtf_lab.model.inference import Predictor
from dtf_lab.model.sharding import ShardPlan
from dtf_lab.model.state import FitPlan, Opened
from dtf_lab.node import native, remote_queues, server
from dtf_lab.node.exchange.ps_server import ParameterServer
from dtf_lab.node.exchange.ps_worker import PsTrainer
from dtf_lab.node.exchange.sync import SyncTrainer
from dtf_lab.node.handle import Node
from dtf_lab.node.meter import COMPUTING, IDLE, Meter
from dtf_lab.node.trainer import Scorer, seed_everything
from dtf_lab.node.work import Work
from dtf_lab.protocol import memory, network, parcels
from dtf_lab.protocol.channel import Channel
from dtf_lab.protocol.errors import ClusterError, DtfError, NodeError
from dtf_lab.protocol.parcels import Parcel
from dtf_lab.protocol.records import Beat, NodeSpec

BEAT_SECONDS = 0.25
_END_SECONDS = 1.5
_MODELS_KEPT = 2


class Runtime:
    def __init__(self, descriptor: int) -> None:
        self.channel = Channel(socket.socket(fileno=descriptor), self._handle, lambda: os._exit(0))
        self._meter = Meter()
        self._works: dict[str, Work] = {}
        self._predictors: OrderedDict[str, Predictor] = OrderedDict()
        self._loading = threading.Lock()
        self._name = "A node"

    def _handle(self, method: str, args: tuple[Any, ...]) -> Future[Any]:
        answer: Future[Any] = Future()

        def call() -> None:
            try:
                answer.set_result(getattr(self, method)(*args))
            except BaseException as error:
                answer.set_exception(self._portable(error))

        thread = threading.Thread(target=call, name=f"dtf-{method}", daemon=True)
        if method == "perform":
            # Noted before the thread runs, so that an `end` right behind this call finds it.
            if args[0] not in self._works:
                self._works[args[0]] = Work(args[0], self._spec, self.channel, self._meter)
                self._meter.metrics = {}
            self._works[args[0]].calls.add(thread)
            args = (self._works[args[0]], *args[1:])
        thread.start()
        return answer

    def _portable(self, error: BaseException) -> DtfError:
        if isinstance(error, DtfError) and type(error).__module__ == DtfError.__module__:
            return error.with_traceback(None)
        report = traceback.TracebackException.from_exception(error)
        own = os.path.dirname(os.path.dirname(__file__)) + os.sep
        frames = [frame for frame in report.stack if not frame.filename.startswith(own)]
        report.stack = traceback.StackSummary.from_list(frames or report.stack)
        text = "".join(report.format())
        print(text, file=sys.stderr)
        last = traceback.format_exception_only(error)[0].strip().split("\n")[0]
        return NodeError(f"{self._name} raised {last}\n\n{text}")

    def beat(self) -> Beat:
        works = list(self._works.values())
        held = [stream.held for work in works for stream in list(work.streams.values())]
        return self._meter.beat(bool(works), sum(h[0] for h in held), sum(h[1] for h in held))

    def reserve(self, spec: NodeSpec) -> tuple[int, int]:
        """Hold a port for the server and a spare one, until all nodes know each other's."""
        self._spec, self._name = spec, spec.name
        native.set_threads(spec.threads)
        self._reserved = network.bind(spec.host, spec.settings.ports, spec.port)
        self._strategies = native.Strategies(spec)
        return self._reserved.getsockname()[1], self._strategies.spare_port

    def serve(self, tf_spec: dict[str, list[str]]) -> bool:
        """Start the server; return whether it is confined to its interface."""
        self._tf_spec = tf_spec
        task = {"type": self._spec.job, "index": self._spec.index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": tf_spec, "task": task})
        port = self._reserved.getsockname()[1]
        self._reserved.close()
        self._server, confined = server.start(self._spec, port, tf_spec)
        return confined

    def reach(self, name: str, host: str, port: int) -> None:
        try:
            socket.create_connection((host, port), self._spec.settings.connect_timeout).close()
        except OSError as error:
            raise ClusterError(
                f"{self._name} on {self._spec.host} cannot reach {name} at "
                f"{network.address(host, port)} ({error}). Open the ports in dtf.network.ports "
                "between the hosts, or choose another dtf.network.interface."
            ) from None

    def perform(self, work: Work, method: str, parcel: Parcel, spares: dict[str, str]) -> Any:
        """Do one step of a job; return its pickled result and a fresh beat."""
        self._strategies.spare_addresses = spares
        try:
            args = parcels.unpack(parcel)
            opener = getattr(self, f"_{method}", None)
            result = opener(work, *args) if opener else getattr(work.session, method)(*args)
            if opener:
                memory.give_back()  # Tracing, and TensorFlow's first op, leave megabytes of holes.
        finally:
            self._meter.enter(IDLE)
            work.calls.discard(threading.current_thread())
        return parcels.pack(result), self.beat()

    def _run(self, work: Work, function: Any, args: tuple[Any, ...]) -> Any:
        node = Node(work, self._server, self._tf_spec, self._strategies)
        self._meter.enter(COMPUTING)
        try:
            return function(node, *args)
        except Exception:
            if node._feed_error:
                raise node._feed_error from None
            raise
        finally:
            for name in node._cursors:
                work.close_stream(name)

    def _fill_queue(self, work: Work, name: str) -> None:
        if name not in work.streams:
            remote_queues.fill(work, name, self._server.target)

    def _open_trainer(self, work: Work, plan: FitPlan) -> Opened:
        seed_everything(plan.seed, self._spec.index)
        work.session = (PsTrainer if plan.mode == "ps" else SyncTrainer)(work, plan)
        return work.session.opened()

    def _open_server(self, work: Work, plan: ShardPlan) -> Opened:
        work.session = ParameterServer(work, plan)
        return work.session.opened()

    def _open_scorer(self, work: Work, blueprint: Any, encoding: Any) -> None:
        work.session = Scorer(work, tracing.build(blueprint, encoding, 0, training=False).trace)

    def end(self, job: str) -> tuple[tuple[bool, bool], Beat]:
        """End a job here. Return whether it is stuck, whether a strategy has spent this process."""
        stuck = False
        if work := self._works.pop(job, None):
            work.end()
            deadline = time.monotonic() + _END_SECONDS
            for thread in list(work.calls):
                thread.join(max(deadline - time.monotonic(), 0))
                stuck |= thread.is_alive()
        return (stuck, self._strategies.spent and work is not None), self.beat()

    def predict(self, model: str, parcel: Parcel | None, block: Block) -> NDArray[Any] | None:
        """Return None if the model is not here yet and was not sent along."""
        with self._loading:
            if model not in self._predictors:
                if parcel is None:
                    return None
                self._predictors[model] = _predictor(*parcels.unpack(parcel))
                print(f"Loaded model {model} for predict.")
                while len(self._predictors) > _MODELS_KEPT:
                    self._predictors.popitem(last=False)
            predictor = self._predictors[model]
        result = predictor(block)
        self._meter.rows += len(result)
        return result


def _predictor(blueprint: Any, encoding: Any) -> Predictor:
    model = blueprint.instantiate(encoding.pack(tensors.specs(encoding)))
    Predictor(model, encoding)  # Tracing builds whatever layers the config could not.
    blueprint.fill(model)
    return Predictor(model, encoding)


def main(descriptor: int) -> None:
    # Forked nodes would otherwise all draw the launcher's random numbers.
    random.seed()
    np.random.seed()
    os.set_inheritable(descriptor, False)
    runtime = Runtime(descriptor)
    runtime.channel.start()
    while True:
        runtime.channel.notify("beat", runtime.beat())
        time.sleep(BEAT_SECONDS)


if __name__ == "__main__":
    main(int(sys.argv[1]))
