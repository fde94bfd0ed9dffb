"""Quantiles of a column that no process sees whole."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from datasketches import tdigest_double

from dtf_lab.data.encoding.columns import Array

_CENTROIDS = 400


@dataclass(frozen=True)
class Sketch:
    """A t-digest. Unlike KLL it draws no random numbers, so a resumed fit gets the same scaling."""

    stored: bytes

    @classmethod
    def of(cls, values: Array) -> Sketch:
        digest, wide = tdigest_double(_CENTROIDS), values.astype(np.float64)
        digest.update(wide[~np.isnan(wide)])
        return cls(digest.serialize())

    def __add__(self, other: Sketch) -> Sketch:
        digest = tdigest_double.deserialize(self.stored)
        digest.merge(tdigest_double.deserialize(other.stored))
        return Sketch(digest.serialize())

    def quantiles(self, shares: Any) -> Array:
        digest = tdigest_double.deserialize(self.stored)
        return np.maximum.accumulate([digest.get_quantile(float(share)) for share in shares])
