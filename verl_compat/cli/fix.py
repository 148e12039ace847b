"""``verl-compat fix``."""

from __future__ import annotations

from pathlib import Path

import click

from verl_compat.catalog import RELEASES, parse_release
from verl_compat.check import output, rewriting
from verl_compat.check.findings import parse_rules
from verl_compat.check.survey import Request, Survey, survey
from verl_compat.cli.check import ignore_option, paths_argument, select_option


@click.command("fix")
@paths_argument
@click.option(
    "--to", metavar="RELEASE", help="Write this release's own spelling. Default: what works on every release."
)
@click.option("--diff", is_flag=True, help="Print the changes as a patch, and write nothing.")
@select_option
@ignore_option
def command(
    paths: tuple[Path, ...], to: str | None, diff: bool, select: tuple[str, ...], ignore: tuple[str, ...]
) -> None:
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
