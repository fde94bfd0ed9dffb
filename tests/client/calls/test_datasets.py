import datetime
import decimal
import gc
import time

import dask
import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from dtf_lab import to_dataset
from tests.support import dask_client, learnable, numbered, partitioned, small_model, until


def whole(data, **options):
    """All rows, in order, as one batch."""
    (batch,) = to_dataset(data, shuffle=False, batch_size=10**5, **options).as_numpy_iterator()
    return batch


def test_a_dataset_trains_plain_keras_and_is_shuffled_afresh_each_time():
    dataset = to_dataset(partitioned(numbered(100), [60, 0, 40]), label="id", batch_size=32)
    first, second = ([y.tolist() for _, y in dataset.as_numpy_iterator()] for _ in range(2))
    assert [len(batch) for batch in first] == [32, 32, 32, 4] and first != second
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(100))
    rows = to_dataset(learnable(), label="y", batch_size=16)
    losses = small_model().fit(rows, epochs=2, verbose=0, shuffle=False).history["loss"]
    assert losses[1] < losses[0]


def test_an_abandoned_dataset_stops_its_work(tmp_path):
    def make(index):
        (tmp_path / str(index)).touch()
        return numbered(1000)

    with dask_client(1, processes=False, set_as_default=True) as client:
        dataset = to_dataset(dd.from_map(make, range(100), meta=numbered(0)), shuffle=False)
        next(iter(dataset))
        del dataset
        gc.collect()
        until(lambda: not client.cluster.scheduler.tasks)
    assert len(list(tmp_path.iterdir())) < 10


def test_numbers_pass_untouched_and_text_is_one_hot_with_a_spare_slot():
    frame = pd.DataFrame(
        {
            "n": [1.5, np.nan, 3.5],
            "t": ["b", None, "a"],
            "flag": [True, False, True],
            "i": pd.array([1, 2, None], "Int64"),
            "y": ["no", "yes", "no"],
            "w": [1, 2, 3],
        }
    )
    x, y, w = whole(partitioned(frame, [1, 2]), label="y", weight="w")
    assert x.tolist() == [[1.5, 0, 1, 0, 1, 1], [2.5, 0, 0, 1, 0, 2], [3.5, 1, 0, 0, 1, 1.5]]
    assert (y.tolist(), w.tolist(), x.dtype, w.dtype) == (
        [0, 1, 0],
        [1, 2, 3],
        "float32",
        "float32",
    )


def test_the_statistics_pass_runs_only_when_needed():
    def passes(last, **options):
        calls = []

        def make(index):
            calls.append(index)
            return pd.DataFrame({"n": [2.0, last if index == 9 else 2.0]})

        x = whole(dd.from_map(make, range(10), meta={"n": float}), **options)
        return calls.count(3), float(x[-1, 0])

    assert passes(5.0) == (1, 5)
    assert passes(np.nan) == (2, 2)
    assert passes(2.0, normalize=True) == (2, 0)


def test_normalize_is_exact_for_large_offsets():
    frame = pd.DataFrame({"n": 10**12 + np.arange(100), "same": 0.1})
    x = whole(partitioned(frame, [1, 70, 29]), normalize=True)
    np.testing.assert_allclose(x[:, 0], (np.arange(100) - 49.5) / np.arange(100).std(), atol=1e-5)
    np.testing.assert_allclose(x[:, 1], 0, atol=1e-6)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        (pd.array([True, None], "boolean"), [[1], [1]]),
        (pd.array([1, None], "int64[pyarrow]"), [[1], [1]]),
        ([decimal.Decimal("1.25"), None], [[1.25], [1.25]]),
        (pd.array([decimal.Decimal("1.5")] * 2, pd.ArrowDtype(pa.decimal128(3, 1))), [[1.5]] * 2),
        (pd.to_datetime(["1970-01-02 12:00", None]), [[1.5], [1.5]]),
        ([datetime.date(1970, 1, 3), datetime.date(1970, 1, 4)], [[2], [3]]),
        (pd.array([datetime.date(1970, 1, 3)] * 2, "date32[pyarrow]"), [[2], [2]]),
        (pd.to_timedelta(["1min", "2s"]), [[60], [2]]),
        (pd.Categorical([7, 5], [9, 7, 5]), [[0, 1, 0, 0], [1, 0, 0, 0]]),
        (pd.array(["b", "a"], "string[pyarrow]"), [[0, 1, 0], [1, 0, 0]]),
        ([[1, 2], None], [[1, 2], [1, 2]]),
        (pd.array([[1, 2], [3, 4]], pd.ArrowDtype(pa.list_(pa.int8()))), [[1, 2], [3, 4]]),
        ([np.eye(2, dtype="uint8")] * 2, [[[1, 0], [0, 1]]] * 2),
    ],
)
def test_column_types_become_numbers(column, expected):
    assert whole(partitioned(pd.DataFrame({"c": column}), [1, 1])).tolist() == expected


