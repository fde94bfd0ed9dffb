"""Files that come, go and change, and the bytes that a read costs."""

import os
import socket
import socketserver
import threading
from urllib.parse import urlsplit

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
import s3fs

import dtf_lab
from benchmarks.hosts import free_port
from dtf_lab import DtfError
from tests.support import numbered

WRITERS = {"csv": lambda f: f.to_csv(index=False).encode(), "parquet": lambda f: f.to_parquet()}


@pytest.fixture
def metered(s3):
    """Options for the S3 server by way of a relay, and the sizes of what the server has sent."""
    sent, server = [], urlsplit(s3["endpoint_url"])

    def copy(source, sink, sizes):
        while data := source.recv(2**16):
            sizes.append(len(data))
            sink.sendall(data)

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            onward = socket.create_connection((server.hostname, server.port))
            threading.Thread(target=copy, args=(onward, self.request, sent), daemon=True).start()
            copy(self.request, onward, [])

    with socketserver.ThreadingTCPServer(("127.0.0.1", port := free_port()), Relay) as relay:
        relay.daemon_threads, relay.block_on_close = True, False
        threading.Thread(target=relay.serve_forever, daemon=True).start()
        yield s3 | {"endpoint_url": f"http://127.0.0.1:{port}"}, sent
        relay.shutdown()


def test_s3_sends_little_more_than_the_columns_that_are_used(s3, metered, tmp_path):
    options, sent = metered
    frame = pd.DataFrame(np.random.default_rng(0).random((80_000, 12))).add_prefix("c")
    frame.to_parquet(path := tmp_path / "wide.parquet", row_group_size=10_000)
    s3fs.S3FileSystem(**s3).put(str(path), "lab/wide.parquet")
    groups = map(pq.read_metadata(path).row_group, range(8))
    needed = sum(group.column(n).total_compressed_size for group in groups for n in (1, 7))
    read = dtf_lab.read("s3://lab/wide.parquet", storage_options=options, blocksize="2MB")
    assert read[["c1", "c7"]].compute().c7.tolist() == frame.c7.tolist()
    assert needed < sum(sent) < 1.2 * needed


def test_s3_sends_a_block_of_text_without_the_rest_of_its_file(s3, metered):
    options, sent = metered
    s3fs.S3FileSystem(**s3).pipe("lab/long.csv", content := WRITERS["csv"](numbered(200_000)))
    read = dtf_lab.read("s3://lab/long.csv", storage_options=options, blocksize="500kB")
    sent.clear()
    assert len(read.compute()) == 200_000 and read.npartitions > 3
    assert sum(sent) < 1.2 * len(content)


def test_a_second_read_of_a_nested_glob_finds_new_files(s3):
    other = s3fs.S3FileSystem(**s3, skip_instance_cache=True)
    for count in (1, 2):
        other.pipe(f"lab/nested/day/{count}.parquet", numbered(3).to_parquet())
        assert len(dtf_lab.read("s3://lab/nested/*/*.parquet", storage_options=s3)) == 3 * count


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("store", ["local", "s3"])
def test_a_file_that_is_rewritten_or_deleted_after_read_is_called_that(
    request, tmp_path, store, suffix
):
    import fsspec

    options = request.getfixturevalue("s3") if store == "s3" else {}
    url = f"{'s3://lab' if options else tmp_path}/changing.{suffix}"
    other, path = fsspec.url_to_fs(url, **options, skip_instance_cache=True)
    for rows in (numbered(9)[::-1].reset_index(drop=True), numbered(20)):
        other.pipe(path, WRITERS[suffix](numbered(9)))
        if not options:
            os.utime(
                path, (0, 1)
            )  # Two writes may fall within one tick of the file system's clock.
        read = dtf_lab.read(url, storage_options=options)
        other.pipe(path, WRITERS[suffix](rows))
        with pytest.raises(DtfError, match="has changed since read listed it"):
            read.compute()
    other.rm(path)
    with pytest.raises(DtfError, match="was deleted after read listed it"):
        read.compute()


@pytest.mark.parametrize("suffix", WRITERS)
@pytest.mark.parametrize("error", [PermissionError("Access Denied"), OSError("Connection reset")])
def test_a_store_that_fails_is_not_taken_for_a_damaged_file(s3, monkeypatch, suffix, error):
    def fail(*_):
        raise error

    s3fs.S3FileSystem(**s3).pipe(f"lab/sound.{suffix}", WRITERS[suffix](numbered(9)))
    read = dtf_lab.read(f"s3://lab/sound.{suffix}", storage_options=s3)
    monkeypatch.setattr(s3fs.core.S3File, "_fetch_range", fail)
    with pytest.raises(DtfError, match=f"Cannot read .*{error}") as caught:
        read.compute(scheduler="threads")
    assert "corrupt" not in str(caught.value)
