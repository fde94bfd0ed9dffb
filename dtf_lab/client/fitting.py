"""`fit`, from the caller's arguments to a job. Importing this loads TensorFlow."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dtf_lab.client.job import Job
from dtf_lab.client.trained import TrainedModel, trained_from
from dtf_lab.driver.fit import Fit
from dtf_lab.driver.options import FitOptions
from dtf_lab.driver.request import Earlier, FitRequest
from dtf_lab.model.blueprint import Blueprint
from dtf_lab.protocol.errors import TrainingFailed


def request_for(model: Any, data: Any, given: Mapping[str, Any]) -> FitRequest:
    fit, options = FitOptions.parse(given)
    if not isinstance(model, TrainedModel):
        return FitRequest.checked(Blueprint.of(model), None, data, fit, options)
    earlier = Earlier(model._encoding, model.history.to_dict("records"))
    return FitRequest.checked(
        Blueprint.of(model.model, model._function), earlier, data, fit, options
    )


def job_for(fit: Fit) -> Job[TrainedModel]:
    def work() -> TrainedModel:
        try:
            fit.run()
        except TrainingFailed as failure:
            failure.trained = (outcome := fit.outcome()) and trained_from(outcome)
            raise
        outcome = fit.outcome()
        assert outcome is not None
        return trained_from(outcome, fit.model)

    return Job("fit", work, fit.remote.stop)
