"""Hydra overrides: read with Hydra's grammar, translated, and written with the prefix that the target needs."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

from verl_compat.catalog import config_keys
from verl_compat.config.decisions import ASYNC_SECTIONS
from verl_compat.config.display import HIDDEN, cause_of, may_show, pasted_character, printable, shown_value
from verl_compat.config.dropped import changes_for_settings
from verl_compat.config.moves import spellings
from verl_compat.config.report import SettingError, TranslatedOverrides, announce_dropped
from verl_compat.config.state import TranslationState
from verl_compat.config.translation import run_translation, schema_for
from verl_compat.config.tree import MAX_DEPTH, Flat, Opaque, is_index, leaves, lineage, names_in, nest
from verl_compat.errors import ConfigError

# Hydra reads these as text too, apart from the constants.
_BARE = re.compile(r"(?!(null|true|false|inf|nan)$)[a-z_/][\w/.-]*", re.IGNORECASE | re.ASCII)
# Most overrides have this shape. Loading Hydra's parser would take longer than all the rest of a check.
_ITEM = r"""[\w/.+-]+|'[^'\\]*'|"[^"\\]*\""""
_PLAIN = re.compile(
    rf"(?P<prefix>\+?\+?)(?P<key>(?!hydra\b)[a-z_]\w*(?:\.[a-z_]\w*)*)="
    rf"(?P<value>{_ITEM}|\[(?:(?:{_ITEM})(?:, ?(?:{_ITEM}))*)?\])",
    re.IGNORECASE | re.ASCII,
)
_WHOLE, _DIGITS = r"(?:0|[1-9](?:_?\d)*)", r"\d(?:_?\d)*"
_NUMBER = re.compile(rf"[+-]?(?:(?:{_WHOLE}\.?|{_WHOLE}?\.{_DIGITS})(?:e[+-]?{_DIGITS})?|inf|nan)", re.IGNORECASE)
_KEY_PART = re.compile(r"[a-z_$][\w$-]*|0|[1-9]\d*", re.IGNORECASE | re.ASCII)


@dataclass(frozen=True)
class Override:
    text: str
    prefix: str
    key: str
    #: Empty for what is addressed to Hydra itself.
    values: Flat


def translate_overrides(
    overrides: Iterable[str],
    *,
    source: str | None = None,
    target: str | None = None,
    strict: bool = True,
    pin_defaults: bool | None = False,
    config_name: str | None = None,
) -> TranslatedOverrides:
    """Hydra ``overrides`` for verl ``source``, as verl ``target`` takes them. Options as for `translate`."""
    parsed = parse_overrides(overrides)
    values = {key: value for override in parsed for key, value in override.values.items()}
    schema = schema_for(values, target, config_name)
    if config_name is None and any(map(_needs_fully_async, parsed)):
        schema = replace(schema, fully_async=True)
    state = run_translation(values, source, schema, explicit=list(values), pin_defaults=pin_defaults)
    changes = changes_for_settings(state)
    announce_dropped(changes, strict)
    return TranslatedOverrides(_write(parsed, state), changes)


def apply_overrides(values: Flat, overrides: Iterable[str]) -> set[str]:
    """Lays ``overrides`` over ``values``, whichever name of a setting each of them uses."""
    explicit: set[str] = set()
    for override in parse_overrides(overrides):
        if not override.values and not override.key.startswith("hydra"):
            raise ConfigError(f"{override.text} chooses a Hydra group. Compose it with Hydra, and pass the result.")
        for key, value in override.values.items():
            if isinstance(value, Opaque) and not value.deletes:
                sweep = f"{key}={shown_value(key, value)}"
                raise ConfigError(f"{sweep} is a sweep, and a config holds one value. Quote or bracket it.")
            if changed := _set_item(values, key, value):
                explicit.add(changed)
                continue
            hidden = {name.key for name in spellings(key)} - explicit
            if isinstance(value, Opaque):
                hidden |= {other for other in values if key in lineage(other)}
            for other in hidden | {key}:
                values.pop(other, None)
            values[key] = value
            explicit.add(key)
    return explicit


