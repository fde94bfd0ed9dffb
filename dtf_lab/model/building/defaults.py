"""Keras's global settings, carried from the caller to wherever its model is built."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras

from dtf_lab.common.process.context import setting
from dtf_lab.model.sharded_embedding import APART

_NAMES = ("floatx", "epsilon", "image_data_format", "dtype_policy")


@dataclass(frozen=True)
class KerasDefaults:
    values: dict[str, Any]
    tables_apart: bool | None = None

    @classmethod
    def current(cls) -> KerasDefaults:
        values = {name: getattr(keras.config, name)() for name in _NAMES}
        return cls(values | {"dtype_policy": values["dtype_policy"].name})

    @contextlib.contextmanager
    def in_force(self) -> Iterator[None]:
        before = KerasDefaults.current().values
        changed = [name for name in _NAMES if before[name] != self.values[name]]
        try:
            for name in changed:
                getattr(keras.config, f"set_{name}")(self.values[name])
            with setting(APART, self.tables_apart):
                yield
        finally:
            for name in changed:
                getattr(keras.config, f"set_{name}")(before[name])
