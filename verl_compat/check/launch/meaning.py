"""Compares the settings of a job before and after an edit: what they are translated to, and what verl would get."""

from __future__ import annotations

import re
from bisect import bisect_left
from collections.abc import Iterable, Sequence
from itertools import islice, takewhile

from verl_compat.check.launch import jobs
from verl_compat.check.launch.keys import UNKNOWN, Setting, hydra_takes, note_added, schema_of, translate_all
from verl_compat.check.launch.shell_text import is_known
from verl_compat.config.composition import Composition
from verl_compat.config.interpolation import absolute
from verl_compat.config.moves import spellings
from verl_compat.config.overrides import Override, parse_overrides
from verl_compat.config.schema import Schema
from verl_compat.config.tree import Flat, Opaque, lineage, names_in, without_empty_sections
from verl_compat.errors import ConfigError

_INNERMOST = re.compile(r"(?<!\\)\$\{((?:[^{}]|(?<!\$)\{[^{}]*\})*)\}")
_NAMES_A_KEY = re.compile(r"""\s*(?:oc\.(?:select|deprecated|dict\.\w+):\s*)?['"]?([\w.[\]-]+)['"]?\s*(?:,(.*))?""")
_SWEEPER = "hydra.sweeper.params."
_LONGEST = 100_000


class Job:
    def __init__(self, files: Flat, schema: Schema, overrides: Sequence[Override] = ()) -> None:
        given = without_empty_sections(files)
        #: As Hydra lays them over each other.
        self.written = given | {key: value for override in overrides for key, value in override.values.items()}
        explicit = {key for override in overrides for key in override.values}
        # On the release that they were written for, an override beat the other names of its setting too.
        hidden = {name.key for key in explicit for name in spellings(key)} - explicit
        state, refused = translate_all({k: v for k, v in self.written.items() if k not in hidden}, schema, explicit)
        if state is None:
            raise ConfigError("too many of its settings are wrong")
        self.origin = state.origin
        self.translated = state.values | {key: self.written[key] for key in refused}
        self.lost = {change.key for change in state.changes if change.lost} | refused.keys()
        self.gets = _Resolver({**schema.defaults, **self.written})
        self.means = _Resolver({**schema.defaults, **self.translated})
        #: The overrides that Hydra does not take.
        self.refused: set[str] = set()

    @classmethod
    def of(cls, composition: Composition, words: Iterable[str], release: str) -> Job:
        swept = (item for part in composition.parts for item in part.file.values.items() if _SWEEPER in item[0])
        overrides = [_override(word) for word in (*(f"{names_in(k)[-1]}={v}" for k, v in swept), *words)]
        given = {key: value for override in overrides for key, value in override.values.items()}
        job = cls(composition.own_values, schema_of(composition, given, release), overrides)
        settings = [Setting(o.key, o.values.get(o.key, {}), 0, o.prefix) for o in overrides if o.values]
        note_added(settings)
        earlier = set()
        for one in settings:
            is_twice = one.prefix == "+" and one.key in earlier and not isinstance(one.value, list | dict)
            job.refused |= {one.key} if is_twice or not hydra_takes(one, composition) else set()
            earlier.add(one.key)
        return job


def _override(word: str) -> Override:
    try:
        if is_known(word):
            return parse_overrides([word])[0]
    except ConfigError:
        pass
    match = jobs.OVERRIDE.match(word)
    return (
        Override(word, match[1], match[3], {match[3]: word[match.end() :] + UNKNOWN})
        if match
        else Override(word, "", "", {})
    )


def differences(old: Job, new: Job) -> set[str]:
    """The keys that ``new`` gets wrong, with those that they come from. Empty if it is ``old``, in part translated."""
    wrong = (new.refused - old.refused) | (new.lost ^ old.lost)
    for key in {*old.written, *old.translated, *new.written, *new.translated}:
        if key in old.written and key in new.written and key not in old.translated and new.gets(key) == old.gets(key):
            continue  # an old name that stays
        # What verl gets is what it got, or what is meant. Anything else is one half of a change.
        if new.means(key) != old.means(key) or new.gets(key) not in (old.gets(key), old.means(key)):
            wrong.add(key)
        elif key in new.written:
            # A reference to a value of the user's own keeps that value, even where translation cannot follow it.
            was = key if key in old.written else old.origin(key)
            is_same = key == was or any(name.key == key for name in spellings(was))
            if is_same and not old.gets.reached(was).isdisjoint(old.written) and new.gets(key) != old.gets(was):
                wrong.add(key)
    if len(_sweeps(old)) != len(_sweeps(new)):
        wrong |= _sweeps(old) | _sweeps(new)
    wrong |= set(map(old.origin, wrong))
    return wrong.union(*map(old.gets.reached, wrong))


def _sweeps(job: Job) -> set[str]:
    return {key for key, value in job.written.items() if isinstance(value, Opaque) and not value.deletes}


class _Resolver:
    """Gives the text that a key comes to. It follows references as OmegaConf does, and calls no resolver."""

    def __init__(self, values: Flat) -> None:
        self._values, self._keys = values, sorted(values)
        self._found: dict[str, str | None] = {}
        self._reached: dict[str, set[str]] = {}

    def __call__(self, key: str) -> str | None:
        if key not in self._found:
            self._found[key], self._reached[key] = "<itself>", set()
            self._found[key] = self._look_up(key)
        return self._found[key]

    def reached(self, key: str) -> set[str]:
        """The other keys that its value depends on."""
        self(key)
        return self._reached[key]

    def _follow(self, key: str, other: str) -> str | None:
        found = self(other)
        self._reached[key] |= {other, *self._reached[other]}
        if len(found or "") > _LONGEST or len(self._reached[key]) > _LONGEST // 100:
            raise ConfigError("its references stand for too much text")
        return found

    def _look_up(self, key: str) -> str | None:
        after = map(self._keys.__getitem__, range(bisect_left(self._keys, f"{key}."), len(self._keys)))
        if inside := list(takewhile(lambda name: name.startswith(f"{key}."), after)):
            return str({name[len(key) :]: self._follow(key, name) for name in inside})
        if key in self._values:
            return self._text(key, key, self._values[key])
        # An item of a list, or a key of a section that is a reference.
        holder = next((name for name in islice(lineage(key), 1, None) if name in self._values), "")
        value = self._values.get(holder)
        return (
            f"{self._follow(key, holder)}{key[len(holder) :]}"
            if value and isinstance(value, list | dict | str)
            else None
        )

    def _text(self, key: str, holder: str, value: object) -> str:
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            return str({name: self._text(key, f"{holder}.0", item) for name, item in items})

        def replace(match: re.Match[str]) -> str:
            if not (named := _NAMES_A_KEY.fullmatch(match[1])):
                return f"<{match[1]}>"
            other = absolute(re.sub(r"(?<=[^.])\[", ".", named[1]).replace("[", "").replace("]", ""), holder)
            found = self._follow(key, other)
            return found if found is not None else named[2].strip() if named[2] else f"<no {other}>"

        text, count = str(value), 1
        while count and "${" in text:
            text, count = _INNERMOST.subn(replace, text)
            if len(text) > _LONGEST:
                raise ConfigError("its references stand for too much text")
        return text
