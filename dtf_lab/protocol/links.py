"""The dashboard page's address, as a browser must ask for it."""

from __future__ import annotations

from distributed import Client
from distributed.comm.addressing import get_address_host
from distributed.utils import format_dashboard_link

from dtf_lab.protocol import network
from dtf_lab.protocol.records import Page


def scheduler_host(client: Client) -> str:
    address = client.scheduler.address
    return network.LOOPBACK if address.startswith("inproc") else str(get_address_host(address))


def page_link(client: Client, page: Page) -> str | None:
    return link_at(scheduler_host(client), page)


def link_at(host: str, page: Page) -> str | None:
    """Dask's link template, with the page's path in place of `/status`."""
    if page.problem:
        return None
    base = format_dashboard_link(host, page.port).removesuffix("/status").rstrip("/")
    prefix, name = page.path.rsplit("/", 1)
    return f"{base.removesuffix(prefix)}{prefix}/{name}"
