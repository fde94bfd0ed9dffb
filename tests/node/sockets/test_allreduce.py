import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from dtf_lab.node.sockets import allreduce


@pytest.mark.parametrize("length", [3, 700_001])
@pytest.mark.parametrize("size", [1, 2, 3, 4, 7, 8])
def test_all_workers_end_with_the_same_bits_of_the_sum(size, length):
    peers = [{} for _ in range(size)]
    for rank in range(size):
        for other in allreduce.partners(rank, size):
            if other > rank:
                peers[rank][other], peers[other][rank] = socket.socketpair()
    vectors = np.random.default_rng(0).normal(size=(size, length)).astype("float32")
    expected = vectors.sum(axis=0)
    with ThreadPoolExecutor(size) as pool:
        list(pool.map(lambda r: allreduce.AllReduce(r, size, peers[r])(vectors[r]), range(size)))
    assert (vectors == vectors[0]).all()
    np.testing.assert_allclose(vectors[0], expected, atol=1e-5)
    for own in peers:
        for connection in own.values():
            connection.close()
