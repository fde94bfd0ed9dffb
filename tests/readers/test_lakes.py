"""Tables that other tools wrote, and frames that they hold."""

import json
import shutil
import struct
import sys
import zlib

import deltalake
import duckdb
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest

import dtf_lab
from dtf_lab import DtfError

SALES = pd.DataFrame({"shop": ["007", "7", "a b/c", None], "n": [1, 2, 3, 4]})


def rows(path, **options):
    frame = dtf_lab.read(path, **options).compute().sort_values("n")
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


@pytest.fixture
def delta(tmp_path):
    deltalake.write_deltalake(tmp_path, SALES.assign(n=-1), partition_by="shop")
    deltalake.write_deltalake(tmp_path, SALES, partition_by="shop", mode="overwrite")
    return tmp_path


def test_a_delta_table_has_only_the_rows_of_its_current_version(delta):
    deltalake.DeltaTable(delta).delete("n = 1")
    more = pd.DataFrame({"shop": ["7"], "n": [5], "late": [2**60 + 1]})
    deltalake.write_deltalake(delta, more, mode="append", schema_mode="merge")
    shops = ["7", "a b/c", None, "7"]
    assert rows(delta) == {"shop": shops, "n": [2, 3, 4, 5], "late": [None] * 3 + [2**60 + 1]}


@pytest.mark.parametrize("part", ["shop=7", "shop=7/*.parquet", "*=7/*"])
def test_a_part_of_a_delta_table_has_no_dead_rows_either(delta, part):
    assert rows(f"{delta}/{part}") == {"shop": ["7"], "n": [2]}


def test_a_delta_table_on_s3_is_read_with_the_same_keys(delta, s3):
    import s3fs

    s3fs.S3FileSystem(**s3).put(f"{delta}/", "lab/delta", recursive=True)
    assert rows("s3://lab/delta", storage_options=s3)["n"] == [1, 2, 3, 4]


