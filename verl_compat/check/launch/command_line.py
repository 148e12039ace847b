"""Translates the arguments of a job for the installed verl."""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from verl_compat.catalog import config_keys
from verl_compat.check.launch.shell_scripts import ENTRY_POINTS
from verl_compat.check.launch.shell_words import option
from verl_compat.check.output import shown
from verl_compat.check.survey import Request, survey
from verl_compat.config import translate_overrides
from verl_compat.config.translation import CONFIG_NAMES
from verl_compat.detection import detect
from verl_compat.errors import VerlCompatWarning

_OVERRIDE = re.compile(r"(?:\+\+?|(~))?(\w+)[\w.]*(?(1)(?:=|$)|=)")


class Translated(NamedTuple):
    arguments: list[str]
    changes: list[str]
    losses: list[str]


def translate_arguments(module: str | None, arguments: Sequence[str], source: str | None) -> Translated:
    """Only overrides of verl's keys change. ``module`` is None for a script."""
    if module and module.startswith("verl.") and module not in ENTRY_POINTS:
        return Translated(list(arguments), [f"{module} does not take the trainer's config. Its arguments stay."], [])
    name = (option(arguments, "--config-name", "-cn") or ENTRY_POINTS.get(module or "", "")).removesuffix(".yaml")
    places = {place for place, argument in enumerate(arguments) if _is_verls(argument)}
    given = [arguments[place] for place in sorted(places)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", VerlCompatWarning)
        result = translate_overrides(given, source=source, config_name=name if name in CONFIG_NAMES else None)
    changes = [change.message for change in result.changes if not change.lost]
    losses = [change.message for change in result.changes if change.lost]
    new = list(arguments)
    if result.overrides != given:
        new = [argument for place, argument in enumerate(arguments) if place not in places]
        first = min(places, default=len(new))
        new[first:first] = result.overrides
        changes += _differences(given, result.overrides)
    return Translated(new, changes, losses + _faults_of_own_config(arguments, name))


def _is_verls(argument: str) -> bool:
    match = _OVERRIDE.match(argument)
    return bool(match and (match[2] in config_keys.sections() or match[2] in config_keys.all_keys()))


def _differences(old: list[str], new: list[str]) -> list[str]:
    before, after = set(old), set(new)
    return [*(f"- {word}" for word in old if word not in after), *(f"+ {word}" for word in new if word not in before)]


def _faults_of_own_config(arguments: Sequence[str], name: str) -> list[str]:
    """Hydra reads the project's YAML as it is, so what would need translating there is lost."""
    folders = option(arguments, "--config-path", "-cp"), option(arguments, "--config-dir", "-cd")
    files = (Path(folder, f"{name}.yaml") for folder in folders if folder)
    file = next((file for file in files if file.is_file()), None)
    if file is None or file.resolve().is_relative_to(detect().path.resolve()):
        return []
    release = detect().release
    return [
        f"{shown(finding.path)}:{finding.line}: {finding.message}"
        + f" `verl-compat fix --to {release}` may mend it." * bool(finding.fails_on)
        for finding in survey([file], Request(frozenset([release]))).findings
        if finding.severity == "error"
    ]
