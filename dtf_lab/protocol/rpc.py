"""Calls between the client, the scheduler and the Dask workers, over Dask's own connections.

They inherit Dask's trust and its TLS. Arguments are typed records; the user's code and results stay
in parcels that only the client and the nodes open.
"""

from __future__ import annotations

import asyncio
import inspect
import pickle
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from distributed.protocol import Serialize, Serialized, decompress, to_serialize
from distributed.protocol.serialize import merge_and_deserialize

from dtf_lab.protocol.errors import ClusterError, DtfError

HANDLER = "dtf_call"
PLUGIN = "dtf"

_OWN_FRAME_BYTES = 256 * 1024

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


def exposed(method: F) -> F:
    method.exposed = True  # type: ignore[attr-defined]
    return method


def _dumps(value: Any) -> list[Any]:
    """A pickle, then its large arrays as frames of their own, which Dask sends without copying."""
    frames = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if buffer.raw().nbytes < _OWN_FRAME_BYTES:
            return True
        frames.append(to_serialize(np.frombuffer(buffer.raw(), np.uint8)))
        return False

    head = pickle.dumps(value, protocol=5, buffer_callback=stays_inside)
    return [head, *frames]


def _loads(message: Sequence[Any]) -> Any:
    def opened(frame: Any) -> Any:
        if isinstance(frame, Serialized):  # The scheduler leaves frames as they came.
            return merge_and_deserialize(frame.header, decompress(frame.header, frame.frames))
        return frame.data if isinstance(frame, Serialize) else frame

    return pickle.loads(message[0], buffers=map(opened, message[1:]))


def handler(*services: object) -> Callable[..., Awaitable[list[Any]]]:
    """A Dask handler for the services' exposed methods."""
    methods = {
        name: getattr(service, name)
        for service in services
        for name, member in inspect.getmembers(type(service))
        if getattr(member, "exposed", False)
    }

    async def handle(request: Sequence[Any]) -> list[Any]:
        method, args = _loads(request)
        try:
            result = methods[method](*args)
            answer = True, await result if inspect.isawaitable(result) else result
        except DtfError as error:
            # Returned, not raised: Dask would log an expected error as a crash.
            answer = False, type(error)(str(error))
        return _dumps(answer)

    return handle


async def call(remote: Any, method: str, *args: Any) -> Any:
    answer = await getattr(remote, HANDLER)(request=_dumps((method, args)))
    if answer is None:  # Dask's answer when it has no such handler.
        raise ClusterError("No TensorFlow cluster is running there.")
    succeeded, value = _loads(answer)
    if not succeeded:
        raise value
    return value


async def all_or_first_error(calls: list[Awaitable[T]]) -> list[T]:
    """Like `asyncio.gather`, but a failure cancels the other calls."""
    tasks = [asyncio.ensure_future(one) for one in calls]
    try:
        return list(await asyncio.gather(*tasks))
    finally:
        for task in tasks:
            task.cancel()
