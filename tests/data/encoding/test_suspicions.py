"""Tables from which a model would learn nothing, or say nothing. Each is named with its remedy."""

import contextlib
import decimal
import warnings

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

import dtf_lab
from dtf_lab import DtfError
from dtf_lab.data.encoding import codecs
from dtf_lab.data.encoding.codecs.base import Question
from tests.support import learnable, partitioned, small_model

DAYS = pd.date_range("2020-01-01", periods=120)


@contextlib.contextmanager
def told():
    said = []
    with warnings.catch_warnings(record=True, action="always") as caught:
        yield said
    said += [
        str(one.message)
        for one in caught
        if one.filename == "dtf_lab" or "column" in str(one.message)
    ]


def said_of(data, **options):
    with told() as said:
        dtf_lab.to_dataset(data, **options)
    return " ".join(said)


@pytest.mark.parametrize(
    ("values", "task", "kind", "words"),
    [
        ([0, 1, 2, 4, 7], "auto", "Number", "0, 1, 2, 4, 7, which are taken as amounts"),
        ([0.0, 1, 2], "auto", "Number", "taken as amounts"),
        ([0, 1, 2], "auto", "ClassLabel", "taken as classes"),
        ([3, 10], "auto", "ClassLabel", "taken as classes"),
        ([0, 1], "auto", "ClassLabel", ""),
        ([0.5, 1, 2], "auto", "Number", ""),
        ([0, 1, 4], "classes", "ClassLabel", ""),
        ([0, 1, 2], "number", "Number", ""),
    ],
)
def test_a_task_that_is_guessed_from_a_few_whole_numbers_is_said(values, task, kind, words):
    question = Question("y", "lone", limit=99, task=task)
    with told() as said:
        column = codecs.learn("y", codecs.summarise("y", pd.Series(values), question), question)
    assert type(column).__name__ == kind and len(said) == bool(words) and words in "".join(said)


@pytest.mark.parametrize(
    ("values", "words"),
    [
        ([decimal.Decimal(n) / 100 for n in range(120)], "holds numbers as text"),
        (DAYS.strftime("%d/%m/%Y"), "holds dates as text"),
        ([f"order-{n}" for n in range(120)], "120 distinct values in 120 rows"),
    ],
)
def test_text_that_teaches_nothing_is_named(values, words):
    frame = dd.from_pandas(pd.DataFrame({"c": values}), npartitions=2)
    assert words in said_of(frame) and "'c'" in said_of(frame)


def test_codes_that_were_named_and_repeat_earn_no_warning():
    frame = pd.DataFrame({"c": [f"{n % 40:04}" for n in range(120)]})
    assert said_of(frame) and not said_of(frame, categories="c") and not said_of(frame, ids="c")


@pytest.mark.slow
def test_tabular_names_decimals_that_it_would_take_for_ids_and_takes_any_names(cluster):
    frame = learnable(1100).assign(price=[f"{n / 100}" for n in range(1100)])
    frame["a/b"] = frame["a_b"] = frame["prediction"] = frame.y
    with pytest.warns(UserWarning, match="'price' holds numbers as text.*to_numeric"):
        trained = cluster.fit(dtf_lab.tabular(), frame, label="y", ids=["a/b", "a_b", "prediction"])
    assert len(trained.model.inputs) == 5 and trained.predict(frame).shape == (1100, 1)


