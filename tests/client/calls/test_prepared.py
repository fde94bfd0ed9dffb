import numpy as np
import pytest
from distributed import Client

import dtf_lab
from dtf_lab.driver.remote import RemoteJob
from tests.support import (
    COUNTED,
    learnable,
    logged,
    numbered,
    partitioned,
    small_model,
    stored,
    until,
    visit_counter,
    visits,
)


@pytest.fixture(autouse=True)
def released(cluster):
    yield
    for rows in cluster.prepared.values():
        rows.release()


def test_prepared_rows_are_read_once_for_all_calls_from_any_client(cluster, tmp_path):
    data, reads = logged(partitioned(numbered(600), [100] * 6), tmp_path)
    rows = cluster.prepare(data, name="ids", **COUNTED)
    assert repr(rows).startswith("<Prepared 'ids': 600 rows") and reads() == 6
    until(lambda: "of rows in memory" in repr(cluster.status()))
    with Client(cluster.client.scheduler.address, set_as_default=False) as client:
        other = dtf_lab.connect(client)
        trained = other.fit(visit_counter(600), other.prepared["ids"], epochs=2, mode="sync")
    assert visits(trained) == {2}
    assert cluster.evaluate(trained, rows, batch_size=1)["loss"] == pytest.approx(-2)
    held = cluster.fit(visit_counter(600), rows, validation_split=0.25, epochs=3, seed=4)
    counts = np.bincount(held.model.get_weights()[0].ravel().astype(int))
    assert counts[0] == pytest.approx(150, abs=6) and counts[0] + counts[3] == 600
    assert held.history.val_loss.tolist() == [0] * 3 and reads() == 6
    rows.release()
    until(lambda: stored(cluster) == (0, 0))
    with pytest.raises(ValueError, match="have been released"):
        cluster.fit(visit_counter(600), rows)


def test_progress_moves_while_rows_are_encoded_though_they_are_one_group(cluster, monkeypatch):
    shown = []
    monkeypatch.setattr(RemoteJob, "show_reading", lambda _, *told: shown.append(told))
    cluster.prepare(partitioned(learnable(600), [10] * 60), label="y", normalize=True)
    for doing in ("counting", "encoding"):
        done = [count for what, count, _ in shown if what == doing]
        assert len(done) > 2 and done == sorted(set(done))


def test_options_belong_to_the_rows_or_to_the_fit_and_a_mix_up_is_named(cluster):
    rows = cluster.prepare(learnable(50), label="y")
    with pytest.raises(ValueError, match="prepare has no epochs"):
        cluster.prepare(learnable(50), epochs=2)
    with pytest.raises(ValueError, match="prepared with label='y'"):
        cluster.fit(small_model(), rows, label="a")
    with pytest.raises(ValueError, match=r"model=tabular\(\)"):
        cluster.fit(dtf_lab.tabular(), rows)
    with pytest.raises(ValueError, match="pass the data that they were made from"):
        cluster.feed(rows)
    with pytest.raises(KeyError, match="Did you mean 'rows-1'"):
        cluster.prepared["row1"]


@pytest.mark.slow
def test_rows_in_another_encoding_are_scored_from_their_source(cluster):
    trained = cluster.fit(small_model(), learnable(200), label="y", normalize=True)
    later = learnable(200, seed=1).assign(a=lambda rows: rows.a * 3)
    expected = pytest.approx(cluster.evaluate(trained, later))
    assert cluster.evaluate(trained, cluster.prepare(later, label="y", normalize=True)) == expected
    assert cluster.evaluate(trained, cluster.prepare(later, model=trained)) == expected


@pytest.mark.slow
def test_tabular_searches_and_folds_on_prepared_rows_with_gaps(cluster, tmp_path):
    frame = learnable(900).assign(c=lambda rows: rows.c.where(rows.c > -1), day=np.arange(900) % 9)
    data, reads = logged(partitioned(frame, [300] * 3), tmp_path)
    rows = cluster.prepare(data, model=dtf_lab.tabular(), label="y")
    before, options = reads(), {"epochs": 8, "batch_size": 16}

    def model(trial):
        return dtf_lab.tabular(width=trial.suggest_int("width", 8, 16))

    found = cluster.search(model, rows, trials=2, validation_split=0.2, **options)
    folded = cluster.fit(dtf_lab.tabular(width=8), rows, folds=3, **options)
    assert min(m.history.val_accuracy.iloc[-1] for m in (found.best, folded)) > 0.85
    assert cluster.explain(folded, rows).to_frame().index[0] in "ab" and reads() == before
    by_day = cluster.fit(
        dtf_lab.tabular(), rows, validation_split=0.3, validation_by="day", epochs=1
    )
    assert "val_loss" in by_day.history
