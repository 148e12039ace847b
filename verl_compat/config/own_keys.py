"""The keys that only `verl_compat.run` and `Workers` read."""

from __future__ import annotations

from difflib import get_close_matches

from verl_compat.catalog.maths import SETTLED, SOURCE_KEY, describe_differences, parse_like
from verl_compat.config.report import Change, SettingError
from verl_compat.config.state import TranslationState
from verl_compat.config.verdicts import LIKE, OWN_SECTION
from verl_compat.errors import ConfigError


def check_own_section(state: TranslationState) -> None:
    for key in [key for key in state.values if key.partition(".")[0] == OWN_SECTION]:
        value = state.value(key)
        if key == OWN_SECTION:
            if value and state.is_readable(key):
                raise SettingError(key, f"{key} is a section of settings, so it cannot be {value!r}. Set {LIKE}.")
        elif key == SOURCE_KEY or key.startswith(f"{SETTLED}."):
            continue
        elif key != LIKE:
            is_near = get_close_matches(key.partition(".")[2], [LIKE.partition(".")[2]], 1, 0.5)
            advice = f"Did you mean {LIKE}?" if is_near else f"The only one is {LIKE}."
            state.report(key, "invalid", f"is not one of verl_compat's keys. {advice}", lost=True)
        elif value is not None and state.is_readable(key):
            try:
                release = parse_like(value)
            except ConfigError as error:
                raise SettingError(key, str(error)) from None
            if value == state.values[key]:  # A reference stays one.
                state.values[key] = release


def report_other_maths(state: TranslationState) -> None:
    """For the calls that only translate. `build` warns instead, since its job is about to run."""
    if state.source is None or state.values.get(LIKE) is not None:
        return
    if message := describe_differences(state.source.release, state.target.release):
        state.changes.append(Change(LIKE, "default", message))
