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
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from dtf_lab.common import memory, modules, pickling
from dtf_lab.common.errors import ClusterError, DtfError, JobCancelled, NodeError
from dtf_lab.common.pickling import Pickled
from dtf_lab.data.blocks import Block
from dtf_lab.data.feed.messages import Predict
from dtf_lab.data.tables.messages import AskPeer
from dtf_lab.data.tables.table import RECEIVER
from dtf_lab.networks.inference import Predictor
from dtf_lab.node import notice, server
from dtf_lab.node.job_context import IDLE, JobContext, Meter
from dtf_lab.node.opener import Opener
from dtf_lab.node.user_code import strategies
from dtf_lab.protocol.messages import (
    Attempt,
    Attempts,
    Message,
    T,
    ToAgent,
    ToScheduler,
    dispatch,
    handles,
)
from dtf_lab.protocol.records import NodeSpec, NodeTotals
from dtf_lab.protocol.to_hosts import (
    DoStep,
    End,
    Heartbeat,
    Listen,
    Pause,
    PutBatches,
    Reach,
    Reserve,
    Serve,
)
from dtf_lab.protocol.transport import network
from dtf_lab.protocol.transport.channel import Channel
from dtf_lab.protocol.transport.network import Tls

BEAT_SECONDS = 0.25
_END_SECONDS = 1.5
_MODELS_KEPT = 2


