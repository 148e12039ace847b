"""``verl-compat run``."""

from __future__ import annotations

import os
import sys

import click

from verl_compat.aliases.propagation import LIKE
from verl_compat.aliases.source import ALLOW_LOSS, SOURCE
from verl_compat.catalog import parse_release
from verl_compat.check import absence
from verl_compat.check.launch.configs import Program
from verl_compat.check.output import printable
from verl_compat.detection import detect
from verl_compat.errors import UnavailableError
from verl_compat.native import lookup
from verl_compat.running import same_numbers, start
from verl_compat.running.plan import plan


@click.command(
    "run",
    context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True},
    options_metavar="[OPTIONS] (SCRIPT | -m MODULE)",
)
@click.option(
    "--from", "source", metavar="RELEASE", help="The release that the program and its overrides were written for."
)
@click.option("--like", metavar="RELEASE", help="Take that release's optimizer steps, and log its curves.")
@click.option("--allow-loss", is_flag=True, help="Start even if a setting's effect cannot be carried over.")
@click.option("-m", "is_module", is_flag=True, hidden=True)
@click.argument("words", nargs=-1, metavar="[ARG]...", type=click.UNPROCESSED)
def command(source: str | None, like: str | None, allow_loss: bool, is_module: bool, words: tuple[str, ...]) -> None:
    """Run unmodified code on the installed verl.

    Starts a Python script or module with aliases on and its Hydra overrides translated. The job takes this
    process's place, so its exit status and signals are its own.
    """
    if not words or words[0].startswith("-"):
        raise click.UsageError(f"No such option: {printable(words[0])}" if words else "Give a SCRIPT or -m MODULE.")
    program, *arguments = words
    source = source and parse_release(source)
    like = None if like is None else same_numbers.check_release(like, arguments)
    if not is_module:
        _check_script(program)
    start.search_like_python(None if is_module else program)
    version = detect().version
    if is_module and program.startswith("verl.") and not lookup.exists(program):
        raise UnavailableError(f"verl {version} has no {printable(program)}. {absence.advice(program)}")
    translated, contracts = plan(Program(program, is_module), arguments, source, like)
    for line in (*translated.changes, *(f"lost: {loss}" for loss in translated.losses)):
        click.echo(printable(f"verl-compat: {line}"), err=True)
    if translated.losses and not allow_loss:
        advice = f"The job would not mean the same on verl {version}. Mend what is lost, or pass --allow-loss."
        click.echo(f"verl-compat: Not started. {advice}", err=True)
        raise SystemExit(1)
    for name in (SOURCE, ALLOW_LOSS):
        os.environ.pop(name, None)
    variables = {LIKE: like, SOURCE: contracts, ALLOW_LOSS: contracts and allow_loss and "1"}
    os.environ.update({name: value for name, value in variables.items() if value})
    program = translated.module or program
    job = [sys.executable, "-m", start.__name__, *(["-m"] if is_module else []), program, *translated.arguments]
    os.execv(sys.executable, job)


def _check_script(script: str) -> None:
    if not os.path.isfile(script):
        hint = " Leave `python` out." if os.path.basename(script).startswith("python") else ""
        raise click.UsageError(f"There is no script {script!r}.{hint}")
    if script.endswith((".sh", ".bash")):
        raise click.UsageError("SCRIPT is a Python file. In a shell script, write `verl-compat run` for `python`.")
