"""The planner's own choices. `tests/features/test_plans.py` checks that options are obeyed."""

import dataclasses
from dataclasses import replace

import numpy as np
import pytest

import dtf_lab
from dtf_lab import DtfError
from dtf_lab.data.options import FeedOptions
from dtf_lab.formats import plans
from dtf_lab.models.base import DataFacts
from dtf_lab.models.user import UserModel
from dtf_lab.networks.state import Division, StepFacts
from dtf_lab.plan.options import INHERITED, FitOptions
from dtf_lab.plan.plan import Plan
from dtf_lab.plan.resolve import Facts, resolve

OF_ONE_CALL = {
    *("epochs", "initial_epoch", "time_limit", "steps_per_epoch", "seed", "transform", "folds"),
    *("validation_data", "validation_steps", "validation_freq", "callbacks", "name", "verbose"),
    *("mode", "local_steps", "workers", "checkpoint_dir", "storage_options"),
}
IN_THE_ENCODING = {
    *("label", "weight", "features", "normalize", "window", "window_by", "ids", "categories"),
    *("calendar", "text", "max_length", "hash_ids", "images"),
}


def plan_of(model=None, rows=100_000, facts=None, **given):
    known = Facts(data=DataFacts(rows=rows, row_bytes=16), workers=4)
    return resolve(given, model or UserModel(), replace(known, **facts or {}))


def test_every_option_says_what_a_continued_fit_does_with_it():
    groups = [set(INHERITED), OF_ONE_CALL, IN_THE_ENCODING]
    assert sorted(name for group in groups for name in group) == sorted(
        {*FitOptions.names(), *FeedOptions.names()}
    )


def test_a_continued_fit_keeps_its_options_until_a_call_says_otherwise():
    given = {"batch_size": 7, "shuffle": False, "validation_split": 0.3, "validation_by": "day"}
    second = plan_of(facts={"previous": plan_of(**given)})
    third = plan_of(facts={"previous": second}, batch_size=None, validation_split=0)
    assert (second.batch_size, second.feed.shuffle) == (7, False)
    assert (second.holdout.share, second.holdout.by) == (0.3, "day")
    assert (third.batch_size, third.feed.shuffle, third.holdout.shares(1)) == (256, False, [])
    with_data = plan_of(facts={"previous": second}, validation_data=True)
    assert (with_data.holdout.shares(1), with_data.holdout.by) == ([], None)


def test_an_ensemble_goes_on_with_its_folds_or_with_the_validation_that_is_given():
    facts = {"previous": plan_of(folds=3), "members": 3}
    assert plan_of(facts=facts).holdout.folds == plan_of(facts=facts, folds=3).holdout.folds == 3
    split = plan_of(facts=facts, validation_split=0.2)
    assert (split.members, split.holdout.folds, split.holdout.share) == (3, None, 0.2)
    with pytest.raises(DtfError, match="folds needs a new model"):
        plan_of(facts=facts, folds=2)


@pytest.mark.parametrize(
    ("rows", "given", "workers"),
    [(5000, {}, 1), (50_000, {}, 4), (5000, {"mode": "sync"}, 4), (5000, {"epochs": 3}, 4)],
)
def test_a_built_in_model_takes_one_worker_for_a_small_table(rows, given, workers):
    assert plan_of(dtf_lab.tabular(), rows, **given).workers == workers


def test_a_step_that_makes_its_own_updates_gets_local_mode_unless_another_is_asked_for():
    facts = {"step": StepFacts(applies_updates=True, work=1e9, division=Division("it has two"))}
    assert plan_of(facts=facts).mode == plan_of(facts=facts, mode="sync", workers=1).mode == "local"
    with pytest.raises(DtfError, match="Use mode='local'"):
        plan_of(facts=facts, mode="sync")


@pytest.mark.parametrize("model", [UserModel(), dtf_lab.tabular(), dtf_lab.recommender("u", "i")])
def test_an_update_keeps_its_rows_when_a_fit_resumes_on_other_workers(model):
    first = plan_of(model, rows=10**6)
    resumed = plan_of(model, rows=10**6, facts={"resumed": first, "workers": 8})
    assert (resumed.batch_size, resumed.workers) == (first.batch_size, 8)


@pytest.mark.parametrize(("rows", "size"), [(900, 32), (20_000, 100), (10**6, 500), (10**9, 4096)])
def test_a_tables_batch_follows_its_rows_and_not_the_workers(rows, size):
    assert {plan_of(rows=rows, facts={"workers": n}).batch_size for n in (1, 3, 16)} == {size}


def test_a_checkpoint_with_a_batch_for_each_worker_keeps_its_updates_through_two_resumes():
    plan = replace(plan_of(), batch_size=12, batches_per_update=3, workers=3)
    for _ in range(2):
        plan = plan_of(facts={"resumed": plan}, batch_size=4)
        assert (plan.batch_size, plan.batches_per_update) == (12, 3)
    assert plan_of(facts={"resumed": plan}, batch_size=5).batch_size == 5


def test_a_stored_plan_opens_without_the_fields_that_a_later_release_adds():
    plan = plan_of(dtf_lab.tabular(), class_weight={np.int64(1): np.float32(2), "a": 3})
    stored = plans.to_json(plan)
    assert plans.from_json(stored).inherited == {"class_weight": {1: 2.0, "a": 3}}
    for field in dataclasses.fields(Plan):
        opened = plans.from_json({name: one for name, one in stored.items() if name != field.name})
        assert getattr(opened, field.name) == getattr(Plan(), field.name)


def test_validation_data_sets_an_inherited_split_aside_for_one_call_only():
    first = plan_of(validation_split=0.2)
    second = plan_of(facts={"previous": first}, validation_data=True)
    third = plan_of(facts={"previous": second})
    assert [plan.holdout.share for plan in (first, second, third)] == [0.2, 0.0, 0.2]
    with pytest.raises(DtfError, match="folds needs a new model"):
        plan_of(facts={"previous": first}, folds=2)
