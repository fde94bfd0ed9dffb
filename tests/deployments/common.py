import re

import dask
import psutil

import dtf_lab
from tests.support import COUNTED, ROOT, numbered, partitioned, until, visit_counter, visits

ROWS = 2000
DATA = partitioned(numbered(ROWS), [ROWS // 5] * 5)


def example(heading, replacements=()):
    """The first code under that heading of the manual, with its placeholders filled in."""
    section = (ROOT / "docs/hosts.md").read_text().split(f"\n## {heading}\n")[1]
    code = re.search(r"```python\n(.*?)```", section, re.S)[1]
    for old, new in dict(replacements).items():
        assert old in code
        code = code.replace(old, new)
    return code


def run_example(heading, replacements=()):
    exec(example(heading, replacements), names := {"dtf_lab": dtf_lab})
    return names


def endless_fit(dtf):
    with dask.config.set({"dtf.recovery.checkpoint-interval": "1h"}):
        options = {"epochs": 9999, "batch_size": 16, "mode": "sync", "wait": False}
        run = dtf.fit(visit_counter(ROWS, 0.01), DATA, **options, **COUNTED)
    trains_on(run)
    return run


def trains_on(run):
    epochs = len(run.history)
    until(lambda: len(run.history) > epochs + 1 or (run.done() and run.result()), 120)


def has_workers(dtf, count):
    def at_work():
        workers = dtf.status().workers
        return (
            len({node.dask_worker for node in workers if node.rows_per_second})
            == len(workers)
            == count
        )

    until(at_work, 120)


def finish(dtf, run):
    """Every row counted once in each epoch, predictions are right, and no process is left."""
    trains_on(run)
    run.cancel()
    assert visits(run.trained) <= {len(run.history), len(run.history) + 1}
    predicted = dtf.client.compute(dtf.predict(run.trained, DATA)).result()
    assert predicted.prediction.tolist() == run.trained.model.get_weights()[0].ravel().tolist()
    nodes = [psutil.Process(node.pid) for node in dtf.status().nodes]
    launchers = [node.parent() for node in nodes]
    dtf.stop()
    assert not psutil.wait_procs(nodes + launchers, 10)[1]
