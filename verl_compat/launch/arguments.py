"""Finds verl's overrides among a program's arguments, and puts their translations in the same places."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from verl_compat.catalog import config_keys
from verl_compat.config.decisions import OWN_SECTION

_OVERRIDE = re.compile(r"(?:\+\+?|(~))?(\w+)[\w.]*(?(1)(?:=|$)|=)")
_FLAG = re.compile(r"--?[A-Za-z][\w.-]*")
_HYDRAS_SWITCHES = ("-m", "--multirun", "-r", "--run", "--resolve")


def is_verl_override(argument: str) -> bool:
    match = _OVERRIDE.match(argument)
    return bool(
        match and (match[2] == OWN_SECTION or match[2] in config_keys.sections() or match[2] in config_keys.all_keys())
    )


def key_of(override: str) -> str:
    return override.lstrip("+~").partition("=")[0]


@dataclass
class _Slot:
    """Overrides that stand side by side."""

    start: int
    end: int
    given: list[str]
    #: The flag in front of them, as `--set`, or as `--set=` if it is in the same word.
    flag: str = ""
    new: list[str] = field(default_factory=list)


class Arguments:
    def __init__(self, words: Sequence[str], *, is_for_hydra: bool, choices: set[str]) -> None:
        """`choices` look like overrides, and choose from a Hydra group."""
        self._words = list(words)
        self._slots: list[_Slot] = []
        for place, word in enumerate(words):
            flag, _, value = word.partition("=")
            before = words[place - 1] if place else ""
            if is_verl_override(word) and word not in choices:
                if self._slots and (last := self._slots[-1]).end == place and not last.flag.endswith("="):
                    last.end, last.given = place + 1, [*last.given, word]
                else:
                    has_flag = not is_for_hydra and before not in _HYDRAS_SWITCHES and _FLAG.fullmatch(before)
                    self._slots.append(_Slot(place, place + 1, [word], before if has_flag else ""))
            elif not is_for_hydra and _FLAG.fullmatch(flag) and is_verl_override(value) and "." in key_of(value):
                self._slots.append(_Slot(place, place + 1, [value], f"{flag}="))
        self.overrides = [word for slot in self._slots for word in slot.given]

    def replaced(
        self, overrides: Sequence[str], origins: Callable[[str], set[str]], alone: Callable[[str], list[str]]
    ) -> tuple[list[str], list[str]]:
        """The arguments with these overrides, and the problems.

        `origins` gives the keys that a key may come from. `overrides` has only the last value of a key, so `alone`
        translates an earlier one, which may be behind another flag.
        """
        # Hydra wants all overrides side by side, and would take one for the value of a last `--info`.
        end = len(self._words) - (self._words[-1:] in (["--info"], ["-i"]))
        first = next((place for place, word in enumerate(self._words) if _OVERRIDE.match(word)), end)
        slots = self._slots or [_Slot(first, first, [])]
        by_key = {key_of(word): slot for slot in slots for word in slot.given}
        for slot in slots:
            slot.new = [new for word in slot.given if by_key[key_of(word)] is not slot for new in alone(word)]
        for override in overrides:
            keys = key_of(override), *origins(key_of(override))
            next((by_key[key] for key in keys if key in by_key), slots[-1]).new.append(override)
        words, problems = list(self._words), []
        flags = [slot.flag for slot in slots]
        for slot in reversed(slots):
            if slot.flag.endswith("="):
                start, new = slot.start, [slot.flag + word for word in slot.new]
            elif slot.flag and len(slot.given) == 1:
                start, new = slot.start - 1, [each for word in slot.new for each in (slot.flag, word)]
            else:
                start, new = slot.start, slot.new
            words[start : slot.end] = new
            # Only a flag that is given twice is known to take one value, and to be repeatable.
            if slot.flag and len(slot.given) == 1 and len(slot.new) != 1 and flags.count(slot.flag) == 1:
                problems.append(
                    f"{key_of(slot.given[0])} follows {slot.flag.rstrip('=')}, and this verl needs {len(slot.new)} "
                    f"overrides for it. Write the command for this verl yourself."
                )
        return words, problems
