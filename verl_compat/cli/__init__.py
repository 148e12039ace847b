"""The ``verl-compat`` command. Exit status: 0 fine, 1 findings, 2 a wrong call or unreadable input."""

from __future__ import annotations

from pkgutil import resolve_name

import click

from verl_compat import __version__
from verl_compat.errors import VerlCompatError

_COMMANDS = {
    "doctor": "verl_compat.cli.doctor:command",
    "explain": "verl_compat.cli.explain:command",
    "config": "verl_compat.cli.config:command",
    "check": "verl_compat.cli.check:check",
    "fix": "verl_compat.cli.fix:command",
    "run": "verl_compat.cli.run:command",
    "export": "verl_compat.cli.export:command",
    "wpi-driver": "verl_compat_adapters.wpi.command:command",
}


class _Refusal(click.ClickException):
    exit_code = 2


class _LazyGroup(click.Group):
    """Loads only the command that was asked for, since start-up is most of what each costs."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return resolve_name(_COMMANDS[cmd_name]) if cmd_name in _COMMANDS else None

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except VerlCompatError as error:
            from verl_compat.config.display import printable

            raise _Refusal("\n".join(map(printable, str(error).split("\n")))) from error


@click.group(cls=_LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Run one program on every verl release."""
