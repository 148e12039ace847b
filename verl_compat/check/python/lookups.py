"""Imports, dotted strings and attributes: finds what each gives, and reports the releases that lack it."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path

from verl_compat.catalog import KNOWN_RELEASES, history, span
from verl_compat.catalog.history import releases_with_any
from verl_compat.catalog.stable_names import STABLE_NAMES, is_ours
from verl_compat.catalog.stored import api
from verl_compat.check import absence
from verl_compat.check.absence import dotted
from verl_compat.check.findings import Finding, Releases
from verl_compat.check.python import contracts, guards
from verl_compat.check.python.context import Context, Located
from verl_compat.check.python.modules import modules_of
from verl_compat.check.python.values import (
    NOTHING,
    Instance,
    Named,
    Ours,
    OwnClass,
    Remote,
    Values,
    ancestry,
    child,
    named,
)

_DOTTED = re.compile(r"verl(\.\w+)*(:\w+(\.\w+)*)?")
#: Bases from other packages that bring no methods.
_PLAIN_BASES = {"ABC", "abc.ABC", "Generic", "object"}
_ACTOR_MEMBERS = ("remote", "options")


def import_path(context: Context, node: Located, path: str) -> tuple[Values, Finding | None]:
    """What importing ``path`` gives. Where it has only moved, the rest of the file is read as if fixed."""
    values = _named_on(path, context.live)
    missing = context.live.difference(values)
    if not missing:
        return values, None
    values = dict(values)
    if context.aliased:
        from verl_compat.aliases.resolve import resolves_on

        missing = frozenset(release for release in missing if not resolves_on(path, release))
    module = path.partition(":")[0]
    no_module = frozenset(release for release in missing if not named(module, release))
    if no_module != missing and any("ModuleNotFoundError" in c.exceptions for c in context.catchers):
        _report_absence(context, node, path, no_module, "ModuleNotFoundError")
    raises = "ModuleNotFoundError" if no_module == missing else "ImportError"
    finding = _report_absence(context, node, path, missing, raises)
    for release in context.live.difference(values):
        if (twin := absence.own_spelling(path, release)) and (thing := named(twin, release)):
            values[release] = thing
    return values, finding


def import_string(context: Context, node: ast.expr, text: str) -> Values:
    """What a dotted path in a string leads to."""
    if not _DOTTED.fullmatch(text):
        return NOTHING
    module, _, qualified = history.to_path(text).partition(":")
    name, *members = qualified.split(".")
    values = import_path(context, node, f"{module}:{name}" if name else module)[0]
    for member in members:
        values = attribute(context, node, values, member)
    return values


def everything(context: Context, modules: Values, file: Path | None) -> Iterator[tuple[str, Values]]:
    """The names that a star import brings, from a module of verl or from a ``file`` of the project."""
    if file:
        yield from modules_of(context.project).exports(file).items()
    found: dict[str, Values] = {}
    for release, module in modules.items():
        names = api(release).modules.names(module.symbol.path) if isinstance(module, Named) else {}
        for name in (name for name, spec in names.items() if "." not in name and spec != "foreign"):
            if name[0] != "_" and (thing := named(child(module, name), release)):
                found.setdefault(name, {})[release] = thing
    yield from found.items()


def stable(context: Context, node: Located, name: str) -> Values:
    """What ``verl_compat.name`` gives."""
    if name not in STABLE_NAMES:
        return context.everywhere(Ours(name))
    values: Values = {}
    for release in context.live:
        found = (Ours(name) if is_ours(place) else named(place, release) for place in STABLE_NAMES[name])
        if thing := next(filter(None, found), None):
            values[release] = thing
    if missing := context.live.difference(values):
        advice = f"It is in {span(releases_with_any(STABLE_NAMES[name]))}. Test verl_compat.has({name!r}) first."
        subject = f"verl_compat.{name}"
        context.report("missing-name", node, subject, missing, f"`{subject}` is missing", advice, raises="ImportError")
    return values


def attribute(context: Context, node: ast.expr, owners: Values, name: str, is_called: bool = False) -> Values:
    """What ``owner.name`` gives."""
    question = id(owners), name, is_called, context.live
    if question in context.found:
        return context.found[question][1]
    values: Values = {}
    absent: dict[tuple[str, bool], set[str]] = {}
    is_routine = name not in _ACTOR_MEMBERS
    for release, owner in owners.items():
        if release not in context.live:
            continue
        is_routine &= not isinstance(owner, Ours)
        if isinstance(owner, Ours):
            values[release] = _ours(context, node, owner, name).get(release)
        elif isinstance(owner, Named) and owner.symbol.path == "verl" and name == "__version__":
            values |= guards.version(frozenset([release]))
        elif isinstance(owner, Named) and owner.is_class and name in _ACTOR_MEMBERS:
            values[release] = _actor_member(context, node, owner, name, release)
        else:
            thing, lacking = member(owner, name, release, is_called)
            values[release] = thing
            if lacking:
                is_own = isinstance(owner, OwnClass) or isinstance(getattr(owner, "of", None), OwnClass)
                absent.setdefault((lacking, is_own and not getattr(owner, "bases_only", False)), set()).add(release)
    for (path, is_own), releases in absent.items():
        unless = _is_supplied(context, owners[min(releases)], name, min(releases), is_own)
        _report_absence(context, node, path, frozenset(releases), "AttributeError", unless)
    values = {release: thing for release, thing in values.items() if thing is not None}
    if is_routine and not absent:
        context.found[question] = owners, values
    return values


def member(owner: object, name: str, release: str, is_called: bool = False) -> tuple[object, str | None]:
    """What ``owner.name`` is on ``release``, or else the path of verl's that it would have been."""
    if name == "__ray_actor_class__" and isinstance(owner, Named) and owner.is_class:
        if owner.symbol.kind != "actor":
            return None, child(owner, name)
        plain = owner.symbol._replace(spec="class" + owner.symbol.spec.removeprefix("actor"))
        return owner._replace(symbol=plain), None
    if name.startswith("__") and name != "__init__":
        return None, None
    instance = owner if isinstance(owner, Instance) else None
    holder = instance.of if instance else owner
    if isinstance(holder, Named) and holder.is_module:
        thing = named(path := child(holder, name), release)
        return thing, None if thing or named(child(holder, "__getattr__"), release) else path
    if isinstance(holder, OwnClass):
        lineage = holder.lineage(release)[1 if instance and instance.bases_only else 0 :]
    elif isinstance(holder, Named) and holder.is_class:
        lineage = [holder]
    else:
        return None, None
    paths = []
    for place, base in enumerate(lineage):
        if isinstance(base, OwnClass) and (name in base.members.names or name in base.attributes):
            return base.attributes.get(name, NOTHING).get(release), None
        if isinstance(base, Named):
            if thing := _class_member(base.path, name, release, instance is not None):
                # A class from elsewhere that comes first may have its own.
                return None if place and None in lineage[:place] else thing, None
            paths.append(child(base, name))
    if name == "__init__" or (name in _ACTOR_MEMBERS and not instance):
        return None, None
    if known := next((path for path in paths if _was_ever(path)), None):
        return None, known
    is_certain = is_called and isinstance(holder, OwnClass) and all(_is_plain(base, release) for base in lineage)
    return None, paths[0] if paths and is_certain else None


