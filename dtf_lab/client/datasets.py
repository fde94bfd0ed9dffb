"""Feeds as `tf.data.Dataset`s in the caller's own process."""

from __future__ import annotations

import contextlib
import itertools
import threading
import uuid
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, Unpack

from dtf_lab.common.errors import DtfError
from dtf_lab.common.logs import tolerating
from dtf_lab.common.quiet import import_tensorflow
from dtf_lab.common.settings import size
from dtf_lab.common.signatures import spelled_out
from dtf_lab.dask_worker.transfer import RowFetcher
from dtf_lab.data.feed.blocks import Cursor, Mixture, Tensors, chunks
from dtf_lab.data.feed.messages import Attach, Detach
from dtf_lab.data.feed.pipeline import Group, Pipeline
from dtf_lab.data.feed.streams import Stream
from dtf_lab.data.feed.survey import Survey
from dtf_lab.data.options import FeedKeywords, FeedOptions
from dtf_lab.data.sources import engines
from dtf_lab.data.sources.base import Source
from dtf_lab.data.sources.collections import MemorySource, as_source
from dtf_lab.driver.link import Link, current_client

if TYPE_CHECKING:
    import tensorflow as tf

Reader = Callable[[int], Tensors | None]


def _engine(source: Source) -> engines.Engine:
    client = current_client()
    if client and not client.asynchronous and not isinstance(source, MemorySource):
        return engines.DaskEngine(client)
    return engines.LocalEngine()


def _mixtures(pipeline: Pipeline, epoch: int) -> Iterator[Mixture]:
    waiting = deque(enumerate(pipeline.plan(epoch)))
    running: deque[Group] = deque()

    def start_more(limit: int) -> None:
        while waiting and len(running) < limit:
            running.append(pipeline.start(epoch, *waiting.popleft()))

    while waiting or running:
        start_more(pipeline.lookahead - 1)
        group, _ = pipeline.finish(running.popleft())
        start_more(pipeline.lookahead - 1)
        blocks = [engines.wait(future, pipeline.stop).block for future in group.blocks]
        mixture = Mixture(blocks, pipeline.mix_seed(epoch, group.number, 0))
        del group, blocks
        yield mixture
        del mixture


@spelled_out(FeedOptions)
def to_dataset(data: Any, **feed_options: Unpack[FeedKeywords]) -> tf.data.Dataset:
    """Stream `data` into this process as a `tf.data.Dataset` of batches.

    Partitions are computed as they are needed, on the current Dask client if there is one and
    otherwise on threads. Each iteration covers `epochs` passes and is shuffled afresh.

    Args:
        data: A Dask, pandas or Spark DataFrame, arrays, a path, or a list of those.
    """
    import_tensorflow()
    from dtf_lab.model import tensors

    options = FeedOptions.parse(feed_options)
    source = as_source(data)
    engine = _engine(source)
    survey = Survey(source, options, engine)
    pipeline = Pipeline(survey, threading.Event())
    epochs = itertools.count()

    @contextlib.contextmanager
    def reader() -> Iterator[Reader]:
        def runs() -> Iterator[Tensors]:
            for epoch in itertools.islice(epochs, options.epochs):
                yield from chunks(_mixtures(pipeline, epoch), pipeline.encoding, options.batch_size)

        # Closing the generator drops its futures, which is what stops the work upstream.
        try:
            with contextlib.closing(runs()) as own:  # type: ignore[type-var]
                yield Cursor(own).read
        finally:
            survey.probed.clear()  # TensorFlow 2.20 never lets go of a dataset's generator.

    weakref.finalize(pipeline, _close, pipeline.source, engine)
    pipeline.prepare(size("feed.queue-bytes") // 2)
    return tensors.dataset(reader, pipeline.encoding, options.batch_size)


def _close(source: Source, engine: engines.Engine) -> None:
    def close() -> None:
        source.close()
        engine.close()

    # Garbage may be collected on the Dask client's own thread, which must not wait for itself.
    with contextlib.suppress(RuntimeError):  # Python is shutting down.
        threading.Thread(target=close, daemon=True).start()


def shared_dataset(link: Link, name: str, timeout: float | None) -> Any:
    """This process as one more consumer of a named feed."""
    from dtf_lab.model import tensors

    client = link.client
    fetcher = RowFetcher(client.scheduler, client.rpc)
    consumer = f"{client.id}/{uuid.uuid4().hex}"
    layout = link.long_call(Attach(name, consumer, timeout))

    def detach() -> None:
        with tolerating("leave a feed", DtfError):
            link.call(Detach(consumer))

    @contextlib.contextmanager
    def reader() -> Iterator[Reader]:
        stream = Stream(
            layout, lambda hungry: link.wait(fetcher.take(layout.feed, consumer, hungry))
        )
        try:
            yield Cursor(stream.all_epochs()).read
        finally:
            stream.close()
            detach()

    return tensors.dataset(reader, layout.encoding, layout.batch_size)
