"""One value in several places: a section that refers to another, and a sweep that feeds two keys."""

from __future__ import annotations

from verl_compat.catalog import config_keys
from verl_compat.config.interpolation import referent
from verl_compat.config.state import Opaque, TranslationState
from verl_compat.config.tree import Flat, lineage


def open_sections(values: Flat) -> dict[str, Flat]:
    """Turns ``optim: ${mine}`` into a reference for each key of ``mine``, so that keys can move in and out."""
    opened: dict[str, Flat] = {}
    for section in [key for key in values if key in config_keys.sections()]:
        shared = referent(values[section], section)
        if not shared or shared.partition(".")[0] in config_keys.sections():
            continue
        inside = {section + key[len(shared) :]: f"${{{key}}}" for key in values if key.startswith(f"{shared}.")}
        if inside:
            opened[section] = {section: values.pop(section)} | inside
            values.update({key: value for key, value in inside.items() if key not in values})
    return opened


def close_sections(state: TranslationState, opened: dict[str, Flat]) -> None:
    """Puts back each reference whose section came through unchanged, and keeps the others from being overwritten."""
    for section, before in opened.items():
        now = {key: value for key, value in state.values.items() if key.startswith(f"{section}.")}
        if now | {section: before[section]} == before:
            for key in now:
                del state.values[key]
            state.values[section] = before[section]
    references = {k for k, v in state.values.items() if k in config_keys.sections() and referent(v, k)}
    for key in list(state.origins) if references else ():
        section = next((name for name in lineage(key) if name != key and name in references), "")
        if section and key in state.values and state.values[section] != state.target.defaults.get(section):
            text = f"cannot go to {key}, since {section} is {state.values[section]}. Set it there."
            state.report(key, "invalid", text, lost=True)
            state.retract_move(key)
            del state.values[key]


def sweep_once(state: TranslationState) -> None:
    """Hydra runs the product of all sweeps, so the copies of one refer to the first."""
    first: dict[str, str] = {}
    for key, value in state.values.items():
        is_sweep = isinstance(value, Opaque) and not value.deletes
        if is_sweep and first.setdefault(state.origin(key), key) != key:
            state.values[key] = f"${{{first[state.origin(key)]}}}"
