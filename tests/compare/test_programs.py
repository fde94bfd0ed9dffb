"""Generated programs learn on a cluster what they learn under plain Keras."""

from functools import partial

import pytest

import dtf_lab
from tests.compare.programs.laws import differences
from tests.compare.programs.program import programs
from tests.compare.programs.trainers import WORKERS, OnCluster
from tests.compare.survey import seeds, survey
from tests.support import dask_client

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning:keras")]

SEEDS = seeds("COMPARE_PROGRAMS", 14)
DISTURBED = [number for number in SEEDS if number % 10 == 9]


def test_generated_programs_run_as_under_keras(cluster):
    calm = [number for number in SEEDS if number not in DISTURBED]
    survey(programs(), calm, partial(differences, trainer=OnCluster(cluster)))


@pytest.mark.skipif(not DISTURBED, reason="Only seeds that end in 9 have a kill or a resize.")
def test_a_kill_or_a_resize_changes_nothing_that_a_program_learns():
    with dask_client() as client, dtf_lab.start(client, worker=WORKERS) as cluster:
        compare = partial(differences, trainer=OnCluster(cluster))
        survey(programs(disturbed=True), DISTURBED, compare)
