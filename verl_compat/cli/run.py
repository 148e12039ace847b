"""``verl-compat run``."""

from __future__ import annotations

import os
import shutil
import sys
import sysconfig
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import NoReturn

import click

from verl_compat.catalog import parse_release
from verl_compat.catalog.maths import INSTALLED, SOURCE_VARIABLE
from verl_compat.catalog.stored import api
from verl_compat.check import absence
from verl_compat.check.launch.configs import Program
from verl_compat.config.display import printable
from verl_compat.errors import UnavailableError
from verl_compat.installed import lookup
from verl_compat.installed.detection import detect
from verl_compat.installed.source import ALLOW_LOSS, KEEP_ADVICE, KEPT, OWN_KEYS, RUN, SOURCE, or_keep
from verl_compat.kept_verl import nodes
from verl_compat.launch import command_line, keeping, own_settings, start
from verl_compat.launch.plan import plan, written_for
from verl_compat.launch.shell import interception, reading, script
from verl_compat.maths.choice import VARIABLE as LIKE

_OF_ANOTHER_JOB = (
    SOURCE,
    SOURCE_VARIABLE,
    ALLOW_LOSS,
    RUN,
    OWN_KEYS,
    KEPT,
    KEEP_ADVICE,
    nodes.DIGEST,
    interception.SCRIPT,
)


@click.command(
    "run",
    context_settings={"allow_interspersed_args": False, "ignore_unknown_options": True},
    options_metavar="[OPTIONS] (SCRIPT | -m MODULE)",
)
@click.option(
    "--from",
    "source",
    metavar="RELEASE",
    help="The release that the job was written for. It keeps its maths and defaults.",
)
@click.option(
    "--keep",
    metavar="VERL",
    help="A folder that holds verl/, or a release. The job runs on that verl, and the installed one serves vLLM.",
)
@click.option("--like", metavar="MATHS", help="A release, `installed` or `stable`: whose steps and curves the job has.")
@click.option("--allow-loss", is_flag=True, help="Start even if a setting would be dropped.")
@click.option("-m", "is_module", is_flag=True, hidden=True)
@click.argument("words", nargs=-1, metavar="[ARG]...", type=click.UNPROCESSED)
def command(
    source: str | None, keep: str | None, like: str | None, allow_loss: bool, is_module: bool, words: tuple[str, ...]
) -> None:
    """Run unmodified code on the installed verl.

    Starts a Python script, module or installed command, or each verl job of a shell script, with aliases on and its
    Hydra overrides translated. With --from, an older trainer keeps that release's workers and config. With
    --keep, the job keeps its whole older verl, and gets the installed vLLM, transformers and torch. A Python job
    takes this process's place, so its exit status and signals are its own.
    """
    if not words or words[0].startswith("-"):
        raise click.UsageError(f"No such option: {printable(words[0])}" if words else "Give a SCRIPT or -m MODULE.")
    if source and keep is not None:
        raise click.UsageError("--from moves a job to the installed verl, and --keep leaves it on its own. Give one.")
    program, *arguments = words
    source = source and parse_release(source)
    like = None if like is None else command_line.check_like(like, arguments)
    if like == INSTALLED and keep is not None:
        raise click.UsageError("With --keep there are two verls. Leave --like out for the kept one, or name a release.")
    if not is_module and not os.path.isfile(program) and entry_points(group="console_scripts", name=program):
        program = shutil.which(program, path=sysconfig.get_path("scripts")) or shutil.which(program) or program
    if not is_module and not os.path.isfile(program):
        name = os.path.basename(program)
        hint = " Leave `python` out." if name.startswith("python") else " Leave `bash` out." * (name == "bash")
        raise click.UsageError(f"There is no script {program!r}.{hint}")
    target, kept = Program(program, is_module), None if keep is None else keeping.find(keep)
    of_script = os.environ.get(KEEP_ADVICE) if interception.SCRIPT in os.environ else None
    for name in _OF_ANOTHER_JOB:
        os.environ.pop(name, None)
    advice = source and keeping.advise(source, like, target, arguments, of_script)
    given = {"from": source, "keep": kept and kept.folder, "like": like}
    options = [f"--{name}={value}" for name, value in given.items() if value]
    options += ["--allow-loss"] * allow_loss
    if not is_module and reading.is_shell(program):
        _stop_on(list(reading.obstacles(program)), allow_loss, "through this script")
        _export({LIKE: like, SOURCE_VARIABLE: source, KEEP_ADVICE: advice, KEPT: kept and str(kept.folder)})
        _run_script(program, arguments, options, allow_loss)
    _export({KEEP_ADVICE: advice})
    start.search_like_python(None if is_module else program)
    serving = kept and keeping.enter(kept, arguments)
    version = detect().version
    if is_module and program.startswith("verl.") and not lookup.exists(program):
        missing = f"verl {version} has no {printable(program)}. {absence.advice(program)}"
        raise UnavailableError(or_keep(missing) if source and api(source).find(program) else missing)
    translated, contracts = (
        keeping.plan_kept(target, arguments, like, serving) if serving else plan(target, arguments, source, like)
    )
    _tell(*translated.changes)
    if source and translated.problems and not keeping.can_run(target, arguments, source, translated.dropped_keys):
        os.environ.pop(KEEP_ADVICE, None)
    _stop_on(translated.problems, allow_loss, f"on verl {version}")
    variables = {
        RUN: "1",
        LIKE: like,
        SOURCE: contracts,
        SOURCE_VARIABLE: written_for(target, source),
        OWN_KEYS: " ".join(translated.own_keys),
        ALLOW_LOSS: "1" if allow_loss else None,
    }
    _export(variables)
    if translated.own_settings:
        own_settings.hand_over(translated.own_settings)
    elif not target.is_verl and translated.arguments == arguments and not interception.has_verl_settings(arguments):
        # It may be a launcher. One that got verl's overrides would pass them on, to be translated twice.
        os.environ.update(interception.variables(options))
    flags = interception.split_python_command(sys.orig_argv[1:])[0]
    job = [*(["-m"] if is_module else []), translated.module or program, *translated.arguments]
    os.execv(sys.executable, [sys.executable, *flags, "-m", start.__name__, *job])


def _export(variables: Mapping[str, str | None]) -> None:
    os.environ.update({name: value for name, value in variables.items() if value})


def _run_script(path: str, arguments: list[str], options: list[str], allow_loss: bool) -> NoReturn:
    status, saw_a_job, goes_on = script.run(path, arguments, options)
    advice = "If it starts one through ssh, a container or a scheduler, write `verl-compat run` for that `python`."
    if not saw_a_job and goes_on:
        _tell(f"No verl job has started yet. {path} goes on in the background, where one will be translated. {advice}")
    elif not saw_a_job:
        _tell(f"No verl job was seen in {path}, so nothing was translated. {advice}")
    raise SystemExit(status or int(not (saw_a_job or goes_on or allow_loss)))


def _stop_on(problems: list[str], allow_loss: bool, where: str) -> None:
    _tell(*(f"problem: {problem}" for problem in problems))
    if problems and not allow_loss:
        verdict = f"Not started. The job would not mean the same {where}. Fix each problem, or pass --allow-loss."
        _tell(*or_keep(verdict).split("\n"))
        raise SystemExit(1)


def _tell(*lines: str) -> None:
    for line in lines:
        click.echo(printable(f"verl-compat: {line}"), err=True)
