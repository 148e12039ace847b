"""Reads of ``config.a.b.c``, which raise where verl's config has no such key."""

from __future__ import annotations

import ast
import re
from functools import cache

from verl_compat.catalog import KNOWN_RELEASES, RELEASES, config_keys, span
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
_CHAIN = re.compile(rf"\.(?:(?<=config\.)|(?<=cfg\.)|(?<=conf\.))((?:{'|'.join(SECTIONS)})(?:\.\w+){{2,}})".encode())


def may_break(data: bytes, project: Project) -> bool:
    """Whether a file that never mentions verl reads a key that only some releases have."""
    keys = (_known_part(chain.decode()) for chain in _CHAIN.findall(data))
    return any(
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
    return context.everywhere(Key(key)) if key == chain and key in config_keys.sections() else NOTHING


def having(section: str, name: str, live: Releases) -> Values:
    """Whether the config may have this key. The user may add it or leave it null, so only the no is certain."""
    key = f"{section}.{name}".lstrip(".")
    return guards.answer(live & _releases_with(key), live, live) if _known_part(key) == key else NOTHING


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


@cache
def _advice(key: str, missing: Releases) -> str:
    from verl_compat.config.moves import home
    from verl_compat.config.removals import gone_verdict
    from verl_compat.config.schema import Schema

    homes: dict[str, list[str]] = {}
    for release in sorted(missing):
        homes.setdefault(home(key, Schema(release)), []).append(release)
    words = [f"It is in {span(_releases_with(key))}."]
    words += [f"On {span(releases)} read {name}." for name, releases in homes.items() if name != key]
    if key in homes and (verdict := gone_verdict(key)):
        words.append(verdict.advice)
    return " ".join(words)
