"""Set a scheduler up: `dask scheduler --preload dtf_lab`, or at the first `start`."""

from __future__ import annotations

from typing import Any

from dtf_lab.plugins import rpc
from dtf_lab.plugins.scheduler import Controller
from dtf_lab.records import Page


def install(scheduler: Any) -> None:
    if rpc.PLUGIN in scheduler.plugins:
        return
    controller = Controller(scheduler)
    scheduler.add_plugin(controller)
    try:
        from dtf_lab.dashboard import mount

        controller.page = mount.mount(scheduler, controller)
    except Exception as error:  # The page leans on Dask's internals; training does not.
        controller.page = Page(problem=f"{type(error).__name__}: {error}")
