"""verl's configs beside the trainer's, such as SFT. They have no decisions, so only Hydra's own refusals are found."""

from __future__ import annotations

from collections.abc import Mapping

from verl_compat.catalog import KNOWN_RELEASES, config_files, span
from verl_compat.check.findings import Source
from verl_compat.check.launch.keys import BOTH, Setting, hydra_takes, note_added
from verl_compat.config.composition import Composition
from verl_compat.config.history import other_configs_with

_ABSENT = "is not in this program's config, so Hydra refuses it"
_MISSPELT = "Check the spelling, or add a key of your own with `+`."


def judge(source: Source, settings: list[Setting], compositions: Mapping[str, Composition]) -> None:
    note_added(settings)
    for setting in settings:
        key = setting.key
        refusing = [release for release, found in compositions.items() if not hydra_takes(setting, found)]
        if not refusing or setting.offset < 0:
            continue
        if setting.prefix == "+":
            rule, problem, advice = "override-prefix", "is already in the config, so Hydra refuses the `+`", BOTH
        elif places := " ".join(other_configs_with(key)):
            rule, problem, advice = "removed-key", _ABSENT, places
        elif taking := compositions.keys() - set(refusing):
            rule, problem, advice = "removed-key", _ABSENT, f"It is in {span(taking)}."
        else:
            rule, problem, advice = "override-prefix", "is not in the config, so Hydra refuses it", _MISSPELT
        source.add(setting.offset, rule, key, refusing, f"`{key}` {problem}", advice, setting.statement_line)


def was_verl(name: str) -> list[str]:
    """The releases that have a config of this name, in a group or as a primary config."""
    end = f"/config/{name.removesuffix('.yaml')}"
    return [release for release in KNOWN_RELEASES if any(file.endswith(end) for file in config_files.files(release))]


def report_missing(source: Source, offset: int, name: str, release: str) -> None:
    advice = f"It is in {span(was_verl(name))}."
    if release in was_verl(name):
        advice = "Add the folder of verl's that has it to hydra.searchpath, as in pkg://verl.trainer.config."
    source.add(offset, "missing-config", name, [release], f"Hydra cannot find the config `{name}`", advice)
