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

    def fitted(fit, **more):
        keras.utils.set_random_seed(0)
        model, data, options = make()
        fit(model, *data, **options, **more, epochs=EPOCHS, shuffle=False, verbose=0)
        return model

    plain = fitted(lambda model, *data, **options: model.fit(*data, **options))
    # An in-batch loss keeps Keras's updates only on the one worker that it gets by default.
    ours = fitted(cluster.fit, workers=None if name == "two_towers" else 2)
    history, expected = ours.history.history, plain.history.history
    assert set(history) == set(expected)
    if exact:
        for key, values in expected.items():
            np.testing.assert_allclose(history[key], values, 0.02, 0.002)
        for own, theirs in zip(ours.weights, plain.weights, strict=True):
            assert np.abs(own.numpy() - theirs.numpy()).mean() < 0.01
    key = "loss" if "loss" in expected else "gap"
    assert history[key][-1] < 1.1 * expected[key][len(expected[key]) // 2 - 2]
