"""How a cluster shows in a notebook: the panel where widgets work, and a table elsewhere."""

from __future__ import annotations

import importlib.util
from typing import Any

from dtf_lab.client.cluster import Cluster
from dtf_lab.notebook.session import Session
from dtf_lab.protocol.status import ClusterStatus
from dtf_lab.views import status_table

_WIDGET = "application/vnd.jupyter.widget-view+json"


def session_bundle(session: Session) -> dict[str, Any]:
    from IPython import get_ipython

    status = session.cluster.status() if session.cluster else ClusterStatus()
    shown: dict[str, Any] = {
        "text/plain": status_table.as_text(status),
        "text/html": status_table.as_html(status),
    }
    if hasattr(get_ipython(), "kernel") and importlib.util.find_spec("ipywidgets"):
        from dtf_lab.notebook.panel import Panel

        shown[_WIDGET] = Panel(session)._repr_mimebundle_()[_WIDGET]
    return shown


def bundle(cluster: Cluster) -> dict[str, Any]:
    from IPython import get_ipython

    shell = get_ipython()
    session = getattr(shell, "dtf_session", None)
    if session is None or session.cluster is not cluster:
        session = Session(shell.user_ns if shell else {}, cluster)
    return session_bundle(session)
