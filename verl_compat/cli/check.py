"""``verl-compat check`` and ``verl-compat fix``."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import click

from verl_compat.catalog import RELEASES, parse_release
from verl_compat.check import output, rewriting
from verl_compat.check.findings import parse_rules
from verl_compat.check.settings import parse_range
from verl_compat.check.survey import Request, Survey, survey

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
        conclusion = list(map(output.printable, forecast.lines()))
    if lines := list(write(result.findings)):
        click.echo("\n".join(lines) + "\n" * (form == "text"))
    if form != "json":
        click.echo("\n".join([*output.summary(result), *conclusion]), err=form != "text")
    raise SystemExit(output.exit_status(result))


@click.command("fix")
@paths_argument
@click.option(
    "--to", metavar="RELEASE", help="Write this release's own spelling. Default: what works on every release."
)
@click.option("--diff", is_flag=True, help="Print the changes as a patch, and write nothing.")
@select_option
@ignore_option
def fix(paths: tuple[Path, ...], to: str | None, diff: bool, select: tuple[str, ...], ignore: tuple[str, ...]) -> None:
    """Rewrite the imports and config keys that have a certain replacement.

    Changes no other byte of the files under each PATH (default: this folder), and lists what is left for you.
    """
    target = None if to is None else parse_release(to)
    releases = frozenset([target] if target else RELEASES)
    request = Request(releases, parse_rules(select), parse_rules(ignore), target, written_for=frozenset(RELEASES))
    result = survey(paths or [Path()], request)
    imports_us = any(finding.edits and finding.rule.startswith("missing-") for finding in result.findings)
    fixed, files, failures = _apply(result, diff)
    if files and not diff:
        result = survey(paths or [Path()], request)  # lines have moved, and a fixed import shows what lay behind it
    left = [finding for finding in result.findings if not (diff and finding.edits)]
    lines = [*output.as_text(left), *failures]
    done = f"{'Would fix' if diff else 'Fixed'} {output.counted(fixed, 'problem')} in {output.counted(files, 'file')}."
    lines.append(f"{done} {len(left)} left for you.")
    if not target and imports_us:
        lines.append("Imports from verl_compat need verl-compat among the project's dependencies.")
    click.echo("\n".join(lines), err=diff)
    raise SystemExit(2 if failures else output.exit_status(result))


def _apply(result: Survey, diff: bool) -> tuple[int, int, list[str]]:
    """How many findings and files were fixed, and why some files could not be written."""
    fixed, files, failures = 0, 0, []
    for source in result.sources:
        text = rewriting.rewritten(source)
        if text == source.text:
            continue
        try:
            if diff:
                click.echo(b"".join(rewriting.diff(source, text)), nl=False)
            else:
                rewriting.write(source, text)
        except OSError as error:
            failures.append(output.printable(f"Cannot write {output.shown(source.path)}: {error.strerror or error}"))
        else:
            fixed, files = fixed + sum(bool(finding.edits) for finding in source.findings), files + 1
    return fixed, files, failures
