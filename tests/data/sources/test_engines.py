import threading
import time

from dtf_lab.data.sources import engines


def test_a_result_that_is_slow_to_fetch_still_arrives(cluster):
    class Slow:
        def __reduce__(self):
            time.sleep(0.5)
            return str, ("here",)

    stop = threading.Event()
    timer = threading.Timer(10, stop.set)
    timer.start()
    assert engines.wait(cluster.client.submit(lambda: Slow()), stop) == "here"
    timer.cancel()
