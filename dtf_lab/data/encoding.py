"""How columns map to tensors. An encoding is fixed before any row is fed, and saved as JSON."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from dtf_lab.data.options import Name

Role = Literal["x", "y", "w"]
Form = Literal["matrix", "lone", "classes"]
Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Column:
    """`mean` fills gaps and is None until known. `scale` is set when normalising."""

    name: Name
    kind: str
    shape: tuple[int, ...] = ()
    vocabulary: tuple[Any, ...] = ()
    mean: Any = None
    scale: Any = None

    @property
    def width(self) -> int:
        """Places in a matrix. Text has one more than its vocabulary, for gaps and unseen values."""
        return len(self.vocabulary) + 1 if self.kind == "text" else math.prod(self.shape)


@dataclass(frozen=True)
class Field:
    """One tensor of a batch: a float32 matrix, a lone column of its own type, or class numbers."""

    role: Role
    name: str | None
    form: Form
    columns: tuple[Column, ...]

    @property
    def key(self) -> str:
        return self.role if self.name is None else f"{self.role}/{self.name}"

    @property
    def codes_key(self) -> str:
        return f"codes/{self.key}"

    @property
    def dtype(self) -> str:
        if self.form == "matrix":
            return "float32"
        if self.form == "classes":
            return "int64"
        return {"int": "int64", "text": "string"}.get(self.columns[0].kind, "float32")

    @property
    def shape(self) -> tuple[int, ...]:
        first = self.columns[0]
        if self.form != "matrix" or (len(self.columns) == 1 and first.shape):
            return first.shape
        return (sum(column.width for column in self.columns),)

    def expand(self, arrays: Arrays) -> NDArray[Any]:
        """Turn stored rows into this tensor. Text is stored as codes until here, to save memory."""
        stored = arrays[self.key]
        if self.form != "matrix":
            return stored
        if self.codes_key not in arrays:
            return stored.reshape(stored.shape[:-1] + self.shape)
        lead = stored.shape[:-1]
        rows = math.prod(lead)
        numbers = stored.reshape(rows, stored.shape[-1])
        codes = arrays[self.codes_key]
        texts = iter(codes.reshape(rows, codes.shape[-1]).T)
        matrix = np.zeros((rows, *self.shape), dtype=np.float32)
        place = taken = 0
        for column in self.columns:
            if column.kind == "text":
                matrix[np.arange(rows), place + next(texts)] = 1
            else:
                matrix[:, place : place + column.width] = numbers[:, taken : taken + column.width]
                taken += column.width
            place += column.width
        return matrix.reshape(lead + self.shape)


@dataclass(frozen=True)
class Encoding:
    fields: tuple[Field, ...]
    window: int | None = None

    @property
    def column_names(self) -> list[Name]:
        return list(dict.fromkeys(c.name for field in self.fields for c in field.columns))

    @property
    def classes(self) -> list[Any] | dict[str, list[Any]] | None:
        found = {f.name: list(f.columns[0].vocabulary) for f in self.fields if f.form == "classes"}
        if None in found:
            return found[None]
        return {str(name): classes for name, classes in found.items()} or None

    def role(self, role: Role) -> list[Field]:
        return [field for field in self.fields if field.role == role]

    def only(self, *roles: Role) -> Encoding:
        return replace(self, fields=tuple(f for f in self.fields if f.role in roles))

    def row_shape(self, field: Field) -> tuple[int, ...]:
        return (self.window, *field.shape) if self.window and field.role == "x" else field.shape

    @property
    def row_bytes(self) -> int:
        """About what one row takes in a batch."""
        return sum(4 * math.prod(self.row_shape(field)) for field in self.fields)

    def pack(self, tensors: list[Any]) -> Any:
        """Arrange one value per field as `x`, `(x, y)` or `(x, y, w)`."""
        roles: dict[str, Any] = {}
        for field, tensor in zip(self.fields, tensors, strict=True):
            if field.name is None:
                roles[field.role] = tensor
            else:
                roles.setdefault(field.role, {})[field.name] = tensor
        return tuple(roles.values()) if len(roles) > 1 else roles["x"]

    def map_columns(self, change: Callable[[Field, Column], Column]) -> Encoding:
        fields = [replace(f, columns=tuple(change(f, c) for c in f.columns)) for f in self.fields]
        return replace(self, fields=tuple(fields))

    def with_means(self, means: Mapping[Name, Any]) -> Encoding:
        """Give a mean to each feature that has none yet."""

        def fill(field: Field, column: Column) -> Column:
            if field.role == "x" and column.mean is None and column.name in means:
                return replace(column, mean=np.asarray(means[column.name]).tolist())
            return column

        return self.map_columns(fill)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Encoding:
        def column(c: Mapping[str, Any]) -> Column:
            return Column(**{**c, "shape": tuple(c["shape"]), "vocabulary": tuple(c["vocabulary"])})

        fields = [
            Field(f["role"], f["name"], f["form"], tuple(map(column, f["columns"])))
            for f in stored["fields"]
        ]
        return cls(tuple(fields), stored["window"])
