"""The command that Dask finds. Every `dask` command imports this, so it loads nothing heavy."""

from __future__ import annotations

import sys

import click


@click.command(add_help_option=False, context_settings={"ignore_unknown_options": True})
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def dtf(arguments: tuple[str, ...]) -> None:
    """Train and predict with dtf_lab."""
    from dtf_lab.command_line.main import main

    sys.exit(main(list(arguments)))