@pytest.mark.parametrize("order", [[0, 1, 2], [2, 1, 0], [1, 2, 0]])
def test_the_signature_does_not_depend_on_the_first_partition(order):
    frame = pd.DataFrame({"t": [None, "a", "b"], "n": [None, 1, 2.5]}, dtype=object).iloc[order]
    dataset = to_dataset(partitioned(frame, [1, 1, 1]), features={"both": ["t", "n"], "n": "n"})
    shapes = {k: (s.shape.as_list(), s.dtype.name) for k, s in dataset.element_spec.items()}
    assert shapes == {"both": ([None, 4], "float32"), "n": ([None], "float32")}


def test_lone_inputs_keep_their_type_and_labels_can_be_several():
    frame = pd.DataFrame({"id": [2**40 + 1], "word": ["é"], "a": [1], "b": [2.0]})
    x, y = whole(frame, features={"id": "id", "word": "word"}, label=["b", "a"], normalize=True)
    assert (x["id"].tolist(), x["word"].tolist(), y.tolist()) == (
        [2**40 + 1],
        ["é".encode()],
        [[2, 1]],
    )


@pytest.mark.parametrize(
    ("column", "options", "message"),
    [
        ([1.0, np.inf], {}, "'c' holds an infinity. Replace"),
        ([1.0, 1e300], {}, "'c' holds 1e.300, too large"),
        ([[1], [1, 2]], {}, "'c' holds ragged lists.*max_length"),
        ([1, 2**24 + 1], {}, "'c' holds the integer 16777217.*ids="),
        (pd.array([None, 2**24 + 1], "Int64"), {}, "'c' holds the integer 16777217"),
        ([1.0, np.nan], {"label": "c"}, "label column 'c' has missing values. Drop"),
        (["a", None], {"label": "c"}, "label column 'c' has missing values"),
        (pd.array([1, None], "Int64"), {"features": {"c": "c"}}, "id column 'c' has missing"),
        (["a", 1], {}, "'c' holds text values in one partition"),
        ([{"k": 1}] * 2, {}, "'c' holds dict values"),
        (["a", "b"], {"weight": "c", "label": "other", "features": ["other"]}, "numeric weight"),
    ],
)
def test_bad_values_name_the_column_and_the_remedy(column, options, message):
    frame = pd.DataFrame({"c": column, "other": 0.0})
    with pytest.raises(Exception, match=message):
        whole(partitioned(frame, [1, 1]), **options)


def test_too_many_distinct_values_are_refused():
    frame = pd.DataFrame({"name": [f"n{i}" for i in range(1001)]})
    with pytest.raises(ValueError, match=r"'name' has more than 1,000 distinct.*max-categories"):
        to_dataset(partitioned(frame, [600, 401]))
    with dask.config.set({"dtf.feed.max-categories": 1001}):
        assert whole(frame).shape == (1001, 1002)


def test_arrays_pair_up_whatever_their_chunks():
    x, y = np.arange(120.0).reshape(20, 2, 3), np.arange(20)
    lazy_x, lazy_y = da.from_array(x, (7, 1, 2)), da.from_array(y, 4)
    unknown = lazy_x[da.from_array(y >= 0, 7)], lazy_y[lazy_y >= 0]
    for pair in [(x, y), (lazy_x, lazy_y), (lazy_x, y), unknown, [(x[:5], y[:5]), (x[5:], y[5:])]]:
        found_x, found_y = whole(pair)
        assert (found_x.tolist(), found_y.tolist()) == (x.tolist(), y.tolist())
    with pytest.raises(ValueError, match="20 and 19 rows"):
        to_dataset((lazy_x, y[1:]))


def test_a_list_of_a_thousand_sources_takes_work_in_proportion():
    def calls_for(count):
        import cProfile
        import pstats

        frames = [dd.from_pandas(numbered(2) + n, npartitions=1) for n in range(count)]
        with cProfile.Profile() as profile:
            dataset = to_dataset(frames, label="id", batch_size=5000)
        return pstats.Stats(profile).total_calls, dataset

    few, _ = calls_for(100)
    many, dataset = calls_for(1000)
    assert many < 12 * few
    assert sum(len(y) for _, y in dataset) == 2000


def test_a_transform_with_its_own_generator_runs_on_threads_at_once():
    spans = []

    def jitter(partition, rng):
        start = time.monotonic()
        time.sleep(0.1)
        spans.append((start, time.monotonic()))
        return partition.assign(v=rng.random(len(partition)))

    data = partitioned(numbered(8), [2] * 4)
    assert (
        whole(data, transform=jitter, seed=1).tolist()
        == whole(data, transform=jitter, seed=1).tolist()
    )
    assert any(a != b and a[0] < b[0] < a[1] for a in spans for b in spans)
