"""Words for a path that some releases lack, and the import that can take its place."""

from __future__ import annotations

import re
from functools import cache

from verl_compat.catalog import KNOWN_RELEASES, RELEASES, decisions, history, span
from verl_compat.catalog.decisions import SAME_CONTRACT
from verl_compat.catalog.history import releases_with_any
from verl_compat.catalog.releases import in_order, read_ranges
from verl_compat.catalog.stable_names import STABLE_NAMES, is_ours
from verl_compat.catalog.stored import all_modules, api
from verl_compat.check.findings import Releases, Source
from verl_compat.check.project import FileTask


def dotted(path: str) -> str:
    return path.replace(":", ".")


def path_in(text: str) -> str | None:
    """The path that a config's value names, if it is the dotted name of something in verl."""
    match = re.fullmatch(r"(?:pkg://)?((verl\.\w+)(?:[./]\w+)+)", text)
    return history.to_path(match[1].replace("/", ".")) if match and match[2] in all_modules() else None


def rule_for(path: str, releases: Releases) -> str:
    module, _, name = path.partition(":")
    if "." in name:
        return "missing-member"
    return "missing-name" if name and any(api(r).find(module) for r in releases) else "missing-module"


def report(source: Source, task: FileTask, offset: int, path: str, rule: str = "", statement_line: int = 0) -> Releases:
    """Reports the releases that lack a path named outside Python code, and gives those that have it."""
    missing = frozenset(release for release in task.releases if not api(release).find(path))
    if missing:
        problem = f"`{dotted(path)}` is missing"
        source.add(
            offset, rule or rule_for(path, missing), dotted(path), missing, problem, advice(path), statement_line
        )
    return task.releases - missing


@cache
def advice(path: str) -> str:
    """Which releases have ``path``, what became of it, and what to use."""
    having = history.releases_with(path)
    symbol = api(having[0]).find(path) if having else None
    words = [f"It is in {span(having)}." if having else "No released wheel has it."]
    if symbol and symbol.kind == "foreign":
        words.append("verl only imported it there. Import it from its own package.")
    elif symbol and not symbol.path.startswith(path.partition(":")[0]) and not history.fate(path):
        words.append(f"verl only imported it there, from {symbol.path.partition(':')[0]}.")
    else:
        words += (str(decision) for decision in history.fate(path) if decision.successor != decision.path)
    if name := stable_name(path):
        words.append(f"verl_compat.{name} works on {span(releases_with_any(STABLE_NAMES[name]))}.")
    return " ".join(word.strip() for word in words)


@cache
def stable_name(path: str) -> str | None:
    """Our name for what ``path`` gives, if that has the same contract."""
    if path in SAME_CONTRACT:
        return SAME_CONTRACT[path]
    meant = _definitions(path)
    same_name = sorted(STABLE_NAMES, key=lambda name: not path.endswith(f":{name}"))
    return next((name for name in same_name if meant.intersection(STABLE_NAMES[name])), None)


def replacement(path: str, releases: Releases, target: str | None) -> str | None:
    """The ``module:Name`` that certainly means ``path`` on all ``releases``: ours, or else ``target``'s own."""
    if target is not None:
        return own_spelling(path, target)
    name = stable_name(path)
    works = name and releases.intersection(RELEASES).issubset(releases_with_any(STABLE_NAMES[name]))
    return f"verl_compat:{name}" if works else None


@cache
def own_spelling(path: str, release: str) -> str | None:
    """Where ``release`` has the very thing that ``path`` gives on other releases."""
    if twin := history.equivalent(path, release):
        return twin
    if moved := moved_module(dotted(path), release):
        return ":".join(moved.rsplit(".", 1)) if ":" in path else moved
    places = STABLE_NAMES.get(stable_name(path) or "", ()) if path not in SAME_CONTRACT else ()
    return next((place for place in places if not is_ours(place) and api(release).find(place)), None)


def moved_module(module: str, release: str) -> str | None:
    """Where ``module`` has gone by ``release``, if it moved whole."""
    for step in in_order(read_ranges(f"-{release}")) if module in all_modules() else ():
        row = decisions.rows().get((step, module))
        if row and row.kind == "identical" and row.successor:
            module = row.successor
    return module if api(release).find(module) else None


def _definitions(path: str) -> set[str]:
    found = (api(release).find(path) for release in KNOWN_RELEASES)
    return {twin for symbol in found if symbol and symbol.kind != "foreign" for twin in history.lineage(symbol.path)}
