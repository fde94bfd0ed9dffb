"""Bring the header of a stored model or checkpoint up to today's form.

Each step takes one format to the next, so a new format adds one function to the end of a list.
"""

from __future__ import annotations

import ast
import contextlib
from collections.abc import Callable, Sequence
from typing import Any

from dtf_lab.common.errors import DataError

Header = dict[str, Any]
Migration = Callable[[Header], None]


def _model_with_ids(manifest: Header) -> None:
    manifest["encoding"].setdefault("window_by", None)


def _model_with_ngrams(manifest: Header) -> None:
    """Format 3 only added kinds of column."""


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
    """Format 4 left out whatever was empty or unknown."""
    encoding = manifest["encoding"] = {"bounds": [], "readings": []} | manifest["encoding"]
    features = [c["name"] for f in encoding["fields"] if f["role"] == "x" for c in f["columns"]]
    encoding["altered"] = features if encoding.pop("transformed", False) else []
    manifest.update({"ids": [], "tables": [], "report": {}} | manifest)
    manifest["attributes"] = {"layers": {}, "variables": {}}
    for field in encoding["fields"]:
        for column in field["columns"]:
            column["codec"] = _codec_of(column, field["form"])


def _model_with_plan(manifest: Header) -> None:
    """Format 5 kept a fit's options only as the text that its run's record shows."""
    report = manifest["report"]
    shown, plain_loss = report.get("run", {}).get("options", {}), report.pop("plain_loss", False)
    model = report.pop("spec", None) or {"name": "user", "plain_loss": plain_loss}
    report["extra_batches"] = report.pop("lead", 0)
    if model.get("metrics") == "null":
        model["metrics"] = "[]"
    if model["name"] == "forecaster":
        altered = [model["label"]] if "transform" in shown else []
        manifest["encoding"] |= {"bounds": [], "altered": altered}
    inherited = {name: shown[name] for name in shown.keys() & {"validation_by"}}
    for name in shown.keys() & {"batch_size", "shuffle", "class_weight", "validation_split"}:
        with contextlib.suppress(ValueError, SyntaxError):  # Such as a text that was cut short.
            inherited[name] = ast.literal_eval(shown[name])
    if "folds" in shown:
        model = {"name": "ensemble", "member": model}
    manifest["plan"] = {"model": model, "inherited": inherited}


def _model_with_batches_per_update(manifest: Header) -> None:
    """Format 7 only added to the plan. A further fit takes `batch_size` for a whole update."""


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

    It has neither its encoding nor its network, which `old_checkpoints.py` makes up for.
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


def _checkpoint_with_plan(header: Header) -> None:
    """Format 6 kept a few of the plan's decisions, and listed every option of the data."""
    setup = header.pop("setup")
    data, settings, network = setup["data"], setup["settings"], setup["network"] or {}
    is_before_6 = setup["encoding"] is None
    if not is_before_6:
        usual = {"shuffle": "True", "normalize": "False"}
        data = {key: one for key, one in data.items() if one and one != usual.get(key, "None")}
    if "horizon" in settings:  # A forecaster's rows are its windows.
        windows = {"past": "past values", "known": "known steps"}
        data |= {"label": "future values", "features": str(windows)}
    version = network.get("version")
    had_prior = (network.get("pace") or {}).get("most_steps") == 400  # Only then was it so short.
    header["plan"] = {
        "data": {"rows": setup.get("rows", 0), "returning": 0.0 if had_prior else 1.0},
        "needs": {"literal": is_before_6},
        "holdout": {
            "usual": network.get("held_share", 0.1 if version == 3 else 0.15),
            "by_value": setup["order"]["splits_by_value"],
        },
        "order": setup["order"],
        "batch_size": int(settings.get("batch_size", 256 if is_before_6 else 0)),
        "shards_tables": bool(header["tables"]),
    }
    header["identity"] = {
        "signature": setup["signature"],
        "settings": settings,
        "data": data,
        "frozen_digest": setup["frozen_digest"],
    }
    configs = {key: network.get(key) for key in ("config", "compile_config", "undecayed")}
    header["network"] = {"version": version, "configs": configs} if network else None
    header["encoding"], header["extra_batches"] = setup["encoding"], header.pop("lead")
    # This network had no AUC yet, so its epoch's metrics so far cannot be added to today's.
    header["has_tally"] = not (is_before_6 and version == 3)


def _checkpoint_with_divided_batches(header: Header) -> None:
    """In format 7, each worker added a batch to an update, and a tally ended in the plain logs."""
    plan = header["plan"]
    if plan.get("mode") == "sync" and (workers := plan.get("workers")):
        plan["batches_per_update"] = workers
        plan["batch_size"] *= 1 if plan["data"].get("is_dataset") else workers
    header["tally_arrays"], header["last_batch"] = -1 if header.pop("has_tally", True) else 0, []


_MODELS = [
    _model_with_ids,
    _model_with_ngrams,
    _model_with_tables,
    _model_with_named_codecs,
    _model_with_plan,
    _model_with_batches_per_update,
]
_CHECKPOINTS = [
    _checkpoint_with_settings,
    _checkpoint_with_fixed_shares,
    _checkpoint_with_best_epoch,
    _checkpoint_with_stripes,
    _checkpoint_with_names,
    _checkpoint_with_plan,
    _checkpoint_with_divided_batches,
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
