"""Files as Spark, Hive, pandas and TensorFlow write them."""

import datetime as dt
import gzip
import tracemalloc

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf

import dtf_lab


def table(path, **options):
    return dtf_lab.read(path, **options).compute(scheduler="sync")


@pytest.mark.parametrize("pattern", ["", "/*/*.parquet", "/k=*", "/**/*.parquet"])
@pytest.mark.parametrize(
    ("folders", "values"),
    [
        (["-3", "7", "__HIVE_DEFAULT_PARTITION__"], [-3, 7]),
        (["0.5", "2"], [0.5, 2.0]),
        (["2024-02-29"], [dt.date(2024, 2, 29)]),
        (["2024-02-29 10%3A30%3A00"], [pd.Timestamp("2024-02-29 10:30")]),
        (["1", "nan"], ["1", "nan"]),
    ],
)
def test_folder_keys_are_typed_columns(tmp_path, pattern, folders, values):
    for name in folders:
        (tmp_path / f"k={name}").mkdir()
        pd.DataFrame({"v": [1]}).to_parquet(tmp_path / f"k={name}" / "part.parquet")
    found = table(f"{tmp_path}{pattern}").k
    assert len(found) == len(folders)
    assert [(type(v), v) for v in found.dropna().tolist()] == [(type(v), v) for v in values]


def test_late_int96_times_and_index_levels(tmp_path):
    frame = pd.DataFrame({"until": [dt.datetime(9999, 12, 31)]}, index=[["a"], [4]])
    frame.index.names = [None, "level"]
    stored = pa.Table.from_pandas(frame)
    pq.write_table(stored, tmp_path / "t.parquet", use_deprecated_int96_timestamps=True)
    found = table(tmp_path / "t.parquet")
    assert found.to_dict("index") == {("a", 4): {"until": dt.datetime(9999, 12, 31)}}


def test_parquet_behind_a_cache_is_read_from_its_store(tmp_path):
    pd.DataFrame({"n": [5]}).to_parquet("memory://behind/n.parquet")
    cache = {"filecache": {"cache_storage": str(tmp_path)}}
    assert table("filecache::memory://behind/n.parquet", storage_options=cache).n.tolist() == [5]


@pytest.mark.parametrize("blocksize", [1, "1MB"])
@pytest.mark.parametrize(
    ("written", "value"),
    [
        (r'"he said \"no\", twice"', 'he said "no", twice'),
        (r'"12\""', '12"'),
        (r'"c:\\x \"y"', 'c:\\x "y'),
        (r'"c:\dir\"', "c:\\dir\\"),
        (r'"a ""b"" c"', 'a "b" c'),
    ],
)
def test_quotes_are_escaped_either_way(tmp_path, written, value, blocksize):
    (tmp_path / "t.csv").write_text(f"t,n\nx,1\n{written},2\ny,3\n")
    assert table(tmp_path / "t.csv", blocksize=blocksize).t.tolist() == ["x", value, "y"]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late(tmp_path, encoding):
    (tmp_path / "t.csv").write_bytes(("t,n\n" + "plain,1\n" * 200_000 + "20°,2\n").encode(encoding))
    assert table(tmp_path / "t.csv").t.iloc[-1] == "20°"


@pytest.mark.parametrize("codec", ["gzip", "zstd"])
def test_a_compressed_file_is_not_read_again_for_each_block(tmp_path, codec, monkeypatch):
    text = b"n\n" + b"".join(b"%d\n" % number for number in range(20_000))
    with pa.CompressedOutputStream(str(tmp_path / "t.csv.z"), codec) as out:
        out.write(text)
    unpacked, read = [], gzip._GzipReader.read
    monkeypatch.setattr(
        gzip._GzipReader, "read", lambda *a: unpacked.append(read(*a)) or unpacked[-1]
    )
    frame = dtf_lab.read(tmp_path / "t.csv.z", blocksize=2000)
    last_first = [part.compute(scheduler="sync") for part in reversed(frame.to_delayed())]
    assert pd.concat(last_first[::-1]).n.tolist() == list(range(20_000))
    assert frame.npartitions > 25 and sum(map(len, unpacked)) < 6 * len(text)


def test_a_sequence_example_gives_list_columns_or_is_refused(tmp_path):
    def write(*steps):
        example = tf.train.SequenceExample()
        example.context.feature["shop"].int64_list.value.append(9)
        for step in steps:
            example.feature_lists.feature_list["items"].feature.add().int64_list.value.extend(step)
        with tf.io.TFRecordWriter(str(tmp_path / "t.tfrecord"), "ZLIB") as out:
            out.write(example.SerializeToString())
        return tmp_path / "t.tfrecord"

    assert table(write([4])).to_dict("records") == [{"items": [4], "shop": 9}]
    with pytest.raises(ValueError, match="SequenceExample list 'items'"):
        table(write([4, 5]))
    assert table(write([4, 5]), schema={"shop": "int64"}).shop.tolist() == [9]


def test_brackets_in_a_folder_name_are_no_glob_on_s3(s3):
    import s3fs

    store = s3fs.S3FileSystem(**s3)
    store.pipe_file("lab/run[1]/t.csv", b"n\n1\n")
    store.pipe_file("lab/run1/t.csv", b"n\n2\n")
    for path in ("run[1]", "run[1]/t.csv", "run[1]/*.csv"):
        assert table(f"s3://lab/{path}", storage_options=s3).n.tolist() == [1]


def test_many_compressed_files_leave_no_buffers_behind(tmp_path):
    content = gzip.compress(b"a,b\n" + b"1,2\n" * 3000)
    for number in range(20):
        (tmp_path / f"{number}.csv.gz").write_bytes(content)
    frame = dtf_lab.read(tmp_path, blocksize=4096)
    tracemalloc.start()
    try:
        rows, held = len(frame.compute()), tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert rows == 60_000
    assert held < 16 * 2**20
