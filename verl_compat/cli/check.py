"""``verl-compat check``."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import click

from verl_compat.catalog import RELEASES, parse_release
from verl_compat.check import output
from verl_compat.check.findings import parse_rules
from verl_compat.check.settings import parse_range
from verl_compat.check.survey import Request, survey

paths_argument = click.argument("paths", nargs=-1, metavar="PATH...", type=click.Path(readable=False, path_type=Path))
select_option = click.option("--select", multiple=True, metavar="RULES", help="Use only these rules.")
ignore_option = click.option("--ignore", multiple=True, metavar="RULES", help="Leave these rules out.")


@click.command("check")
@paths_argument
@click.option(
    "--verl",
    metavar="SPEC",
    help="The releases to check: '>=0.7.1,<0.9', '0.6.1,0.9.1' or 'all'. "
    "Default: those that the project declares, else all.",
)
@click.option(
    "--from",
    "since",
    metavar="RELEASE",
    help="The release that you use now. Shows only what is new after it, grouped by cause.",
)
@click.option("--format", "form", type=click.Choice(list(output.FORMATS)), default="text", show_default=True)
@select_option
@ignore_option
def check(
    paths: tuple[Path, ...],
    verl: str | None,
    form: str,
    select: tuple[str, ...],
    ignore: tuple[str, ...],
    since: str | None,
) -> None:
    """Say what breaks on which verl release.

    Reads Python, launch scripts and YAML under each PATH (default: this folder). Runs nothing, and needs no verl.
    """
    releases = None if verl is None else parse_range(verl)
    since = None if since is None else parse_release(since)
    if since == RELEASES[-1] and releases is None:
        raise click.UsageError(f"No release after {since} is known. Name the ones to check with --verl.")
    result = survey(paths or [Path()], Request(releases, parse_rules(select), parse_rules(ignore), since=since))
    write, conclusion = output.FORMATS[form], []
    if since and form != "github":
        from verl_compat.launch.forecast import Forecast

        forecast = Forecast(result.findings, since, result.releases - {since})
        write = partial(output.as_text_by_cause if form == "text" else output.as_json, forecast=forecast.of)
        conclusion = list(map(output.printable, forecast.lines(paths or [Path()])))
    if lines := list(write(result.findings)):
        click.echo("\n".join(lines) + "\n" * (form == "text"))
    if form != "json":
        click.echo("\n".join([*output.summary(result), *conclusion]), err=form != "text")
    raise SystemExit(output.exit_status(result))