def having(owners: Values, name: str, live: Releases) -> Values:
    """What ``hasattr(owner, name)`` says, where that is certain."""
    true, false = set(live), set(live)
    for release in live.intersection(owners):
        thing, lacking = member(owners[release], name, release)
        if lacking:
            true.discard(release)
        elif isinstance(thing, Named) and thing.symbol.kind != "value":
            false.discard(release)
    return guards.answer(frozenset(true), frozenset(false), live)


def check_patch(context: Context, node: ast.expr, owners: Values, name: str) -> None:
    """Storing over something of verl's does nothing where verl has no such thing."""
    for release, owner in owners.items():
        path = member(owner, name, release)[1] if isinstance(owner, Named) else None
        if path and (present := history.releases_with(path)):
            problem = f"verl does not use this replacement of `{dotted(path)}`"
            context.report("uncalled-override", node, dotted(path), [release], problem, f"It is in {span(present)}.")


def _ours(context: Context, node: ast.expr, owner: Ours, name: str) -> Values:
    if not owner.name:
        return stable(context, node, name)
    if owner.name == "detect()" and name in ("version", "release"):
        return guards.version(context.live, parsed=name == "version")
    return context.everywhere(Ours(f"{owner.name}.{name}"))


def _actor_member(context: Context, node: ast.expr, owner: Named, name: str, release: str) -> object:
    if owner.symbol.kind == "actor":
        return Remote(owner) if name == "remote" else None
    if not named(child(owner, name), release):
        problem = f"`{dotted(owner.path)}` is a plain class, with no `.{name}`,"
        advice = "Wrap it with ray.remote first."
        context.report("ray-actor", node, dotted(owner.path), [release], problem, advice, raises="AttributeError")
    return None


