"""Reads of ``config.a.b.c``, which raise where verl's config has no such key."""

from __future__ import annotations

import ast
import re
from functools import cache

from verl_compat.catalog import KNOWN_RELEASES, RELEASES, config_keys, span
from verl_compat.catalog.releases import in_order
from verl_compat.catalog.source import decode
from verl_compat.check.findings import Releases
from verl_compat.check.project import Project
from verl_compat.check.python import guards
from verl_compat.check.python.context import Context
from verl_compat.check.python.values import NOTHING, Key, Values

#: A config is known by its name, and then by the section that is read.
CONFIG_NAME = re.compile(r"(^|_)(config|cfg|conf)$")
#: `rollout` is left out: a worker's config has a section of that name too.
SECTIONS = frozenset(
    [
        "actor_rollout_ref",
        "algorithm",
        "critic",
        "custom_reward_function",
        "data",
        "global_profiler",
        "ray_kwargs",
        "reward",
        "reward_model",
        "trainer",
    ]
)
_CHAIN = re.compile(
    rf"""\.(?:(?<=config\.)|(?<=cfg\.)|(?<=conf\.))((?:{"|".join(SECTIONS)})(?:\.\w+)+)(?:\(["'](\w+)["'],)?""".encode()
)
_QUOTED = re.compile(rb"""actor_rollout_ref(?<=["']actor_rollout_ref)[\w.]+(?=["'])""")


def may_break(data: bytes, project: Project) -> bool:
    """Whether a file that never mentions verl reads a key that only some releases have."""
    chains = [(decode(chain), decode(name)) for chain, name in _CHAIN.findall(data)]
    keys = map(_known_part, [*(chain for chain, _ in chains), *map(decode, _QUOTED.findall(data))])
    return any(_late_null(chain.removesuffix("get") + name) for chain, name in chains if name) or any(
        key.count(".") >= 2 and not _releases_with(key) >= set(RELEASES) and not project.has_key(key) for key in keys
    )


def check_read(context: Context, node: ast.expr, chain: str) -> Values:
    key = _known_part(chain)
    if not key:
        return NOTHING
    missing = context.live - _releases_with(key)
    if missing and not context.is_muted and not context.project.has_key(key):
        problem = f"The config has no `{key}`"
        context.report(
            "config-read",
            node,
            key,
            missing,
            problem,
            _advice(key, missing),
            raises="AttributeError",
            unless=lambda: key.rpartition(".")[2] in context.patched,
        )
    _check_stub(context, node, key)
    return context.everywhere(Key(key)) if key == chain and key in config_keys.sections() else NOTHING


def may_name_keys(text: str) -> bool:
    """Code that uses verl_compat most likely hands such strings to it, in any release's spelling."""
    return "actor_rollout_ref." in text and "verl_compat" not in text


def check_string(context: Context, node: ast.Constant) -> None:
    """A key as a string, as in a table for `OmegaConf.select`. What is done with it is not followed."""
    key = node.value
    if isinstance(key, str) and key.startswith("actor_rollout_ref.") and key == _known_part(key):
        missing = context.live - _releases_with(key)
        if missing and not context.project.has_key(key):
            context.report("named-key", node, key, missing, f"The config has no `{key}`", _advice(key, missing))


def get(context: Context, call: ast.Call, section: str, name: str) -> Values:
    """What ``section.get(name, default)`` gives on the releases that lack the key."""
    key = f"{section}.{name}".lstrip(".")
    _check_stub(context, call, key)
    if key in config_keys.sections() and context.live <= _releases_with(key):
        return context.everywhere(Key(key))
    absent = frozenset(having(context, section, name))
    default = next(iter([*call.args[1:], *(keyword.value for keyword in call.keywords)]), ast.Constant(None))
    check_null(context, call, key, default)
    return {r: known._replace(is_default=True) for r, known in guards.literal(default, absent, by_release=True).items()}


