"""Findings as text, gathered by what causes them, so that a large project sees its short list first."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from verl_compat.catalog import history, span
from verl_compat.check.findings import Finding
from verl_compat.check.output import OfRun, counted, printable, shown
from verl_compat.check.rules import UNCHECKED
from verl_compat.config.moves import spellings
from verl_compat.config.removals import gone_verdict
from verl_compat.config.tree import lineage


def as_text(findings: Iterable[Finding], outlook: OfRun = lambda _: None) -> Iterator[str]:
    """The causes, errors and the commonest first, and then each one's advice and places."""
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.rule, _cause(finding)), []).append(finding)
    ordered = sorted(groups.items(), key=lambda group: (group[1][0].severity, -len(group[1]), group[0]))
    headings = []
    for number, ((rule, cause), found) in enumerate(ordered, 1):
        releases = span(set().union(*(finding.fails_on for finding in found)))
        where = f"{counted(len(found), 'place')}{f', on {releases}' if releases else ''}"
        headings.append(printable(f"{number}. {found[0].severity}[{rule}] {cause}: {where}"))
    yield from headings
    for heading, (_, found) in zip(headings, ordered, strict=True):
        yield from ("", heading)
        by_message: dict[str, list[Finding]] = {}
        for finding in found:
            by_message.setdefault(finding.message, []).append(finding)
        for message, same in by_message.items():
            yield printable(f"  {message}")
            for one in same:
                tags = " [*]" * bool(one.edits) + (f" (run {answer})" if (answer := outlook(one)) else "")
                yield printable(f"    {shown(one.path)}:{one.line}:{one.column}{tags}")


def _cause(finding: Finding) -> str:
    """The module, or the section of the config, that went as a whole. Otherwise the subject."""
    if finding.rule == UNCHECKED:
        return "not understood"
    if finding.rule == "missing-module":
        return history.to_path(finding.subject).partition(":")[0]
    if finding.rule.endswith("-key") or finding.rule == "config-read":
        outermost_first = reversed(list(lineage(finding.subject)))
        return next((name for name in outermost_first if spellings(name) or gone_verdict(name)), finding.subject)
    return finding.subject
