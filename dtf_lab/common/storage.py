"""Files on any fsspec store, written so that a reader sees all of one or none of it."""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Mapping
from typing import Any

import fsspec
from fsspec.implementations.local import LocalFileSystem

from dtf_lab.common.errors import ArgumentError, DtfError
from dtf_lab.common.logs import tolerating

PARTIAL = ".partial"


def redacted(url: object) -> str:
    """A URL fit for messages: without its password or query, where keys may hide."""
    text = re.sub(r"://[^/]*@", "://", str(url))
    return re.sub(r"\?[\w.-]+=.*", "", text) if "://" in text else text


def _missing_hdfs(error: Exception) -> DtfError:
    needs = [
        name
        for name in ("JAVA_HOME", "HADOOP_HOME", "CLASSPATH", "ARROW_LIBHDFS_DIR")
        if not os.environ.get(name)
    ]
    unset = f" Not set here: {', '.join(needs)}." if needs else ""
    return ArgumentError(
        f"hdfs:// needs Hadoop's libhdfs and a Java runtime on every host that reads ({error})."
        f"{unset} Without them, use webhdfs://namenode:9870/path."
    )


def filesystem(url: Any, options: Mapping[str, Any] | None) -> tuple[Any, str]:
    text = os.fspath(url) if isinstance(url, os.PathLike) else url
    if not isinstance(text, str):
        raise ArgumentError(f"Expected a path or URL, not {type(url).__name__}.")
    try:
        store, path = fsspec.core.url_to_fs(text, **(options or {}))
    except (ImportError, ValueError, OSError) as error:
        if text.startswith("hdfs://"):
            raise _missing_hdfs(error) from None
        raise ArgumentError(f"Cannot open {redacted(text)}: {error}") from None
    return store, path.rstrip("/") or "/"


def _holds_objects(store: Any) -> bool:
    """Object stores have no folders, and show a file only once all of it is there."""
    protocols = {store.protocol} if isinstance(store.protocol, str) else set(store.protocol)
    return bool(protocols & {"s3", "gs", "gcs", "abfs", "az"})


def make_folder(store: Any, path: str) -> None:
    # On S3 this would try to create the bucket, which keys that are limited to a prefix may not.
    if not _holds_objects(store):
        store.makedirs(path, exist_ok=True)


def remove(store: Any, path: str) -> None:
    """Unlike `rm`, this does not take brackets in the path for a glob."""
    try:
        store.rm_file(path)
    except NotImplementedError:
        store.rm(path)


def write(store: Any, path: str, content: bytes) -> None:
    """Write beside the target, then rename over it."""
    if _holds_objects(store):
        store.pipe_file(path, content)
        return
    partial = f"{path}.{uuid.uuid4().hex}{PARTIAL}"
    try:
        with store.open(partial, "wb") as file:
            file.write(content)
            if isinstance(store, LocalFileSystem):
                file.flush()
                os.fsync(file.fileno())
        if isinstance(store, LocalFileSystem):
            os.replace(partial, path)
        else:
            if "hdfs" in str(store.protocol) and store.exists(path):
                remove(store, path)  # HDFS does not rename over a file.
            store.mv(partial, path)
    except BaseException:
        with tolerating("remove a partial file", Exception):
            remove(store, partial)
        raise