@cache
def _late_null(key: str) -> Releases:
    """The releases that have the key as null, if others have a value or no such key."""
    null = frozenset(release for _, releases, value in config_keys.rows(key) if value is None for release in releases)
    return null - _stub_releases(key) if null and not null >= set(KNOWN_RELEASES) else frozenset()


def check_null(context: Context, call: ast.Call, key: str, default: ast.expr) -> None:
    """A lookup gives its default only for a key that is absent, so a release that adds the key as null changes it."""
    if getattr(default, "value", True) in (None, False) or not (null := _late_null(key)):
        return
    text = context.source.text
    after = text[context.offset(call.end_lineno or 1, call.end_col_offset or 0) :][:2000]
    names = [name for name, values in context.assigned.items() if call in values]
    tests = [r"\A\s*(or|is)\b", *(rf"\b{name} (is|or)\b|\b(if|not) (self\.)?{name}\b(?! *[.<>(%])" for name in names)]
    is_test = re.search(r"\b(if|not|and|or) $", text[: context.offset(call.lineno, call.col_offset)][-5:])
    if not (is_test or re.search("|".join(tests), after) or context.project.has_key(key)):
        problem = f"`{key}` is in the config as null, so this gives None and not its default,"
        context.report("changed-meaning", call, key, null, problem, "Add `or default`, or test for None.")


def _check_stub(context: Context, node: ast.expr, key: str) -> None:
    """From 0.7.1 the old reward keys are there and hold None, so that a read neither fails nor gets the value."""
    empty = context.live & _stub_releases(key)
    if empty and not context.is_muted and not context.project.has_key(key):
        # Code that reads the new name too is written for both.
        context.report(
            "config-read",
            node,
            key,
            empty,
            f"`{key}` is always None",
            _new_names(key, _stub_releases(key)),
            unless=lambda: bool(re.search(r"""(?:config|cfg)(?:\.|\W+(?:get\W+)?["'])reward\b""", context.source.text)),
        )


@cache
def _stub_releases(key: str) -> Releases:
    if "reward" not in key or key not in config_keys.all_keys():
        return frozenset()  # a quick no, which spares most projects the import of the translator
    from verl_compat.config.schema import Schema

    return frozenset(release for release in KNOWN_RELEASES if Schema(release).is_stub(key))


def having(context: Context, section: str, name: str) -> Values:
    """Whether the config may have this key. The user may add it or leave it null, so only the no is certain."""
    key = f"{section}.{name}".lstrip(".")
    if _known_part(key) != key or context.live <= _releases_with(key) or context.project.has_key(key):
        return NOTHING
    return guards.answer(context.live & _releases_with(key), context.live, context.live)


def _known_part(chain: str) -> str:
    while chain and chain not in config_keys.all_keys() and chain not in config_keys.sections():
        chain = chain.rpartition(".")[0]
    return chain


@cache
def _releases_with(key: str) -> Releases:
    found: set[str] = set()
    inside = f"{key}."
    for name in config_keys.all_keys() if key in config_keys.sections() else [key]:
        if name == key or name.startswith(inside):
            found.update(*(releases for _, releases, _ in config_keys.rows(name)))
            if found.issuperset(KNOWN_RELEASES):
                break
    return frozenset(found)


def _advice(key: str, missing: Releases) -> str:
    return f"It is in {span(_releases_with(key))}. {_new_names(key, missing)}".rstrip()


@cache
def _new_names(key: str, missing: Releases) -> str:
    from verl_compat.config.moves import home
    from verl_compat.config.removals import gone_decision
    from verl_compat.config.schema import Schema

    homes: dict[str, list[str]] = {}
    for release in in_order(missing):
        homes.setdefault(home(key, Schema(release)), []).append(release)
    words = [f"On {span(releases)} read {name}." for name, releases in homes.items() if name != key]
    if key in homes and (decision := gone_decision(key)):
        words.append(decision.advice)
    return " ".join(words)