def _set_item(values: Flat, key: str, value: object) -> str | None:
    """If ``key`` leads into a list that is set, under any of its names, changes that list and gives its key."""
    for outer, inner in pairwise(reversed(list(lineage(key)))):
        names = (outer, *(name.key for name in spellings(outer)))
        holder = next((name for name in names if isinstance(values.get(name), list)), None)
        if holder and is_index(inner.rpartition(".")[2]):
            ((_, items),) = leaves(nest({key: value}, nest({outer: values[holder]})))
            values[holder] = _without_deleted(items) if isinstance(value, Opaque) else items
            return holder
    return None


def _without_deleted(node: object) -> object:
    if isinstance(node, dict):
        return {name: _without_deleted(item) for name, item in node.items() if not isinstance(item, Opaque)}
    return [_without_deleted(item) for item in node if not isinstance(item, Opaque)] if isinstance(node, list) else node


def parse_overrides(overrides: Iterable[str]) -> list[Override]:
    if isinstance(overrides, str):
        raise ConfigError(f"Overrides are a list of strings. Write [{overrides!r}].")
    return [_parse(text) for text in overrides]


def _parse(text: str) -> Override:
    if isinstance(text, str) and text.count(".", 0, text.find("=")) <= MAX_DEPTH and (plain := _PLAIN.fullmatch(text)):
        prefix, key, written = plain.group("prefix", "key", "value")
        items = [_plain_value(item) for item in re.findall(_ITEM, written)]
        values = {} if _names_option(text, key) else {key: items if written[0] == "[" else items[0]}
        return Override(text, prefix, key, values)
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.errors import HydraException

    try:
        if not isinstance(text, str) or _depth(text) + text.partition("=")[0].count(".") > MAX_DEPTH:
            raise HydraException(f"it must be text, nested at most {MAX_DEPTH} deep")
        (override,) = OverridesParser.create().parse_overrides([text])
    except HydraException as error:
        key, equals, value = str(text).partition("=")
        start = f"{key:.200}{equals}{value if may_show(key.lstrip('+~'), value) or not value else HIDDEN}"
        cause = "a quote is not closed, or a character needs quotes" if "Lexer" in str(error) else cause_of(error)
        cause = f"it has {name}" if (name := pasted_character(str(text))) else cause
        raise ConfigError(printable(f"Cannot read the override '{start}': {cause}. The form is key=value.")) from None
    key = override.key_or_group
    prefix = text[: text.index(key)].strip()
    if override.package is not None or "/" in key or key.partition(".")[0] == "hydra" or _names_option(text, key):
        return Override(text, prefix, key, {})
    if override.is_delete() or override.is_sweep_override():
        choices = tuple(override.sweep_iterator()) if override.is_choice_sweep() else ()
        choices = tuple(getattr(choice, "text", choice) for choice in choices)
        return Override(text, prefix, key, {key: Opaque(text.partition("=")[2], override.is_delete(), choices)})
    given = override.value()
    if isinstance(given, dict) and given and all(isinstance(name, str) and "." not in name for name in given):
        return Override(text, prefix, key, dict(leaves(given, f"{key}.")))
    return Override(text, prefix, key, {key: given})


def _plain_value(text: str) -> object:
    if text[0] in "'\"":
        return text[1:-1]
    if _NUMBER.fullmatch(text):
        return int(text) if text.strip("+-_0123456789") == "" else float(text)
    return {"null": None, "true": True, "false": False}.get(text.lower(), text)


def _names_option(text: str, key: str) -> bool:
    """Whether a section gets a bare name, as in `data=gsm8k`, which Hydra can only take for a file of that group."""
    is_section = "." not in key and key in config_keys.sections()
    return is_section and bool(re.fullmatch(r"(?!null$)\[?[\w/.,-]+\]?", text.partition("=")[2]))


def _depth(text: str) -> int:
    depth = deepest = 0
    for bracket in re.findall(r"[][{}()]", text):
        depth += 1 if bracket in "[{(" else -1
        deepest = max(deepest, depth)
    return deepest


