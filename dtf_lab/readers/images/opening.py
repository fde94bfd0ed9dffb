"""Open images, from their bytes or their paths, as a viewer would show them."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dtf_lab.common.errors import DataError
from dtf_lab.common.files import storage
from dtf_lab.common.options import settings

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP")
_MARKS = re.compile(rb"\xff\xd8\xff|\x89PNG\r\n|GIF8[79]a|RIFF....WEBP|BM....\0\0\0\0", re.S)
# The `storage_options` that `read` was given, by the URL of the folder. No model stores them.
_ACCESS: dict[str, Mapping[str, Any]] = {}


def is_encoded_image(value: object) -> bool:
    return isinstance(value, bytes) and bool(_MARKS.match(value))


def note_access(folder: str, options: Mapping[str, Any]) -> None:
    _ACCESS[folder] = dict(options)


@dataclass(frozen=True)
class Opening:
    """The caller's settings and keys, which go to wherever its images are opened."""

    most_pixels: int
    skips: bool
    access: dict[str, Mapping[str, Any]] = field(repr=False)

    @classmethod
    def current(cls) -> Opening:
        most = settings.count("images.max-pixels", 1)
        return cls(most, settings.flag("images.skip-unreadable"), dict(_ACCESS))

    def _content(self, value: Any) -> bytes:
        if isinstance(value, bytes):
            return value
        if not isinstance(value, str | os.PathLike):
            raise ValueError("it is missing")
        if "://" not in (url := os.fspath(value)):
            with open(url, "rb") as file:
                return file.read()
        folder = max(filter(url.startswith, self.access), key=len, default="")
        store, path = storage.filesystem(url, self.access.get(folder))
        try:
            return store.cat_file(path)
        except FileNotFoundError:
            raise
        except Exception as error:  # The store has failed, and no image should be skipped for that.
            raise DataError(f"Cannot read {storage.redacted(url)}: {error!r}") from error

    def pixels(self, value: Any, height: int, width: int) -> NDArray[np.uint8] | str:
        """RGB values in that size, or else what is wrong with the image."""
        from PIL import Image, ImageOps

        try:
            image: Any = Image.open(io.BytesIO(self._content(value)), formats=_FORMATS)
            if image.width * image.height > self.most_pixels:
                raise Image.DecompressionBombError
            ImageOps.exif_transpose(image, in_place=True)
            if image.mode.startswith("I"):
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert("RGBA") if image.mode == "P" else image
            return np.asarray(
                image.convert("RGB").resize((width, height), Image.Resampling.BILINEAR)
            )
        except DataError:
            raise
        except Image.DecompressionBombError:
            return f"it has more than {self.most_pixels:,} pixels (dtf.images.max-pixels)"
        except FileNotFoundError:
            return "there is no such file"
        except Image.UnidentifiedImageError:
            return "it is no JPEG, PNG, BMP, GIF or WebP"
        except (OSError, ValueError, SyntaxError, EOFError) as error:
            return str(error)
