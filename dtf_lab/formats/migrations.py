"""Bring the header of a stored model or checkpoint up to today's form.

Each step takes one format to the next, so a new format adds one function to the end of a list.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from dtf_lab.common.errors import DataError

Header = dict[str, Any]
Migration = Callable[[Header], None]


def _model_with_ids(manifest: Header) -> None:
    manifest["encoding"].setdefault("window_by", None)


def _model_with_ngrams(manifest: Header) -> None:
    """Only new kinds of column came."""


def _model_with_tables(manifest: Header) -> None:
    manifest["tables"] = []


def _codec_of(column: Header, form: str) -> str:
    kind = column["kind"]
    if form == "classes":
        return "classes"
    if kind in ("image", "ngrams", "hashed"):
        return kind
    if kind in ("id", "text"):
        return "ids" if kind == "id" else "strings" if form == "lone" else "category"
    return next((flag for flag in ("padded", "calendar", "robust") if column.get(flag)), "number")


def _model_with_named_codecs(manifest: Header) -> None:
    """Until then, whatever was empty or unknown was left out."""
    encoding = manifest["encoding"] = {"bounds": [], "readings": []} | manifest["encoding"]
    features = [c["name"] for f in encoding["fields"] if f["role"] == "x" for c in f["columns"]]
    encoding["altered"] = features if encoding.pop("transformed", False) else []
    manifest.update({"ids": [], "tables": [], "report": {}} | manifest)
    manifest["attributes"] = {"layers": {}, "variables": {}}
    for field in encoding["fields"]:
        for column in field["columns"]:
            column["codec"] = _codec_of(column, field["form"])


def _checkpoint_with_settings(header: Header) -> None:
    header["settings"] = None


def _checkpoint_with_fixed_shares(header: Header) -> None:
    header["fixed_shares"] = False


def _checkpoint_with_best_epoch(header: Header) -> None:
    header["recipe"] = 1
    header["position"]["marks"] = [[*mark[:5], 0] for mark in header["position"]["marks"]]


def _checkpoint_with_stripes(header: Header) -> None:
    header |= {"striped": False, "frozen": [], "frozen_digest": 0, "tables": [], "best_tables": []}
    header["position"]["marks"] = [[*mark, 1] for mark in header["position"]["marks"]]


def _checkpoint_with_names(header: Header) -> None:
    """Its arrays are named by their places, until the model that resumes gives them their names.

    It has neither its encoding nor its network, which `old_setups.py` makes up for.
    """
    order = {key: header.pop(key) for key in ("seed", "group_size", "fixed_shares", "striped")}
    order["splits_by_value"] = False
    header["setup"] = {
        "order": order | {"splits_first": True},
        "signature": header.pop("model"),
        "settings": header.pop("settings") or {},
        "data": header.pop("data"),
        "frozen_digest": header.pop("frozen_digest"),
        "network": {"version": header.pop("recipe")},
        "encoding": None,
    }
    header |= {"frozen": [*map(str, header["frozen"])], "checksums": [], "callbacks": []}
    header["lead"] = 0


_MODELS = [_model_with_ids, _model_with_ngrams, _model_with_tables, _model_with_named_codecs]
_CHECKPOINTS = [
    _checkpoint_with_settings,
    _checkpoint_with_fixed_shares,
    _checkpoint_with_best_epoch,
    _checkpoint_with_stripes,
    _checkpoint_with_names,
]
MODEL_FORMAT, CHECKPOINT_FORMAT = len(_MODELS) + 1, len(_CHECKPOINTS) + 1


def _update(header: Header, name: str, migrations: Sequence[Migration]) -> None:
    if header["format"] > len(migrations) + 1:
        raise DataError(
            f"{name} is in format {header['format']}, and this dtf_lab reads up to "
            f"{len(migrations) + 1}. Upgrade dtf_lab."
        )
    for migrate in migrations[header["format"] - 1 :]:
        migrate(header)


def update_model(manifest: Header, name: str) -> None:
    _update(manifest, name, _MODELS)


def update_checkpoint(header: Header, name: str) -> None:
    _update(header, name, _CHECKPOINTS)