def test_a_delta_table_that_cannot_be_read_rightly_is_refused(delta, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(DtfError, match=r"dtf_lab\[delta\]"):
        patch.setitem(sys.modules, "deltalake", None)
        dtf_lab.read(delta)
    for path in (delta / "shop=7").iterdir():
        path.unlink()
    with pytest.raises(DtfError, match="which is not there"):
        dtf_lab.read(delta)


def test_a_delta_table_with_column_mapping_has_its_own_names(tmp_path):
    nested = pa.table({**SALES, "where to": [{"a b": n} for n in range(4)]})
    mapping = {"delta.columnMapping.mode": "name"}
    deltalake.write_deltalake(tmp_path, nested, partition_by="shop", configuration=mapping)
    assert "n" not in pq.read_schema(next(tmp_path.rglob("part*.parquet"))).names
    assert rows(tmp_path) == nested.to_pydict()


def rewrite_log(folder, change):
    path = folder / "_delta_log" / f"{0:020}.json"
    actions = [json.loads(line) for line in path.read_text().splitlines()]
    for action in actions:
        change(action)
    path.write_text("\n".join(map(json.dumps, actions)))


def test_the_rows_in_a_deletion_vector_are_left_out(tmp_path):
    small_groups = deltalake.WriterProperties(max_row_group_size=10)
    deltalake.write_deltalake(tmp_path, pa.table({"n": range(40)}), writer_properties=small_groups)
    gone = [0, 9, 10, 25]
    # Delta's mark, and then one Roaring bitmap with a single container.
    bitmap = struct.pack(f"<IQIIIHHI{len(gone)}H", 1681511377, 1, 0, 12346, 1, 0, 3, 16, *gone)
    check = struct.pack(">I", zlib.crc32(bitmap))
    (vector := tmp_path / "deletion_vector_0.bin").write_bytes(
        struct.pack(">BI", 1, len(bitmap)) + bitmap + check
    )

    def delete(action):
        if "protocol" in action:
            features = dict.fromkeys(["readerFeatures", "writerFeatures"], ("deletionVectors",))
            action["protocol"] = {"minReaderVersion": 3, "minWriterVersion": 7, **features}
        if "add" in action:
            place = {"storageType": "p", "pathOrInlineDv": vector.as_uri(), "offset": 1}
            action["add"]["deletionVector"] = place | {"sizeInBytes": len(bitmap), "cardinality": 4}

    rewrite_log(tmp_path, delete)
    assert rows(tmp_path, blocksize=1)["n"] == [n for n in range(40) if n not in gone]
    assert len(dtf_lab.read(tmp_path)) == 36


def test_a_shallow_clone_and_a_zipped_table_are_read(tmp_path):
    deltalake.write_deltalake(source := tmp_path / "source", SALES)
    shutil.copytree(source / "_delta_log", tmp_path / "clone/_delta_log")

    def point_back(action):
        if "add" in action:
            action["add"]["path"] = (source / action["add"]["path"]).as_uri()

    rewrite_log(tmp_path / "clone", point_back)
    archive = shutil.make_archive(tmp_path / "packed", "zip", tmp_path, "source")
    for path in (tmp_path / "clone", f"zip://source::{archive}"):
        assert rows(path) == rows(source)


@pytest.mark.parametrize("part", ["", "/data", "/data/*/*.parquet"])
@pytest.mark.parametrize(
    ("kind", "log"),
    [("Iceberg", "metadata/v1.metadata.json"), ("Hudi", ".hoodie/hoodie.properties")],
)
def test_other_tables_with_a_log_are_refused_by_name(tmp_path, kind, log, part):
    for name in (log, "data/day=1/a.parquet"):
        (tmp_path / name).parent.mkdir(parents=True)
        SALES.to_parquet(tmp_path / name)
    with pytest.raises(DtfError, match=kind):
        dtf_lab.read(f"{tmp_path}{part}")


def test_kinds_of_string_are_one_column(tmp_path):
    kinds = [
        pa.string_view(),
        pa.large_string(),
        pa.string(),
        pa.dictionary(pa.int8(), pa.string()),
    ]
    for n, kind in enumerate(kinds):
        tags = pa.array([["x"]], pa.list_(kind if n < 3 else pa.string()))
        table = pa.table({"town": pa.array([f"t{n}"], kind), "tags": tags, "n": [n]})
        pq.write_table(table, tmp_path / f"{n}.parquet")
    assert rows(tmp_path)["town"] == ["t0", "t1", "t2", "t3"]


def test_folder_keys_that_differ_stay_apart(tmp_path):
    for n, key in enumerate(["007", "7"]):
        (folder := tmp_path / f"k={key}/day=0{n}").mkdir(parents=True)
        pd.DataFrame({"n": [n]}).to_parquet(folder / "a.parquet")
    assert rows(tmp_path) == {"n": [0, 1], "k": ["007", "7"], "day": [0, 1]}


@pytest.mark.parametrize(
    "make",
    [polars.from_pandas, pa.Table.from_pandas, duckdb.from_df],
    ids=["polars", "arrow", "duckdb"],
)
def test_any_table_with_an_arrow_stream_is_a_source(make):
    frame = pd.DataFrame({"x": [1.5, None], "town": ["b", "a"], "y": [3, 4]})
    frame["kind"] = frame.town.astype("category")
    ((x, y),) = dtf_lab.to_dataset(make(frame), label="y", shuffle=False).as_numpy_iterator()
    assert x.tolist() == [[1.5, 0, 1, 0, 0, 1, 0], [1.5, 1, 0, 0, 1, 0, 0]] and y.tolist() == [3, 4]


def test_a_frame_of_an_unknown_kind_is_named_with_its_library():
    with pytest.raises(DtfError, match=r"Cannot feed polars\.LazyFrame"):
        dtf_lab.to_dataset(polars.LazyFrame({"x": [1]}))


def test_arrow_files_and_streams_are_read(tmp_path):
    pyarrow.feather.write_feather(SALES, tmp_path / "a.feather", chunksize=1)
    polars.DataFrame({"N": [5, None], "shop": ["x", "y"]}).write_ipc_stream(tmp_path / "b")
    assert dtf_lab.read(tmp_path, blocksize=1).npartitions == 5
    assert rows(tmp_path)["n"] == [1, 2, 3, 4, 5, None]
    assert len(dtf_lab.read(tmp_path / "b")) == 2


@pytest.mark.parametrize("name", ["t.npy", "t.csv"])
def test_a_binary_file_of_another_kind_is_called_that(tmp_path, name):
    with (tmp_path / name).open("wb") as file:
        np.save(file, np.random.default_rng(0).random(500))
    with pytest.raises(DtfError, match=r"is binary.*no format that read knows"):
        dtf_lab.read(tmp_path / name)
