"""``verl-compat explain``."""

from __future__ import annotations

import click

from verl_compat.explanation import explain, near_names


@click.command()
@click.argument("name")
def command(name: str) -> None:
    """Tell the history of a dotted name, a short name or a config key.

    Needs no verl. Exits 1 if no release has had NAME.
    """
    found = explain(name)
    if not found:
        near = "".join(f"\n  {other}" for other in near_names(name))
        raise click.ClickException(f"No release has had {name!r}.{near and ' Did you mean:'}{near}")
    for heading, lines in found.items():
        click.secho(heading, bold=True)
        for line in lines:
            click.echo(f"  {line}")
