"""Read a table's rows from wherever its segments are."""

from __future__ import annotations

import contextlib
import functools
import weakref
from typing import Any, Protocol

import numpy as np
import psutil
from distributed.comm.addressing import get_address_host
from numpy.typing import NDArray

from dtf_lab.common.errors import ClusterError, DtfError
from dtf_lab.data.encoding.spec import Arrays
from dtf_lab.data.store.messages import OwnPieces, ReadRows
from dtf_lab.data.store.pieces import Piece
from dtf_lab.data.tables import table as tables
from dtf_lab.data.tables.files import SegmentFile
from dtf_lab.data.tables.messages import Found, LookUp
from dtf_lab.data.tables.table import SEGMENT_BYTES, Segment, Table
from dtf_lab.protocol.messages import T, ToAgent


class Route(Protocol):
    """This process's way to a cluster."""

    def ask_holder(self, dask_worker: str, message: ToAgent[T]) -> T | None: ...


# By cluster. A layer is called with no word of any, so it cannot be handed one. A node's is "".
ROUTES: weakref.WeakValueDictionary[str, Route] = weakref.WeakValueDictionary()


@functools.cache
def _is_here(dask_worker: str) -> bool:
    host = get_address_host(dask_worker)
    return any(host == one.address for own in psutil.net_if_addrs().values() for one in own)


class TableReader:
    def __init__(self, table: Table) -> None:
        self.table = table
        self._pieces: dict[str, Piece | None] = {}
        self._files: dict[str, SegmentFile] = {}
        self._mute: set[str] = set()

    @property
    def route(self) -> Route | None:
        return ROUTES.get(self.table.cluster) or ROUTES.get("")

    def ask(self, holder: str, message: ToAgent[T]) -> T | None:
        answer = None
        if holder not in self._mute and (route := self.route):
            with contextlib.suppress(DtfError):
                answer = route.ask_holder(holder, message)
            if answer is None:
                self._mute.add(holder)
        return answer

    def _near(self, segment: Segment) -> Arrays | None:
        """Without a copy, if it lies on this host. The mapping ends with the arrays."""
        if segment.arrays is None and segment.name not in self._pieces:
            order = OwnPieces(segment.dataset, [segment.span])
            answers = (self.ask(holder, order) for holder in filter(_is_here, segment.holders))
            self._pieces[segment.name] = next((found[0] for found in answers if found), None)
        if (piece := self._pieces.get(segment.name)) and (content := piece.file.mapped()):
            return piece.block(content, 0, segment.rows).arrays
        return segment.arrays

    def _filed(self, segment: Segment) -> Arrays:
        if not segment.folder:
            self._mute.clear()
            raise ClusterError(
                "Rows of a sharded table are gone: their cluster has stopped, it has lost both of "
                "their copies, or their fit has moved on. Save such a model before you stop its "
                "cluster, and train it with a checkpoint_dir."
            )
        if segment.name not in self._files:
            self._files[segment.name] = SegmentFile(segment)
        return self._files[segment.name].arrays()

    def whole(self, segment: Segment) -> Arrays:
        if arrays := self._near(segment):
            return arrays
        for holder in segment.holders:
            if block := (self.ask(holder, ReadRows(segment.dataset, [segment.span])) or [None])[0]:
                return block.arrays
        arrays = self._filed(segment)
        del self._files[segment.name]
        return arrays

    def take(self, wanted: NDArray[Any]) -> NDArray[np.float32]:
        ids, places = np.unique(wanted.reshape(-1), return_inverse=True)
        segments = [
            one
            for one in self.table.segments
            if np.searchsorted(ids, one.low) < np.searchsorted(ids, one.high, "right")
        ]
        found: dict[str, Found] = {}
        for one in segments:
            if arrays := self._near(one):
                found[one.name] = tables.look_up(arrays, ids)
        for holder in dict.fromkeys(holder for one in segments for holder in one.holders):
            if asked := [s for s in segments if s.name not in found and holder in s.holders]:
                answers = zip(asked, self.ask(holder, LookUp(asked, ids)) or (), strict=False)
                found |= {one.name: answer for one, answer in answers if answer}
        rows = self.table.first_rows(ids)
        for one in segments:
            own, values = found.get(one.name) or tables.look_up(self._filed(one), ids)
            rows[own] = values
        return rows[places].reshape(*wanted.shape, self.table.width)

    def all_rows(self) -> NDArray[np.float32]:
        table = self.table
        rows = np.empty((table.rows, table.width), np.float32)
        step = SEGMENT_BYTES // 4 // table.width
        for start in range(0, table.rows, step):
            rows[start : start + step] = table.first_rows(
                np.arange(start, min(start + step, table.rows))
            )
        for arrays in map(self.whole, table.segments):
            rows[arrays["ids"]] = arrays["values"]
        return rows
