"""A fit's data, made ready once: the rows to train on, and those to validate on."""

from __future__ import annotations

import threading
from dataclasses import replace

from distributed import Client

from dtf_lab.data.engines import DaskEngine
from dtf_lab.data.pipeline import Pipeline
from dtf_lab.driver.request import FitRequest


class Intake:
    def __init__(self, client: Client, request: FitRequest) -> None:
        self._engine, self._request = DaskEngine(client), request
        self.pipelines: list[Pipeline] = []
        self._ready = False

    @property
    def training(self) -> Pipeline:
        return self.pipelines[0]

    @property
    def validation(self) -> Pipeline | None:
        return self.pipelines[1] if len(self.pipelines) > 1 else None

    def prepare(self, group_bytes: int, stop: threading.Event, seed: int | None = None) -> None:
        """`seed` is that of the checkpoint which the fit resumes from."""
        if self._ready:
            return
        request, options = self._request, self._request.options
        encoding = request.earlier.encoding if request.earlier else None
        self.pipelines = [Pipeline(request.source, options, self._engine, stop, encoding)]
        training = self.training
        if seed is not None and options.seed is None:
            training.seed = seed
        training.prepare(group_bytes)
        if request.validation:
            options = replace(options, shuffle=False)
            validation = Pipeline(
                request.validation, options, self._engine, stop, training.encoding
            )
            self.pipelines.append(validation)
            validation.fill_gaps_from = training
            validation.prepare(group_bytes)
        self._ready = True

    def forget(self) -> None:
        for pipeline in self.pipelines:
            pipeline.forget()

    def close(self) -> None:
        for pipeline in self.pipelines:
            pipeline.close()
