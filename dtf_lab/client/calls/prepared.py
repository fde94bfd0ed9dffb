"""Rows that stay on the cluster, as `Cluster.prepare` returns them."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from dask.utils import format_bytes

from dtf_lab.client.jobs.job import Job
from dtf_lab.client.jobs.progress import Progress
from dtf_lab.client.models.trained import TrainedModel
from dtf_lab.common import pickling
from dtf_lab.common.errors import ArgumentError, ClusterError, suggestion
from dtf_lab.common.logs import best_effort
from dtf_lab.data.encoding.codecs.numbers import Number
from dtf_lab.data.encoding.spec import OWN_INPUTS, Encoding
from dtf_lab.data.feed.prepared import PreparedRows
from dtf_lab.data.feed.splits import Holdout
from dtf_lab.data.options import DataNeeds, FeedOptions, names_in
from dtf_lab.data.predictions import transform_for
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.kinds import as_source
from dtf_lab.data.store.messages import GetPrepared, ListPrepared, ReleasePrepared
from dtf_lab.driver import preparing
from dtf_lab.driver.link import Link
from dtf_lab.driver.remote import RemoteJob
from dtf_lab.models.base import DataFacts, Model, TrainingTables
from dtf_lab.models.user import UserModel
from dtf_lab.plan.options import OF_EACH_FIT
from dtf_lab.protocol.records import NodeRequest
from dtf_lab.protocol.to_scheduler import Status


class Prepared:
    """Encoded rows on the cluster's hosts, for `fit`, `search`, `evaluate` and `explain`."""

    def __init__(self, link: Link, rows: PreparedRows) -> None:
        self._link, self._rows = link, rows

    @property
    def name(self) -> str:
        return self._rows.name

    def __repr__(self) -> str:
        infos = self._rows.kept.infos.values()
        rows, nbytes = sum(info.rows for info in infos), sum(info.nbytes for info in infos)
        return f"<Prepared {self.name!r}: {rows:,} rows, {format_bytes(nbytes)}>"

    def release(self) -> None:
        """Free their memory and disk, once the jobs that read them have ended."""
        with best_effort("release prepared rows", ClusterError):
            self._link.call(ReleasePrepared(self._rows.kept.id))


class PreparedByName(Mapping[str, Prepared]):
    def __init__(self, link: Link) -> None:
        self._link, self._datasets = link, link.call(ListPrepared(link.cluster))

    def __len__(self) -> int:
        return len(self._datasets)

    def __iter__(self) -> Iterator[str]:
        return iter(self._datasets)

    def __repr__(self) -> str:
        return f"<Prepared rows: {', '.join(map(repr, self)) or 'none'}>"

    def __getitem__(self, name: str) -> Prepared:
        dataset = self._datasets.get(name, "")
        if rows := self._link.prepared.get(dataset):
            return Prepared(self._link, rows)
        if (pickled := self._link.long_call(GetPrepared(dataset))) is None:
            raise KeyError(f"There are no prepared rows named {name!r}.{suggestion(name, self)}")
        return Prepared(self._link, pickling.unpack(pickled))


def prepare(link: Link, data: Any, name: Any, model: Any, given: Mapping[str, Any]) -> Prepared:
    for option in given.keys() & OF_EACH_FIT:
        raise ArgumentError(f"prepare has no {option}. Give it to each fit.")
    encoding, kind = None, model if isinstance(model, Model) else UserModel(DataNeeds())
    if isinstance(model, TrainedModel):
        encoding, kind = model._encoding, model._plan.model
    source, options, taken = as_source(data), FeedOptions.parse(given), PreparedByName(link)
    source = kind.prepare(TrainingTables(source, None, options, Holdout(any_later=True))).training
    options = kind.feed_options(options)
    if name is None:
        name = next(n for i in itertools.count(1) if (n := f"rows-{i}") not in list(taken))
    if not (isinstance(name, str) and 0 < len(name) <= 200):
        raise ArgumentError(f"name must be text of 1 to 200 characters, not {name!r:.80}.")
    if encoding:
        require_same_columns(options, encoding)
    elif model is not None and (features := text_input(model, source, options)):
        options = replace(options, features=features)
    needs = DataNeeds() if encoding else kind.facts(DataFacts()).needs
    remote = RemoteJob(link, NodeRequest("prepare"))
    work = partial(preparing.prepare, remote, name, source, options, needs, encoding)
    with Progress(lambda: link.call(Status()), remote.attempt.job, True) as bar:
        rows = Job("prepare", work, remote.stop)._block(bar.update)
    link.prepared[rows.kept.id] = rows
    return Prepared(link, rows)


