"""Frozen weights, which a state need not hold."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

# In a state, this stands for frozen weights that the model has as soon as it is built.
AS_BUILT: NDArray[Any] = np.empty(0)


def is_as_built(value: NDArray[Any]) -> bool:
    return value.shape == (0,)


def assign(variables: Mapping[str, Any], state: Mapping[str, NDArray[Any]]) -> None:
    for name, variable in variables.items():
        if not is_as_built(value := state[name]):
            variable.assign(value)
