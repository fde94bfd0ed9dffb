"""Calls between the client, the scheduler and the Dask workers, over Dask's own connections.

They inherit Dask's trust and its TLS. Arguments are typed records; the user's code and results stay
in parcels that only the client and the nodes open.
"""

from __future__ import annotations

import asyncio
import inspect
import pickle
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from dtf_lab.errors import ClusterError, DtfError

HANDLER = "dtf_call"
PLUGIN = "dtf"

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


def exposed(method: F) -> F:
    method.exposed = True  # type: ignore[attr-defined]
    return method


def handler(*services: object) -> Callable[..., Awaitable[bytes]]:
    """A Dask handler for the services' exposed methods."""
    methods = {
        name: getattr(service, name)
        for service in services
        for name, member in inspect.getmembers(type(service))
        if getattr(member, "exposed", False)
    }

    async def handle(request: bytes) -> bytes:
        method, args = pickle.loads(request)
        try:
            result = methods[method](*args)
            answer = True, await result if inspect.isawaitable(result) else result
        except DtfError as error:
            # Returned, not raised: Dask would log an expected error as a crash.
            answer = False, type(error)(str(error))
        return pickle.dumps(answer, protocol=5)

    return handle


async def call(remote: Any, method: str, *args: Any) -> Any:
    request = pickle.dumps((method, args), protocol=5)
    answer = await getattr(remote, HANDLER)(request=request)
    if answer is None:  # Dask's answer when it has no such handler.
        raise ClusterError("No TensorFlow cluster is running there.")
    succeeded, value = pickle.loads(answer)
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
