"""The encoding that a Keras model was trained with, remembered for as long as the model lives."""

from __future__ import annotations

import weakref
from typing import Any

from dtf_lab.data.encoding.codecs.numbers import Fractions, Number
from dtf_lab.data.encoding.codecs.tensors import Tensor
from dtf_lab.data.encoding.spec import Encoding
from dtf_lab.data.sources.base import Source

_ARRAY_NAMES = {"x", "y", "w"}
_ENCODINGS: weakref.WeakKeyDictionary[Any, Encoding] = weakref.WeakKeyDictionary()


def _is_of_arrays(encoding: Encoding) -> bool:
    return all(field.nested for field in encoding.fields)


def _has_learnt(encoding: Encoding) -> bool:
    """Whether it scales or numbers any values, and so does more than fill gaps."""
    return not all(
        isinstance(one, Tensor | Fractions) or (type(one) is Number and one.scale is None)
        for one in encoding.columns
    )


def remember(model: Any, encoding: Encoding) -> None:
    """Arrays and datasets that reach the model as they are leave an earlier encoding in force."""
    if _has_learnt(encoding) or not _is_of_arrays(encoding):
        _ENCODINGS[model] = encoding


def encoding_of(model: Any) -> Encoding | None:
    """Return how the model's fits have turned raw columns into its inputs, if they did."""
    return _ENCODINGS.get(model)


def encoding_for(model: Any, source: Source) -> Encoding | None:
    """Return `encoding_of(model)`, unless it is a table's and these are arrays, or the reverse."""
    if (encoding := encoding_of(model)) is None or source.meta is None:
        return encoding
    if hasattr(source.meta, "columns"):
        return None if _is_of_arrays(encoding) else encoding
    scales_arrays = _has_learnt(encoding) and {*encoding.column_names} <= _ARRAY_NAMES
    return encoding if scales_arrays or _is_of_arrays(encoding) else None