def _needs_fully_async(override: Override) -> bool:
    """Without a plus, only the fully async configs take these keys."""
    return not override.prefix and override.key.startswith(ASYNC_SECTIONS) and override.key in config_keys.all_keys()


def _write(parsed: list[Override], state: TranslationState) -> list[str]:
    last = {key: override for override in parsed for key in override.values}
    results: dict[str | None, Flat] = {}
    for key, value in state.values.items():
        origin = state.origin(key)
        results.setdefault(origin if origin in last else None, {})[key] = value
    lines: list[str] = []
    deleted: set[str] = set()
    added: dict[str, str] = {}
    for override in parsed:
        now = {k: v for key in override.values if last[key] is override for k, v in results.get(key, {}).items()}
        # Only the last of a repeated key is written, so it has to do the adding of the earlier ones.
        earlier = max((added.get(key, "") for key in override.values), default="")
        added.update(dict.fromkeys(override.values, override.prefix) if "+" in override.prefix else {})
        if earlier and override.prefix == "~":
            now = {key: value for key, value in now.items() if state.target.declares(key)}
        elif earlier and not override.prefix:
            override = replace(override, text=earlier + override.text.strip(), prefix=earlier)
        if not override.values:
            lines.append(override.text)
        elif repr(now) == repr(override.values):
            prefixes = {_prefix(state, key, override, deleted) for key in now}
            lines.append(max(prefixes) + override.text.strip().removeprefix(override.prefix))
        else:
            lines += [_line(state, key, value, override, deleted) for key, value in now.items()]
        deleted |= set(now) if override.prefix == "~" else set()
    unasked = Override("", "", "", {})
    return lines + [_line(state, key, value, unasked, deleted) for key, value in results.get(None, {}).items()]


def _line(state: TranslationState, key: str, value: object, override: Override, deleted: set[str]) -> str:
    same = override.key in override.values and repr(override.values[override.key]) == repr(value)
    prefix, text = _prefix(state, key, override, deleted), override.text.partition("=")[2]
    if not same:
        return as_override(prefix, key, value)
    return prefix + (key if prefix == "~" and not text else f"{key}={text}")


def as_override(prefix: str, key: str, value: object) -> str:
    """One that Hydra reads back as the same names and value. A name that cannot be in a key goes into braces."""
    names = names_in(key)
    count = next((place for place, name in enumerate(names) if not _KEY_PART.fullmatch(name)), len(names))
    for name in reversed(names[count:]):
        value = {name: value}
    head = ".".join(names[:count])
    text = f"{prefix}{head}={spelled(value)}"
    if "{" in text and isinstance(value, dict | list):
        with suppress(ConfigError):
            if count and repr(nest(_parse(text).values)) == repr(nest({head: value})):
                return text
        raise SettingError(key, f"{key} has a name that Hydra takes in no override. Set it in a YAML file.")
    return text


def _prefix(state: TranslationState, key: str, override: Override, deleted: set[str]) -> str:
    if override.prefix in ("~", "++"):
        return override.prefix
    if any(name in deleted for name in lineage(key)):
        return "+"
    if state.target.declares(key):
        value = state.values[key]
        return "+" if isinstance(value, dict) and value else ""
    if key not in override.values:
        return "+"
    # A key that needed no plus although verl lacked it comes from the project's own primary config.
    was_verl = state.source.declares(key) if state.source else key in config_keys.all_keys()
    return "+" if was_verl or (key in config_keys.all_keys() and state.target.is_free_form(key)) else override.prefix


def spelled(value: object) -> str:
    """A value as it is written in an override."""
    from hydra.core.override_parser.types import Quote, QuotedString

    if isinstance(value, str):
        return value if _BARE.fullmatch(value) else QuotedString(value, Quote.single).with_quotes()
    if isinstance(value, list):
        return f"[{','.join(map(spelled, value))}]"
    if isinstance(value, dict):
        names = (re.sub(r"[][\\(){}:=, \t]", r"\\\g<0>", str(name)) for name in value)
        return "{" + ",".join(f"{name}:{spelled(item)}" for name, item in zip(names, value.values(), strict=True)) + "}"
    return "null" if value is None else repr(value)
