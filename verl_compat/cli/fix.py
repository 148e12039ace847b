"""``verl-compat fix``."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import click

from verl_compat.catalog import RELEASES, parse_release
from verl_compat.check import output, rewriting, writing
from verl_compat.check.findings import Source, parse_rules
from verl_compat.check.proof import Proof
from verl_compat.check.survey import Request, survey
from verl_compat.cli.check import ignore_option, paths_argument, select_option
from verl_compat.config.display import printable


@click.command("fix")
@paths_argument
@click.option(
    "--to", metavar="RELEASE", help="Write this release's own spelling. Default: what works on every release."
)
@click.option("--diff", is_flag=True, help="Print the changes as a patch, and write nothing.")
@select_option
@ignore_option
def command(paths: Sequence[Path], to: str | None, diff: bool, select: Sequence[str], ignore: Sequence[str]) -> None:
    """Rewrite the imports and config keys that have a certain replacement.

    Changes no other byte of the files under each PATH (default: this folder), and lists what is left for you.
    """
    paths, target = paths or [Path()], None if to is None else parse_release(to)
    releases = frozenset([target] if target else RELEASES)
    request = Request(releases, parse_rules(select), parse_rules(ignore), target, written_for=frozenset(RELEASES))
    result = survey(paths, request)
    proof = Proof(result.sources, paths, target)
    edited, unwritten = _apply(result.sources, paths, proof, diff)
    fixed = [finding for source in edited for finding in source.findings if finding.edits]
    if edited and not diff:
        result = survey(paths, request)  # lines have moved, and a fixed import shows what lay behind it
    left = [finding for finding in result.findings if not (diff and finding.edits)]
    for finding in left:
        if reason := proof.withdrawn.get((finding.path, finding.subject)):
            finding.edits, finding.advice = (), f"{finding.advice} Not rewritten: {reason}.".lstrip()
    lines = [*output.as_text(left)]
    lines += [printable(f"Cannot write {output.shown(path)}: {cause}") for path, cause in unwritten.items()]
    counts = f"{output.counted(len(fixed), 'problem')} in {output.counted(len(edited), 'file')}"
    lines.append(f"{'Would fix' if diff else 'Fixed'} {counts}. {len(left)} left for you.")
    if not target and any(finding.rule.startswith("missing-") for finding in fixed):
        lines.append("Imports from verl_compat need verl-compat among the project's dependencies.")
    click.echo("\n".join(lines), err=diff)
    raise SystemExit(2 if unwritten else output.exit_status(result))


def _apply(
    sources: list[Source], paths: Sequence[Path], proof: Proof, diff: bool
) -> tuple[list[Source], dict[Path, str]]:
    """The files that were fixed, and why some could not be written. What depends on one of those stays too."""
    unwritten = {}
    for source in filter(_has_edits, sources):
        if reason := writing.why_not_ours(source, paths):
            proof.withdraw(source.findings, reason)
        elif not diff and (reason := writing.why_not_writable(source)):
            proof.withdraw(source.findings, reason)
            unwritten[source.path] = reason
    while True:
        proof.settle()
        edited = list(filter(_has_edits, sources))
        try:
            if diff:
                _show(edited)
            else:
                writing.write_all(edited)
        except writing.WriteError as error:
            proof.withdraw(error.source.findings, str(error))
            unwritten[error.source.path] = str(error)
        else:
            return edited, unwritten


def _show(sources: list[Source]) -> None:
    for source in sources:
        patch = rewriting.diff(source)
        click.echo(patch.text, nl=False)
        if not patch.applies:
            cause = f"The patch for {output.shown(source.path)} hides a likely secret or a control character"
            click.echo(printable(f"{cause}, so git cannot apply it. Run fix without --diff."), err=True)


def _has_edits(source: Source) -> bool:
    return any(finding.edits for finding in source.findings)
