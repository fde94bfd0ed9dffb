"""Options that several functions share, written once and shown in each signature.

A dataclass holds an option's default and description, and a TypedDict tells type checkers of it.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import field, fields
from typing import Any, TypeVar

from dtf_lab.common.errors import ArgumentError, listing, suggestion

F = TypeVar("F", bound=Callable[..., Any])


def option(default: Any, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


def require_known(given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            hint = suggestion(name, known) or f" The options are {listing(known, 40)}."
            raise ArgumentError(f"Unknown option {name!r}.{hint}")


def by_name(
    call: str, order: Sequence[str], in_order: Sequence[Any], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Join options given by position to those given by name. The rest stay left out."""
    if len(in_order) > len(order):
        raise TypeError(f"{call}() takes no positional argument after {order[-1]!r}")
    named = dict(zip(order, in_order, strict=False))
    for name in named.keys() & given.keys():
        raise TypeError(f"{call}() got multiple values for argument {name!r}")
    return {**named, **given}


def spelled_out(
    *records: Any,
    only: Collection[str] = (),
    but: Collection[str] = (),
    order: Sequence[str] = (),
    **defaults: Any,
) -> Callable[[F], F]:
    """Put the records' options in place of `**options`, for `help` and Shift-Tab.

    Those in `order` stand in place of `*in_order`.
    """
    every = {one.name: one for record in records for one in fields(record) if one.metadata}
    options = [one for name, one in every.items() if name in (only or every) and name not in but]

    def spell(function: F) -> F:
        signature = inspect.signature(function)
        named = [
            p
            for p in signature.parameters.values()
            if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
        ]
        kind = inspect.Parameter.KEYWORD_ONLY
        named += [
            inspect.Parameter(
                o.name, kind, default=defaults.get(o.name, o.default), annotation=o.type
            )
            for o in options
        ]
        last = {p.name: p for p in named if p.kind is kind}
        placed = [
            last.pop(name).replace(kind=inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in order
        ]
        named = [*(p for p in named if p.kind is not kind), *placed, *last.values()]
        vars(function)["__signature__"] = signature.replace(parameters=named)
        lines = [f"    {one.name}: {one.metadata['meaning']}" for one in options]
        function.__doc__ = "\n".join([inspect.cleandoc(function.__doc__ or ""), *lines])
        return function

    return spell
