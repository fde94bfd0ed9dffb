"""An encoding as TensorFlow ops: from one tensor per raw column to the model's inputs."""

from __future__ import annotations

import keyword
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from dtf_lab.data import calendar
from dtf_lab.data.encoding import Column, Encoding, Field
from dtf_lab.data.ids import FIRST, PADDING, UNSEEN
from dtf_lab.protocol.logs import caution

_SECONDS_IN_A_DAY = 86400
_NO_ID = np.iinfo(np.int64).min


def _vocabulary_type(values: Sequence[Any]) -> str:
    if not values or any(isinstance(value, str) for value in values):
        return "string"
    return "int64" if any(abs(value) >= 2**53 for value in values) else "float64"


def class_values(values: Sequence[Any]) -> Any:
    if any(isinstance(value, str) for value in values):
        return tf.constant([str(value) for value in values])
    return tf.constant(np.array(values))


def _input_names(columns: Sequence[str]) -> dict[str, str]:
    """A SavedModel's inputs are named as Python's parameters are, and ignore letter case."""
    names: dict[str, str] = {}
    taken = set()
    for column in dict.fromkeys(columns):
        name = re.sub(r"[^A-Za-z0-9_]", "_", column)
        name = name if name[:1].isalpha() else f"x{name}"
        while name.lower() in taken or keyword.iskeyword(name):
            name += "_"
        names[column] = name
        taken.add(name.lower())
    if renamed := [f"{old!r} is {new!r}" for old, new in names.items() if old != new]:
        caution(f"TensorFlow restricts the names of inputs. In the export, {', '.join(renamed)}.")
    return names


def _fitted(tensor: Any, length: int, padding: Any) -> Any:
    """Cut or pad the last axis."""
    lacking = tf.maximum(length - tf.shape(tensor)[-1], 0)
    edges = [[0, 0]] * (tensor.shape.rank - 1) + [[0, lacking]]
    whole = tf.pad(tensor[..., :length], edges, constant_values=tf.constant(padding, tensor.dtype))
    return tf.ensure_shape(whole, [*tensor.shape[:-1], length])


def _one_hot(column: Column, raw: Any) -> Any:
    text = raw.dtype == tf.string
    values = [str(value) for value in column.vocabulary] if text else column.vocabulary
    known = tf.equal(
        raw[..., None], tf.constant(np.array(values, raw.dtype.as_numpy_dtype), raw.dtype)
    )
    other = ~tf.reduce_any(known, axis=-1, keepdims=True)
    return tf.cast(tf.concat([known, other], axis=-1), tf.float32)


def _numbers(column: Column, raw: Any) -> Any:
    if raw.dtype == tf.int64:
        return _fitted(raw, column.shape[0], 0) if column.padded else raw
    values = raw / _SECONDS_IN_A_DAY if column.kind == "date" else raw
    values = _fitted(values, column.shape[0], np.nan) if column.padded else values
    gaps, scaled = tf.math.is_nan(values), values
    if column.mean is not None and not column.padded:
        scaled = tf.where(gaps, np.float64(column.mean), values)
    if column.scale is not None:
        scaled = (scaled - np.float64(column.mean)) / np.float64(column.scale)
    zero = tf.zeros_like(values)
    if column.padded:
        scaled = tf.where(gaps, zero, scaled)
    if column.calendar:
        parts = [tf.where(gaps, zero, part) for part in calendar.parts(values, tf.math)]
        scaled = tf.stack([scaled, *parts], axis=-1)
    return tf.cast(scaled, tf.float32)


class RawInputs(tf.Module):
    def __init__(self, encoding: Encoding) -> None:
        super().__init__()
        inputs = encoding.only("x")
        # In a closure, since a Module would take the records apart in search of variables.
        self._encoding = lambda: inputs
        self.tables = {}
        for name, vocabulary in encoding.vocabularies.items():
            keys = vocabulary.values.to_numpy(zero_copy_only=False)
            numbers = np.arange(FIRST, FIRST + len(keys), dtype=np.int64)
            pairs = tf.lookup.KeyValueTensorInitializer(keys, numbers)
            self.tables[str(name)] = tf.lookup.StaticHashTable(pairs, UNSEEN)

    def specs(self) -> dict[str, Any]:
        encoding = self._encoding()
        specs: dict[str, Any] = {}
        legal = _input_names([str(c.name) for field in encoding.fields for c in field.columns])
        rows = (None, encoding.window) if encoding.window else (None,)
        for field in encoding.fields:
            for column in field.columns:
                name = str(column.name)
                if field.form == "ids":
                    dtype = self.tables[name].key_dtype
                elif column.kind == "text":
                    dtype = _vocabulary_type(column.vocabulary)
                else:
                    dtype = "int64" if field.dtype == "int64" else "float64"
                shape = (*rows, *((None,) if column.padded else column.shape))
                specs.setdefault(name, tf.TensorSpec(shape, dtype, legal[name]))
        return specs

    def _ids(self, column: Column, raw: Any) -> Any:
        table = self.tables[str(column.name)]
        if not column.shape:
            return table.lookup(raw)
        text = raw.dtype == tf.string
        raw = _fitted(raw, column.shape[0], "" if text else _NO_ID)
        codes = table.lookup(raw)
        padding = tf.equal(raw, "") if text else tf.equal(raw, _NO_ID) | tf.equal(raw, -1)
        return tf.where(padding & tf.equal(codes, UNSEEN), tf.constant(PADDING, tf.int64), codes)

    def _field(self, field: Field, raw: Mapping[str, Any]) -> Any:
        first = field.columns[0]
        if field.form == "ids":
            return self._ids(first, raw[str(first.name)])
        if field.form == "lone":
            given = raw[str(first.name)]
            return (
                given
                if first.kind == "text"
                else _numbers(
                    first, tf.cast(given, "int64" if field.dtype == "int64" else "float64")
                )
            )
        shape = self._encoding().row_shape(field)
        lead, parts = shape[: len(shape) - len(field.shape)], []
        for column in field.columns:
            given = raw[str(column.name)]
            text = column.kind == "text"
            part = _one_hot(column, given) if text else _numbers(column, tf.cast(given, tf.float64))
            parts.append(tf.reshape(part, (-1, *lead, column.width)))
        return tf.reshape(tf.concat(parts, axis=-1), (-1, *shape))

    def encode(self, raw: Mapping[str, Any]) -> list[Any]:
        return [self._field(field, raw) for field in self._encoding().fields]
