"""Findings as text, JSON or GitHub annotations. What comes from a user's file stays text in each."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from verl_compat.catalog import RELEASES, history, span
from verl_compat.catalog.releases import in_order
from verl_compat.check.findings import UNCHECKED, Finding
from verl_compat.check.survey import Survey
from verl_compat.config.display import printable as printable, without_commands as without_commands

#: What `verl-compat run --from` does about a finding.
OfRun = Callable[[Finding], str | None]


def shown(path: Path) -> str:
    here = Path.cwd()
    return os.fspath(path.relative_to(here) if path.is_relative_to(here) else path)


def as_text(findings: Iterable[Finding]) -> Iterator[str]:
    for finding in findings:
        tags = f"{finding.severity}[{finding.rule}]{' [*]' if finding.edits else ''}"
        yield printable(f"{shown(finding.path)}:{finding.line}:{finding.column}: {tags} {finding.headline}")
        if finding.advice:
            yield printable(f"  help: {finding.advice}")


def as_json(findings: Iterable[Finding], forecast: OfRun | None = None) -> Iterator[str]:
    rows = [
        {
            "path": shown(finding.path),
            "line": finding.line,
            "column": finding.column,
            "rule": finding.rule,
            "severity": finding.severity,
            "subject": finding.subject,
            "fails_on": in_order(finding.fails_on),
            "message": finding.message,
            "fixable": bool(finding.edits),
            **({"run": forecast(finding)} if forecast else {}),
        }
        for finding in findings
    ]
    yield json.dumps(rows, indent=2).replace("##[", "#\\u0023[")


def as_github(findings: Iterable[Finding]) -> Iterator[str]:
    for finding in findings:
        file = printable(shown(finding.path)).replace("%", "%25").replace(":", "%3A").replace(",", "%2C")
        place = f"file={file},line={finding.line},col={finding.column},title=verl-compat ({finding.rule})"
        yield f"::{finding.severity} {place}::{printable(finding.message).replace('%', '%25')}"


FORMATS: dict[str, Callable[[Iterable[Finding]], Iterator[str]]] = {
    "text": as_text,
    "json": as_json,
    "github": as_github,
}


def summary(survey: Survey) -> Iterator[str]:
    """The result for each release, and the range that the project supports."""
    findings = survey.findings
    yield from (printable(f"Skipped a copy of verl: {shown(path)}") for path in survey.vendored)
    if not survey.file_count:
        yield "Found no Python, shell or YAML files to check."
        return
    supported = []
    for release in in_order(survey.releases):
        severities = [finding.severity for finding in findings if release in finding.fails_on]
        counts = [counted(severities.count(kind), kind) for kind in ("error", "warning") if kind in severities]
        supported += [release] if "error" not in severities else []
        yield f"  verl {release}  {', '.join(counts) or 'ok'}"
    fixable = sum(bool(finding.edits) for finding in findings)
    total = f"Found {counted(len(findings), 'problem')} in {counted(survey.file_count, 'file')}."
    yield total + (f" [*] {fixable} fixable with `verl-compat fix`." if fixable else "")
    if survey.since:
        yield f"Left out {counted(survey.old_count, 'problem')} that verl {survey.since} has too."
    if survey.declared:
        yield f"Declares verl {span(survey.declared)}."
    yield _conclusion(survey, supported)


def _conclusion(survey: Survey, clean: list[str]) -> str:
    """It says "Supports" only of a project that was understood and judged in full."""
    gaps = {"file": len(survey.unreadable), "place": sum(finding.rule == UNCHECKED for finding in survey.findings)}
    unknown = " and ".join(counted(count, noun) for noun, count in gaps.items() if count)
    limit = "" if survey.releases >= set(RELEASES) else f" (checked: {span(survey.releases)})"
    if not unknown and not survey.since:
        return f"Supports {f'verl {span(clean)}' if clean else 'no verl release'}{limit}."
    errors = "new errors" if survey.since else "errors"
    if not clean:
        return f"Each release has {errors}{limit}{f', and {unknown} could not be checked' * bool(unknown)}."
    return f"No {errors} on verl {span(clean)}{limit}{f', but {unknown} could not be checked' * bool(unknown)}."


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def exit_status(survey: Survey) -> int:
    return 2 if survey.unreadable else 1 if survey.sources else 0


def as_text_by_cause(findings: Iterable[Finding], forecast: OfRun) -> Iterator[str]:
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
                tags = " [*]" * bool(one.edits) + (f" (run {answer})" if (answer := forecast(one)) else "")
                yield printable(f"    {shown(one.path)}:{one.line}:{one.column}{tags}")


def _cause(finding: Finding) -> str:
    """The module, or the section of the config, that went as a whole. Otherwise the subject."""
    if finding.rule == UNCHECKED:
        return "not understood"
    if finding.rule == "missing-module":
        return history.to_path(finding.subject).partition(":")[0]
    if finding.rule.endswith("-key") or finding.rule == "config-read":
        # Here, since a project that has only Python may not need the translator.
        from verl_compat.config.moves import spellings
        from verl_compat.config.removals import gone_decision
        from verl_compat.config.tree import lineage

        outermost_first = reversed(list(lineage(finding.subject)))
        return next((name for name in outermost_first if spellings(name) or gone_decision(name)), finding.subject)
    return finding.subject
