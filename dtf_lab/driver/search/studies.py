"""Optuna's side of a search: the study, and what it is told."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import socket
from typing import Any

import psutil

from dtf_lab.common.errors import ArgumentError, DtfError

_HIGHER_IS_BETTER = re.compile(r"acc(uracy)?\b|auc|precision|recall|f1|fbeta|r2|iou|similarity")
_DRIVER = "dtf_driver"


def optuna() -> Any:
    try:
        return importlib.import_module("optuna")
    except ImportError:
        raise ArgumentError('search needs Optuna: pip install "dtf_lab[search]".') from None


def checked(study: Any, metric: str, seed: int | None) -> Any:
    """The user's study, or a new one that runs the right way for the metric."""
    if study is None:
        direction = "maximize" if _HIGHER_IS_BETTER.search(metric.lower()) else "minimize"
        sampler = optuna().samplers.TPESampler(seed=seed, constant_liar=True)
        return optuna().create_study(direction=direction, sampler=sampler)
    if not isinstance(study, optuna().Study) or len(study.directions) != 1:
        raise ArgumentError("study must be an Optuna study with one direction.")
    return study


def maximizes(study: Any) -> bool:
    return bool(study.direction.name == "MAXIMIZE")


def ask(study: Any) -> Any:
    trial = study.ask()
    trial.set_user_attr(_DRIVER, [socket.gethostname(), os.getpid()])
    return trial


def tell(study: Any, trial: Any, result: float | BaseException) -> None:
    states = optuna().trial.TrialState
    if isinstance(result, optuna().TrialPruned):
        study.tell(trial, state=states.PRUNED)
    elif isinstance(result, BaseException):
        trial.set_user_attr("error", cause_of(result))
        study.tell(trial, state=states.FAIL)
    else:
        study.tell(trial, result)


def cause_of(error: BaseException) -> str:
    kind = "" if isinstance(error, DtfError) else f"{type(error).__name__}: "
    return kind + str(error).strip().split("\n", 1)[0]


def requeue_orphans(study: Any) -> None:
    """Trials that a dead process on this host left running are failed, and tried again."""
    states = optuna().trial.TrialState
    for trial in study.get_trials(deepcopy=False, states=[states.RUNNING]):
        host, pid = trial.user_attrs.get(_DRIVER, ("", 0))
        if host == socket.gethostname() and not psutil.pid_exists(pid):
            study.tell(trial.number, state=states.FAIL, skip_if_finished=True)
            study.enqueue_trial(trial.params)


def best_trial(study: Any) -> Any:
    with contextlib.suppress(ValueError):  # None has been completed.
        return study.best_trial
    return None
