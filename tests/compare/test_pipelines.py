"""Generated inputs give the workers the batches that Keras would read."""

from functools import partial

import pytest

from tests.compare.dealing import dealt
from tests.compare.pipelines import dealings, differences
from tests.compare.reference import keras_batches
from tests.compare.survey import example, outcome, seeds, survey

pytestmark = pytest.mark.filterwarnings("ignore:`shuffle=True` was passed")


def dealt_by_keras(data, *, workers, **options):
    return [
        [[[leaf[rank::workers] for leaf in batch] for rank in range(workers)] for batch in batches]
        for batches in keras_batches(data, **options)
    ]


def test_generated_inputs_are_dealt_as_keras_reads_them():
    survey(dealings, seeds("COMPARE_PIPELINES", 60), partial(differences, dealt=dealt))


def test_the_laws_ask_nothing_that_keras_does_not_keep():
    survey(dealings, seeds("COMPARE_LAWS", 5), partial(differences, dealt=dealt_by_keras))


@pytest.mark.parametrize(
    "spoil",
    [lambda updates: updates[1:], lambda updates: [*updates, updates[0]]],
    ids=["lost", "repeated"],
)
def test_the_laws_notice_a_wrong_batch(spoil):
    def spoiled(data, **options):
        return [updates and spoil(updates) for updates in dealt_by_keras(data, **options)]

    compare = partial(differences, dealt=spoiled)
    assert any(outcome(compare, example(dealings, n))[0] == "different" for n in range(3))
