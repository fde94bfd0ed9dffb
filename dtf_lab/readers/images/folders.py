"""A folder of images as a table of their paths and, with a folder per class, their labels."""

from __future__ import annotations

import math
import posixpath
from collections import Counter

import dask.dataframe as dd
import numpy as np
import pandas as pd

from dtf_lab.common.errors import DataError, listing
from dtf_lab.readers.files import File, has_image_suffix

_FILES_IN_A_PARTITION = 512


def is_mostly_images(files: list[File]) -> bool:
    return 2 * sum(has_image_suffix(file.path) for file in files) > len(files)


def _labels(files: list[File]) -> list[str] | None:
    """As in Keras, an image's class is the first folder below the one that was named."""
    root = posixpath.commonpath({file.root for file in files}).rstrip("/")
    places = [file.path[len(root) + 1 :].split("/")[:-1] for file in files]
    if not any(places):
        return None
    if not all(places):
        raise DataError(
            f"{files[places.index([])]} lies beside the folders of the classes, so it has no "
            f"label. Move it, or read {root}/*/* to leave it out."
        )
    inner = Counter(second for _, second in {tuple(place[:2]) for place in places if place[1:]})
    if all(place[1:] for place in places) and min(inner.values()) > 1:
        tops = sorted({place[0] for place in places})
        raise DataError(
            f"The folders {listing(tops)} all hold {listing(sorted(inner))}, so it is unclear "
            f"which are the classes. Read one of them, such as {root}/{tops[0]}."
        )
    return [place[0] for place in places]


def read(found: list[File]) -> dd.DataFrame:
    if not (files := [file for file in found if has_image_suffix(file.path)]):
        raise DataError(f"No file beside {found[0]} is named as a JPEG, PNG, BMP, GIF or WebP is.")
    urls = [f.path if f.is_local else f.store.unstrip_protocol(f.path) for f in files]
    frame = pd.DataFrame({"path": urls} | ({"label": own} if (own := _labels(files)) else {}))
    # The files are dealt out in turn, so that every partition holds every class.
    count = math.ceil(len(frame) / _FILES_IN_A_PARTITION)
    dealt = np.argsort(np.arange(len(frame)) % count, kind="stable")
    return dd.from_pandas(frame.take(dealt).reset_index(drop=True), count)
