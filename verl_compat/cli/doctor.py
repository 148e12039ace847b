"""``verl-compat doctor``."""

from __future__ import annotations

import json
import warnings

import click

from verl_compat.catalog import parse_release
from verl_compat.doctor.examination import Report, examine, examine_keep, examine_move, pip_line
from verl_compat.errors import VerlCompatWarning


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--to", metavar="RELEASE", help="Say what else must move for this release to work here.")
@click.option("--keep", metavar="VERL", help="Say whether `run --keep` can work here with this folder or release.")
def command(as_json: bool, to: str | None = None, keep: str | None = None) -> None:
    """Say which verl is here, what works, and how to fix the rest.

    Exits 1 on a fault, or if there is no verl. With --to, it exits 1 if more than verl must move.
    """
    if to is not None and keep is not None:
        raise click.UsageError("Give --to or --keep. --keep is about the verl that is installed now.")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", VerlCompatWarning)
        if keep is not None:
            report = examine_keep(keep)
        else:
            report = examine() if to is None else examine_move(parse_release(to))
    report.notes += [str(warning.message) for warning in caught if warning.category is VerlCompatWarning]
    if as_json:
        click.echo(json.dumps(_as_data(report), indent=2))
    else:
        _show(report)
    raise SystemExit(bool(report.faults))


def _as_data(report: Report) -> dict[str, object]:
    verl = report.verl
    return {
        "verl": verl and {"version": str(verl.version), "release": verl.release, "path": str(verl.path)},
        "to": report.target,
        "keep": report.kept and {"release": report.kept.release, "path": str(report.kept.folder / "verl")},
        "neighbours": report.neighbours,
        "modules": report.modules,
        "features": report.features,
        "faults": [
            {"problem": fault.problem, "fix": pip_line(fault) if fault.install or fault.reinstall else None}
            for fault in report.faults
        ],
        "fix": report.fix,
        "notes": report.notes,
    }


def _show(report: Report) -> None:
    def line(label: str, colour: str, text: str) -> None:
        click.echo(f"  {click.style(label.ljust(6), fg=colour)} {text}")

    if report.verl:
        click.secho(f"verl {report.verl.version} at {report.verl.path}", bold=True)
    if report.kept:
        verdict = "cannot work here yet" if report.faults else "can work here"
        click.secho(f"Keeping verl {report.kept.release} at {report.kept.folder / 'verl'} {verdict}.", bold=True)
    if report.target:
        click.secho(f"For verl {report.target}:", bold=True)
    if report.neighbours:
        line("beside", "blue", ", ".join(f"{name} {version}" for name, version in report.neighbours.items()))
    for module, error in report.modules.items():
        line(*(("fails", "red", f"{module}: {error}") if error else ("ok", "green", module)))
    for label, wanted in (("has", True), ("lacks", False)):
        if names := [feature for feature, present in report.features.items() if present is wanted]:
            line(label, "blue", ", ".join(names))
    for note in report.notes:
        line("note", "yellow", note)
    for fault in report.faults:
        line("fault", "red", fault.problem)
    heading = "To fix" if not report.target else "To move" if report.faults else "Nothing else must move"
    click.secho(f"\n{heading}:\n  {report.fix}" if report.fix else "\nNo faults.", bold=True)
