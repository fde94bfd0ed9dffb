"""Real cluster managers. Every test runs on host 0 of a network of its own."""

import os

import pytest

from benchmarks.hosts import Network
from tests.support import missing, program


@pytest.fixture(scope="module", autouse=True)
def network():
    program("ip")
    if os.geteuid():
        missing("network namespaces need root")
    with Network(4) as made, made.inside(0):
        yield made
