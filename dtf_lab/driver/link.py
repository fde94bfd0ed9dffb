"""The client's line to the scheduler plugin, usable from any thread."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import threading
import weakref
from collections.abc import Coroutine
from typing import Any, TypeVar

from distributed import Client, default_client

from dtf_lab.common.errors import ClusterError, DeadlineExceeded, JobCancelled
from dtf_lab.protocol.messages import ToScheduler
from dtf_lab.protocol.transport import rpc

T = TypeVar("T")

_QUICK_SECONDS = 30.0


def current_client() -> Client | None:
    with contextlib.suppress(ValueError):
        client = default_client()
        return client if client.status == "running" else None
    return None


class Link:
    def __init__(self, client: Client, cluster: str = "") -> None:
        self.client, self.cluster = client, cluster
        # The runs that this process drives. The newest is held, so that its model is never lost.
        self.runs: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.newest_run: Any = None
        self._stream, self._failed = client.scheduler_comm, False

    @property
    def open(self) -> bool:
        return bool(self.client.status == "running" and self.client.scheduler is not None)

    @property
    def broken(self) -> bool:
        """Whether contact was ever lost. Dask may have reconnected, but without its futures."""
        return self._failed or not self.open or self.client.scheduler_comm is not self._stream

    def _closed(self) -> ClusterError:
        self._failed = True
        return ClusterError("The connection to the Dask scheduler is closed.")

    def wait(
        self,
        work: Coroutine[Any, Any, T],
        timeout: float | None = None,
        stop: threading.Event | None = None,
    ) -> T:
        """Run a coroutine on the client's loop. Without a timeout, wait while the client lives."""
        if not self.open:
            work.close()
            raise self._closed()
        if stop is not None and stop.is_set():  # A quick answer would never see the check below.
            work.close()
            raise JobCancelled("The job was cancelled.")
        pending = asyncio.run_coroutine_threadsafe(work, self.client.loop.asyncio_loop)
        waited = 0.0
        try:
            while not concurrent.futures.wait([pending], 0.1).done:
                waited += 0.1
                if stop is not None and stop.is_set():
                    raise JobCancelled("The job was cancelled.")
                if not self.open:
                    raise self._closed()
                if timeout is not None and waited > timeout:
                    self._failed = True
                    raise DeadlineExceeded(f"The Dask scheduler did not answer in {timeout:.0f} s.")
            return pending.result()
        except DeadlineExceeded:
            raise
        except (OSError, concurrent.futures.CancelledError) as error:
            raise self._closed() from error
        finally:
            pending.cancel()

    def call(self, message: ToScheduler[T]) -> T:
        """Send a message that the scheduler answers at once."""
        return self.wait(rpc.call(self.client.scheduler, message), _QUICK_SECONDS)

    def long_call(self, message: ToScheduler[T], stop: threading.Event | None = None) -> T:
        """Send a message whose answer takes as long as the work that it asks for."""
        return self.wait(rpc.call(self.client.scheduler, message), None, stop)
