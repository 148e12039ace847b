"""``verl-compat config``: a YAML file or Hydra overrides, translated for one release."""

from __future__ import annotations

import os
import re
import shlex
import sys
import warnings
from typing import Any

import click

from verl_compat.catalog import config_keys
from verl_compat.config import Change, translate_overrides
from verl_compat.config.dropped import changes_for_settings
from verl_compat.config.overrides import apply_overrides
from verl_compat.config.translation import read_settings, run_translation, schema_for
from verl_compat.config.tree import Opaque, nest
from verl_compat.config.yaml_file import MAX_BYTES, dump_yaml, package_of, parse_yaml, text_of, with_comments
from verl_compat.errors import ConfigError, VerlCompatWarning


@click.command("config")
@click.argument("arguments", nargs=-1, required=True, metavar="[FILE] [OVERRIDE]...")
@click.option("--to", "target", metavar="RELEASE", help="The release to write for. Default: the installed one.")
@click.option("--from", "source", metavar="RELEASE", help="The release that the input was written for.")
@click.option("--pin-defaults", is_flag=True, help="Write out the defaults of --from where they differ.")
@click.option("--config-name", metavar="NAME", help="verl's primary config, such as ppo_megatron_trainer.")
def command(arguments: tuple[str, ...], **options: Any) -> None:
    """Translate a YAML file or Hydra overrides to one release.

    The result goes to stdout: YAML if there is a FILE (- for stdin), and otherwise one shell-quoted override a
    line. The report goes to stderr. The exit status is 1 if a setting is dropped.
    """
    first, *rest = arguments
    if os.path.exists(first) or ("=" not in first and not first.startswith("~")):
        output, changes = _translate_file(first, rest, **options)
    else:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", VerlCompatWarning)
            result = translate_overrides(arguments, strict=False, **options)
        if broken := next((line for line in result.overrides if "\n" in line), None):
            key = broken.partition("=")[0]
            raise ConfigError(f"{key} has a line break, at which xargs would stop. Give a FILE too, to get YAML.")
        output, changes = "".join(f"{shlex.quote(line)}\n" for line in result.overrides), result.changes
    click.echo(output, nl=False)
    report = (f"{change.kind}{' (lost)' if change.lost else ''}: {change.message}\n" for change in changes)
    click.echo("".join(report), nl=False, err=True)
    sys.exit(1 if any(change.lost for change in changes) else 0)


def _translate_file(
    path: str,
    overrides: list[str],
    target: str | None,
    source: str | None,
    pin_defaults: bool,
    config_name: str | None,
) -> tuple[str, list[Change]]:
    try:
        with click.open_file(path, "rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    settings = parse_yaml(data, "stdin" if path == "-" else path)
    text = text_of(data)
    package = package_of(text) or ""
    prefix = f"{package}." if package in config_keys.sections() else ""
    try:
        values = read_settings(nest({package: settings}) if prefix else settings)
        explicit = apply_overrides(values, overrides)
        schema = schema_for(values, target, config_name)
        state = run_translation(values, source, schema, explicit=explicit, pin_defaults=pin_defaults)
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from error
    kept = {key: value for key, value in state.values.items() if not isinstance(value, Opaque)}
    outside = [key for key in kept if not key.startswith(prefix)]
    if outside and "defaults" in settings:
        raise ConfigError(f"{path}: {outside[0]} lies outside its package, {package}. Move that setting by hand.")
    if outside:
        text = re.sub(r"(@package[ \t]+)\S+", r"\1_global_", text, count=1)
    cut = "" if outside else prefix
    homes = {state.origin(key).removeprefix(prefix): key.removeprefix(cut) for key in reversed(kept)}
    result = dump_yaml(nest({key.removeprefix(cut): value for key, value in kept.items()}))
    return with_comments(result, text, homes) if "#" in text else result, changes_for_settings(state)
