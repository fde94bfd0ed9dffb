"""The random numbers of a worker's steps."""

from __future__ import annotations

import random
from typing import Any

import numpy as np

from dtf_lab.networks import keras_internals, tensors
from dtf_lab.networks.inspecting import variables
from dtf_lab.networks.state import OF_EPOCH, State


class WorkerSeeds:
    """Gives each worker, epoch and layer its own numbers, all following from the fit's seed.

    The worker that `continues` the model's own seeds draws what Keras would.
    """

    def __init__(self, model: Any, seed: int, rank: int, continues: bool) -> None:
        self._seed, self._rank, self._name = seed, rank, f"{OF_EPOCH}draws/{rank}"
        kept = {*map(id, variables.seed_states(model).values())} if continues else ()
        every = (seeds.state for seeds in keras_internals.seed_generators(model))
        self._states = [state for state in every if id(state) not in kept]
        self._given = [int(tensors.current(state)[0]) for state in self._states]

    def begin_epoch(self, epoch: int) -> None:
        generator = np.random.default_rng([self._seed, self._rank, epoch])
        random.seed(int(generator.integers(2**31)))
        # Layers with equal seeds, as for an image and its mask, stay so.
        drawn: dict[int, Any] = {}
        for state, given in zip(self._states, self._given, strict=True):
            first = drawn.setdefault(given, generator.integers(2**31))
            state.assign(np.array([first, 0], state.dtype))

    def state(self) -> State:
        return {self._name: np.array([tensors.current(s)[1] for s in self._states], np.int64)}

    def restore(self, state: State) -> None:
        """Go on with the epoch's numbers, and do not draw its first ones again."""
        for own, count in zip(self._states, state.get(self._name, ()), strict=False):
            own.assign(np.array([tensors.current(own)[0], count], own.dtype))