def source_of(link: Link, data: Any) -> Source:
    if not isinstance(data, Prepared):
        return as_source(data)
    if data._rows.kept.id not in link.call(ListPrepared(link.cluster)).values():
        raise ArgumentError(
            f"The prepared rows {data.name!r} have been released, or their cluster has stopped. "
            "Prepare them again."
        )
    return data._rows


def source_for(link: Link, data: Any, trained: Encoding, transform: Any, call: str) -> Source:
    require_transform(source := source_of(link, data), trained, transform, call)
    return source


def require_transform(source: Source, trained: Encoding, transform: Any, call: str) -> None:
    """Rows for a trained model must go through its transform, or need none."""
    if not isinstance(source, PreparedRows) or source.options.transform is None:
        transform_for(trained, transform, call)


def text_input(model: Any, source: Source, options: FeedOptions) -> dict[str, Any] | None:
    """Return the `features` that give a model with a tokenizer its one column of text as it is."""
    meta: Any = source.meta if options.transform is None else None
    if not hasattr(meta, "columns") or isinstance(options.features, dict) or options.kinds:
        return None
    targets = names_in(options.label) + names_in(options.weight)
    names = names_in(options.features) or [name for name in meta if name not in targets]
    if len(names) != 1 or names[0] not in meta or meta[names[0]].dtype.kind not in "OU":
        return None
    from dtf_lab.networks import hub

    return {str(names[0]): names[0]} if hub.takes_text(model) else None


def require_same_columns(options: FeedOptions, encoding: Encoding) -> None:
    """Refuse options that would change the encoding which a trained model brings."""

    def columns(role: Any) -> list[Any]:
        return [column.name for field in encoding.role(role) for column in field.columns]

    for option, role in {"features": "x", "label": "y", "weight": "w"}.items():
        names, trained = names_in(getattr(options, option)), columns(role)
        # These have inputs of their own, whatever their place.
        ids = [field.columns[0].name for field in encoding.fields if field.form in OWN_INPUTS]
        if names and [n for n in names if n not in ids] != [n for n in trained if n not in ids]:
            raise ArgumentError(f"The model was trained with {option}={trained}, not {names}.")
    every = encoding.columns
    for name, option in options.kinds.items():
        if not any(column.name == name and option == column.OPTION for column in every):
            raise ArgumentError(f"The model was trained without {name!r} in {option}.")
    for column in every:
        size = column.shape[:2] if column.FORM == "image" else column.size
        if options.size_of(column.name) not in (None, size):
            raise ArgumentError(f"The model was trained with the size {size} for {column.name!r}.")
        if column.padded and options.length_of(column.name) not in (None, column.shape[0]):
            raise ArgumentError(
                f"The model was trained with max_length={column.shape[0]} for {column.name!r}."
            )
    for option in ("window", "window_by"):
        if getattr(options, option) not in (None, used := getattr(encoding, option)):
            raise ArgumentError(f"The model was trained with {option}={used!r}.")
    if options.normalize and not any(isinstance(c, Number) and c.scale for c in every):
        raise ArgumentError(f"The model was trained without normalize={options.normalize!r}.")
