"""The keys that only `verl_compat.run` and `Workers` read."""

from __future__ import annotations

from difflib import get_close_matches

from verl_compat.catalog import parse_release
from verl_compat.catalog.maths import INSTALLED, SETTLED, SOURCE_KEY, parse_like
from verl_compat.config.report import SettingError
from verl_compat.config.state import TranslationState
from verl_compat.config.tree import lineage
from verl_compat.config.verdicts import LIKE, OWN_SECTION
from verl_compat.errors import ConfigError


def parse_source(text: object) -> str:
    """Like `parse_release`, and 0.4.1 stands in for 0.4.0, whose few own keys have verdicts."""
    return "0.4.1" if str(text).removeprefix("v") in ("0.4", "0.4.0") else parse_release(text)


def _parse_written_for(value: object) -> str:
    try:
        return INSTALLED if value == INSTALLED else parse_source(value)
    except ConfigError as error:
        raise ConfigError(f"{SOURCE_KEY}: {error}") from None


_PARSERS = {LIKE: parse_like, SOURCE_KEY: _parse_written_for}


def check_own_section(state: TranslationState) -> None:
    for key in [key for key in state.values if key.partition(".")[0] == OWN_SECTION and SETTLED not in lineage(key)]:
        value = state.value(key)
        if key == OWN_SECTION:
            if value and state.is_readable(key):
                raise SettingError(key, f"{key} is a section of settings, so it cannot be {value!r}. Set {LIKE}.")
        elif key not in _PARSERS:
            near = get_close_matches(key.partition(".")[2], [name.partition(".")[2] for name in _PARSERS], 1, 0.5)
            advice = f"Did you mean {OWN_SECTION}.{near[0]}?" if near else f"They are {' and '.join(_PARSERS)}."
            state.report(key, "invalid", f"is not one of verl_compat's keys. {advice}", lost=True)
        elif value is not None and state.is_readable(key):
            try:
                release = _PARSERS[key](value)
            except ConfigError as error:
                raise SettingError(key, str(error)) from None
            if value == state.values[key]:  # A reference stays one.
                state.values[key] = release