@cache
def _named_on(path: str, releases: Releases) -> Values:
    return {release: thing for release in releases if (thing := named(path, release))}


@cache
def _class_member(class_path: str, name: str, release: str, is_bound: bool) -> Named | None:
    thing = named(f"{class_path}.{name}", release)
    return thing._replace(bound=True) if thing and is_bound else thing


@cache
def _was_ever(path: str) -> bool:
    owner, _, name = path.rpartition(".")
    if contracts.note_on_member(owner, name):
        return True
    return any(named(f"{home}.{name}", release) for home in history.lineage(owner) for release in KNOWN_RELEASES)


def _is_plain(base: OwnClass | Named | None, release: str) -> bool:
    """Whether the checker sees all the members of ``base``."""
    if not isinstance(base, Named):
        return base is not None and "__getattr__" not in base.members.names
    foreign = {found.path for found in ancestry(base.symbol, release) if found.kind == "foreign"}
    return foreign <= _PLAIN_BASES and not named(child(base, "__getattr__"), release)


def _is_supplied(context: Context, owner: object, name: str, release: str, is_own: bool) -> Callable[[], bool]:
    """Tells, once the whole file is read, whether the project supplies the member itself."""
    holder = owner.of if isinstance(owner, Instance) else owner
    has_other_base = isinstance(holder, OwnClass) and None in holder.lineage(release)
    own_bases = list(holder.own_bases(release)) if isinstance(holder, OwnClass) else []
    return lambda: (
        name in context.patched
        or (is_own and any(name in base.file_members for base in own_bases))
        or (is_own and name in context.own_members)
        or (has_other_base and context.project.defines(name))
    )


def _report_absence(
    context: Context,
    node: Located,
    path: str,
    releases: Releases,
    raises: str,
    unless: Callable[[], bool] | None = None,
) -> Finding | None:
    if context.is_muted or not releases & context.live:
        return None
    rule = absence.rule_for(path, releases)
    advice = _member_advice(path) if rule == "missing-member" else absence.advice(path)
    problem = f"`{dotted(path)}` is missing"
    return context.report(rule, node, dotted(path), releases, problem, advice, raises=raises, unless=unless)


@cache
def _member_advice(path: str) -> str:
    owner, _, name = path.rpartition(".")
    present = [release for release in KNOWN_RELEASES if named(path, release)]
    words = [f"It is in {span(present)}."] if present else ["No released wheel has it here."]
    return " ".join([*words, *map(str, history.fate(path)), contracts.note_on_member(owner, name)]).strip()