class Runtime:
    """Handles a node's messages. It is also the `Route` of the tables that arrive here."""

    def __init__(self, descriptor: int) -> None:
        self.channel = Channel(socket.socket(fileno=descriptor), self._handle, lambda: os._exit(0))
        self._meter = Meter()
        self._contexts: dict[Attempt, JobContext] = {}
        self._attempts = Attempts()
        self._predictors: OrderedDict[str, Predictor] = OrderedDict()
        self._loading = threading.Lock()
        self._name = "A node"
        self._probed: socket.socket | None = None

    def _handle(self, message: Message[Any]) -> Future[Any]:
        answer: Future[Any] = Future()

        def call() -> None:
            RECEIVER.set(self)  # It holds for this thread alone.
            try:
                answer.set_result(dispatch(message, self))
            except BaseException as error:
                answer.set_exception(self._error_for_driver(error))

        thread = threading.Thread(target=call, name=f"dtf-{type(message).__name__}", daemon=True)
        # This is done in the order of arrival, so that a step and its job's end cannot cross.
        try:
            self._attempts.admit(message)
        except JobCancelled as error:
            answer.set_exception(error)
            return answer
        if isinstance(message, End):
            self._attempts.close(message.ending)
            if message.stays:
                self._pass_session_on(message.ending)
        elif isinstance(message, DoStep):
            self._context(message.attempt).calls.add(thread)
        thread.start()
        return answer

    def _context(self, attempt: Attempt) -> JobContext:
        if attempt not in self._contexts:
            context = JobContext(attempt, self._spec, self.channel, self._meter, self._tls)
            self._contexts[attempt] = context
            self._meter.metrics = {}
        return self._contexts[attempt]

    def _pass_session_on(self, ending: Attempt) -> None:
        """Leave the session, with its traced model and state, to the next attempt."""
        context = self._contexts.get(ending)
        if context and not context.calls and self._attempts.is_open(ending.next()):
            self._context(ending.next()).session = context.session

    def _error_for_driver(self, error: BaseException) -> DtfError:
        """Return dtf_lab's own errors as they are, and any other as a `NodeError` with its text."""
        if isinstance(error, DtfError) and type(error).__module__ == DtfError.__module__:
            return error.with_traceback(None)
        report = traceback.TracebackException.from_exception(error)
        own = os.path.dirname(os.path.dirname(__file__)) + os.sep
        frames = [frame for frame in report.stack if not frame.filename.startswith(own)]
        report.stack = traceback.StackSummary.from_list(frames or report.stack)
        text = "".join(report.format())
        print(text, file=sys.stderr)
        last, *rest = traceback.format_exception_only(error)[0].strip().split("\n")
        if last.endswith(":"):  # TensorFlow opens with "Graph execution error:" and a stack.
            last += next((f" {line}" for line in reversed(rest) if line[:1].isalnum()), "")
        return NodeError(f"{self._name} raised {last}\n\n{text}")

    def ask_holder(self, dask_worker: str, message: ToAgent[T]) -> T | None:
        return self.channel.call(AskPeer(dask_worker, message)).result()

    def ask_scheduler(self, message: ToScheduler[T]) -> T:
        return self.channel.call(message).result()

    def beat(self) -> NodeTotals:
        contexts = list(self._contexts.values())
        held = [stream.held for context in contexts for stream in list(context.streams.values())]
        piped = [queue.held for context in contexts for queue in list(context.pipelines.values())]
        nbytes = sum(one[1] for one in held + piped)
        beat = self._meter.beat(bool(contexts), sum(one[0] for one in held), nbytes)
        return replace(beat, held_items=sum(one[0] for one in piped))

    @handles(Reserve)
    def reserve(self, spec: NodeSpec, security: Any = None) -> tuple[int, int]:
        self._tls = Tls.of(security) if security else None
        self._server: Any = None
        self._spec, self._name = spec, spec.name
        tf.config.threading.set_intra_op_parallelism_threads(spec.threads)
        self._reserved = network.bind(spec.host, spec.settings.ports, spec.port)
        self._strategies = strategies.StrategyPatches(spec)
        return self._reserved.getsockname()[1], self._strategies.spare_port

    @handles(Serve)
    def serve(self, tf_spec: dict[str, list[str]], disabled: bool = False) -> bool:
        self._tf_spec = tf_spec
        task = {"type": self._spec.job, "index": self._spec.index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": tf_spec, "task": task})
        port = self._reserved.getsockname()[1]
        if disabled:  # The ports stay reserved, and nothing answers on them.
            for held in (port, self._strategies.spare_port):
                server.confine(network.LOOPBACK, held)
            return True
        self._reserved.close()
        self._server, confined = server.start(self._spec, port, tf_spec)
        return confined

    @handles(Pause)
    def pause(self, attempt: Attempt) -> None:
        if context := self._contexts.get(attempt):
            context.pausing = True

    @handles(PutBatches)
    def put_batches(self, attempt: Attempt, feed: str, pickled: Pickled) -> None:
        context = self._contexts.get(attempt)
        if not (context and (queue := context.pipelines.get(feed))):
            raise JobCancelled("The job has ended.")
        queue.put(pickling.unpack(pickled))

    @handles(Listen)
    def listen(self, wanted: bool) -> int:
        if self._probed:
            self._probed.close()
        self._probed = network.bind(self._spec.host, self._spec.settings.ports) if wanted else None
        return self._probed.getsockname()[1] if self._probed else 0

    @handles(Reach)
    def reach(self, name: str, host: str, port: int) -> None:
        try:
            socket.create_connection((host, port), self._spec.settings.connect_timeout).close()
        except OSError as error:
            raise ClusterError(
                f"{self._name} on {self._spec.host} cannot reach {name} at "
                f"{network.address(host, port)} ({error}). Open the ports in dtf.network.ports "
                "between the hosts, or choose another dtf.network.interface."
            ) from None

    @handles(DoStep)
    def do_step(
        self, attempt: Attempt, pickled: Pickled, host: str, spares: dict[str, str]
    ) -> tuple[Pickled, NodeTotals]:
        if (context := self._contexts.get(attempt)) is None:
            raise JobCancelled("The job has ended.")
        context.host, self._strategies.spare_addresses = host, spares
        opener = Opener(context, self._server, self._tf_spec, self._strategies)
        session = context.session
        try:
            result = dispatch(pickling.unpack(pickled), session, opener)
            if context.session is not session:
                memory.trim()  # Tracing and TensorFlow's first op leave free megabytes.
        finally:
            self._meter.enter(IDLE)
            context.calls.discard(threading.current_thread())
        return pickling.pack(result), self.beat()

    @handles(End)
    def end(self, ending: Attempt, stays: bool = False) -> tuple[tuple[bool, bool], NodeTotals]:
        stuck = False
        if context := self._contexts.pop(ending, None):
            context.end()
            deadline = time.monotonic() + _END_SECONDS
            for thread in list(context.calls):
                thread.join(max(deadline - time.monotonic(), 0))
                stuck |= thread.is_alive()
        spent = self._strategies.needs_restart and context is not None
        before = context and context.resident
        del context
        if before:
            memory.trim_after_job(before)
        return (stuck, spent), self.beat()

    @handles(Predict)
    def predict(
        self,
        model: str,
        pickled: Pickled | None,
        block: Block,
        batch_size: int | None = None,
        seed: Sequence[int] = (),
    ) -> list[NDArray[Any]] | None:
        with self._loading:
            if model not in self._predictors:
                if pickled is None:
                    return None
                self._predictors[model] = _predictor(*pickling.unpack(pickled))
                print(f"Loaded model {model} for predict.")
                while len(self._predictors) > _MODELS_KEPT:
                    self._predictors.popitem(last=False)
            predictor = self._predictors[model]
        result = predictor(block, batch_size, seed)
        self._meter.rows += len(result[0])
        return result


def _predictor(blueprint: Any, encoding: Any) -> Predictor:
    model = blueprint.instantiate(encoding)
    Predictor(model, encoding)  # Tracing builds whatever layers the config could not.
    blueprint.fill(model)
    # Under the seed that a fit has left here, every copy would draw alike from tf.random.
    return Predictor(model, encoding, graph_seed=random.SystemRandom().getrandbits(31))


def main(descriptor: int) -> None:
    notice.outlast_sigterm()
    modules.allow_replacing()
    random.seed()  # Forked nodes would otherwise all draw the launcher's random numbers.
    np.random.seed()
    os.set_inheritable(descriptor, False)
    runtime = Runtime(descriptor)
    runtime.channel.start()
    while True:
        runtime.channel.notify(Heartbeat(runtime.beat()))
        time.sleep(BEAT_SECONDS)


if __name__ == "__main__":
    main(int(sys.argv[1]))
