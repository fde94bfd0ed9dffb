"""Each program learns on the cluster what it learns under plain Keras, with one call changed."""

import keras
import numpy as np
import pytest

from tests.programs.catalogue import PROGRAMS

EPOCHS = 6


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_learns_as_under_keras(cluster, name):
    make, exact = PROGRAMS[name]
    keras.utils.set_random_seed(0)
    model, data, options = make()
    options |= {"epochs": EPOCHS, "shuffle": False, "verbose": 0}
    one, two = (cluster.fit(model, *data, workers=n, seed=0, **options) for n in (1, 2))
    plain = model.fit(*data, **options).history
    assert set(one.history) == set(two.history) == set(plain)
    if exact:
        for key, values in plain.items():
            np.testing.assert_allclose(one.history[key].dropna(), values, 0.02, 0.002)
        for ours, theirs in zip(one.model.weights, model.weights, strict=True):
            assert np.abs(ours.numpy() - theirs.numpy()).mean() < 0.01
    # Two workers make half as many updates.
    key = "loss" if "loss" in plain else "gap"
    early = plain[key][len(plain[key]) // 2 - 2]
    assert max(one.history[key].iloc[-1], two.history[key].iloc[-1]) < 1.1 * early