@pytest.mark.parametrize(
    ("days", "options", "words"),
    [
        (DAYS[::-1], {}, "run backwards in 'day'"),
        (DAYS[::-1], {"features": ["x"]}, "run backwards in 'day'"),
        (DAYS[::-1].strftime("%Y-%m-%d"), {"calendar": "day"}, "run backwards in 'day'"),
        (DAYS[::-1], {"window_by": "shop"}, "sort_values(['shop', 'day'])"),
        (np.roll(DAYS, 60), {}, "out of order in 'day'"),
        (np.roll(DAYS, 60), {"window_by": "shop"}, "out of order in 'day'"),
        (np.tile(DAYS[:60], (2, 1)).T.ravel(), {"window_by": "shop"}, ""),
        (DAYS, {}, ""),
    ],
)
def test_windows_over_rows_that_are_not_in_order_of_time_are_named(days, options, words):
    frame = pd.DataFrame({"shop": [*"ab"] * 60, "day": days, "x": 1.0})
    if not words:
        frame["born"] = np.random.default_rng(0).permutation(DAYS)
    said = said_of(partitioned(frame, [60, 60]), window=3, **options)
    assert words in said and bool(said) == bool(words)


@pytest.fixture(scope="module")
def plans(shared_cluster):
    n = np.arange(400)
    frame = pd.DataFrame({"plan": ["basic", "gold"] * 200, "user": [f"u{k % 50}" for k in n]})
    frame = frame.assign(metres=1 + n / 400, y=n / 7)
    return frame, shared_cluster.fit(dtf_lab.tabular(width=2), frame, label="y", ids="user")


@pytest.mark.parametrize("call", ["here", "predict", "evaluate"])
@pytest.mark.slow
def test_columns_unlike_those_of_training_earn_one_warning_for_each_call(cluster, plans, call):
    frame, trained = plans
    calls = {
        "here": trained.predict,
        "predict": lambda rows: cluster.predict(trained, partitioned(rows, [100] * 4)).compute(),
        "evaluate": lambda rows: cluster.evaluate(trained, partitioned(rows, [100] * 4)),
    }
    changed = frame.assign(
        plan=" " + frame.plan, user=frame.user.str.upper(), metres=frame.metres * 100
    )
    for rows in (changed, frame.assign(metres=frame.metres + 0.5), changed):
        with told() as said:
            calls[call](rows)
        assert len(said) == (rows is changed)
    for words in ("'plan', 100%", "spelt it 'basic'", "'user', 100%", "range of 1 to 1.9975"):
        assert words in said[0]


def test_a_saved_model_knows_its_ranges_though_no_pass_was_made(cluster, tmp_path):
    cluster.fit(small_model(), frame := learnable(300), label="y").save(tmp_path)
    with pytest.warns(UserWarning, match=r"^In column 'b', \d+% of the values lie far outside"):
        dtf_lab.load(tmp_path).predict(frame.assign(b=frame.b * 1000))


def test_one_new_id_earns_no_warning(plans):
    frame, trained = plans
    with told() as said:
        trained.predict(frame[:1].assign(user="newcomer"))
    assert not said


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"window": 10**7}, r"window=10000000 is longer than the data's 300 rows"),
        ({"window": 200, "window_by": "y"}, r"no value of 'y' has the rows for window=200"),
        ({"max_length": 10**9, "features": ["tags"]}, r"max_length=1000000000 makes column 'tags'"),
    ],
)
def test_a_size_that_cannot_work_is_refused_by_name(cluster, options, words):
    frame = learnable(300).assign(tags=[[1.5] * (n % 3) for n in range(300)])
    with pytest.raises(DtfError, match=words):
        cluster.fit(dtf_lab.tabular(), frame, **{"label": "y", "features": ["a"]} | options)


@pytest.mark.slow
def test_a_batch_that_no_host_could_hold_is_refused_and_one_of_all_rows_is_not(cluster, mode):
    import dask.array as da

    huge = da.zeros((10**10, 3), chunks=(10**7 // 4, 3), dtype="float32")
    if mode == "sync":
        with pytest.raises(DtfError, match=r"A batch of 10,000,000,000 rows .* Lower batch_size"):
            cluster.fit(small_model(), (huge, huge[:, 0]), batch_size=10**11)
    trained = cluster.fit(small_model(), learnable(300), label="y", batch_size=10**9, mode=mode)
    assert np.isfinite(trained.history.loss).all()
