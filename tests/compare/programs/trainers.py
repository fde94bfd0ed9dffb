"""The two ways to run a program. Only these calls differ between them."""

import contextlib
import os
import signal
import threading
from unittest import mock

import keras
import numpy as np
from keras.src.trainers.compile_utils import CompileLoss

from tests.support import until

WORKERS = 3


@contextlib.contextmanager
def _output_losses_by_rows():
    """Mend the one slip of Keras's that the manual lists: it counts a short batch as one row."""
    call_loss, update, rows = CompileLoss._call_loss, keras.metrics.Mean.update_state, []

    def noting(self, loss, y_true, y_pred, *rest):
        rows.append(keras.ops.shape(y_pred)[0])
        return call_loss(self, loss, y_true, y_pred, *rest)

    def weighing(self, values, sample_weight=None):
        return update(self, values, rows[-1] if self.name.endswith("_loss") else sample_weight)

    with (
        mock.patch.object(CompileLoss, "_call_loss", noting),
        mock.patch.object(keras.metrics.Mean, "update_state", weighing),
    ):
        yield


class PlainKeras:
    @_output_losses_by_rows()
    def fit(self, program, model, arguments, options):
        return model.fit(*arguments, **options)

    @_output_losses_by_rows()
    def evaluate(self, model, *arguments, **options):
        return model.evaluate(*arguments, **options)

    def predict(self, model, *arguments, **options):
        return model.predict(*arguments, **options)

    def disturbing(self, disturbance):
        return []


class OnCluster:
    def __init__(self, cluster):
        self.cluster, self._scaling, self._killed = cluster, None, None

    def fit(self, program, model, arguments, options):
        try:
            return self.cluster.fit(model, *arguments, workers=program.workers, **options)
        finally:
            self._mend()

    def evaluate(self, model, *arguments, **options):
        return self.cluster.evaluate(model, *arguments, **options)

    def predict(self, model, *arguments, **options):
        lazy = self.cluster.predict(model, *arguments, as_array=True, **options)
        return keras.tree.map_structure(np.asarray, lazy)

    def _strike(self, disturbance):
        if disturbance.action == "kill":
            nodes = {node.name: node for node in self.cluster.status().nodes}
            self._killed = nodes[f"worker/{disturbance.number}"].pid
            os.kill(self._killed, signal.SIGKILL)
            return
        # `scale` may wait for the fit, which waits for this callback.
        size = {"worker": disturbance.number}
        self._scaling = threading.Thread(target=self.cluster.scale, kwargs=size)
        self._scaling.start()
        self._scaling.join(1)

    def disturbing(self, disturbance):
        """Return the callbacks that strike once, in mid-fit."""
        if disturbance is None:
            return []
        calls, due = [], 1 if disturbance.moment == "first epoch" else 2

        def count(number, logs):
            calls.append(number)
            if len(calls) == due:
                self._strike(disturbance)

        hook = "on_train_batch_end" if disturbance.moment == "second batch" else "on_epoch_begin"
        return [keras.callbacks.LambdaCallback(**{hook: count})]

    def _is_whole(self):
        nodes = self.cluster.status().nodes
        return all(node.state == "running" and node.pid != self._killed for node in nodes)

    def _mend(self):
        if self._scaling:
            self._scaling.join()
            self.cluster.scale(worker=WORKERS)
        if self._scaling or self._killed:
            until(self._is_whole, 60)
        self._scaling = self._killed = None
