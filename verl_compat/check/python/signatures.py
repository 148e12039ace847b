"""Holds the arguments of a call against the signature that each release has."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable
from functools import cache
from typing import NamedTuple

from verl_compat.catalog import KNOWN_RELEASES
from verl_compat.catalog.api import Symbol
from verl_compat.check.absence import dotted
from verl_compat.check.python import contracts
from verl_compat.check.python.context import Context
from verl_compat.check.python.values import Named, ancestry, last_name, named, own_members

_STRING = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*\"""")


class Signature(NamedTuple):
    """What it takes to judge a call. An ``inspect.Signature`` costs twenty times as much to make."""

    names: tuple[str, ...]
    positional: tuple[str, ...]
    required: frozenset[str]
    takes_more_positional: bool
    takes_any_keyword: bool


@cache
def parse_spec(spec: str, is_bound: bool) -> Signature:
    """The parameters of a function's spec in the catalog, less the one that a method gets by itself."""
    prefix, _, inside = _STRING.sub("", spec)[:-1].partition("(")
    words = [word for word in inside.split(", ") if word not in ("", "/")]
    if words and words[0][0] != "*" and ("classmethod" in prefix or (is_bound and "staticmethod" not in prefix)):
        del words[0]
    stars = [word for word in words if word[0] == "*"]
    names = tuple(word.partition("=")[0] for word in words if word[0] != "*")
    return Signature(
        names,
        names[: words.index(stars[0])] if stars else names,
        frozenset(word for word in words if word.isidentifier()),
        any(word[1:].isidentifier() for word in stars),
        any(word.startswith("**") for word in stars),
    )


def arguments_of(call: ast.Call) -> tuple[int, tuple[str, ...], bool]:
    """The number of positional arguments before any `*`, the keywords, and whether those are all that it passes."""
    count = next((place for place, node in enumerate(call.args) if isinstance(node, ast.Starred)), len(call.args))
    keywords = tuple(keyword.arg for keyword in call.keywords if keyword.arg)
    return count, keywords, count == len(call.args) and len(keywords) == len(call.keywords)


def check_call(context: Context, call: ast.Call, callees: dict[str, Named]) -> None:
    count, keywords, is_complete = arguments_of(call)
    accepted = {}
    for release, callee in callees.items():
        signature = signature_of(callee, release)
        if signature is None:
            continue
        if fault := mismatch(signature, count, keywords, is_complete):
            subject = dotted(callee.path)
            owner, _, name = (f"{callee.path}.__init__" if callee.is_class else callee.path).rpartition(".")
            advice = contracts.note_on_member(owner, name) or f"`verl-compat explain {subject}` has each signature."
            context.report(
                "call-arguments", call, subject, [release], f"`{subject}` {fault}", advice, raises="TypeError"
            )
        else:
            accepted[release] = signature
    if count and len({signature.positional[:count] for signature in accepted.values()}) > 1:
        _check_positions(context, call, count, dotted(callees[min(accepted)].path), accepted)


@cache
def mismatch(signature: Signature, count: int, keywords: tuple[str, ...], is_complete: bool) -> str | None:
    """What is wrong with ``count`` positional arguments and these keywords, in words."""
    names, positional, required, takes_more_positional, takes_any_keyword = signature
    if not takes_any_keyword and (unknown := [word for word in keywords if word not in names]):
        return f"takes no {_listed(unknown)}"
    if count > len(positional) and not takes_more_positional:
        return f"takes {len(positional)} of the {count} positional arguments"
    if twice := [name for name in positional[:count] if name in keywords]:
        return f"gets {_listed(twice)} both by position and by keyword"
    needed = required.difference(positional[:count], keywords) if is_complete else ()
    return f"needs {_listed(name for name in names if name in needed)}" if needed else None


@cache
def signature_of(callee: Named, release: str) -> Signature | None:
    """The parameters that a caller fills."""
    if callee.is_class:
        return _constructor(callee, release)
    path, spec = callee.symbol
    # Hydra's decorator supplies the config of an entry point, and Ray's leaves only `.remote`.
    if not spec.endswith(")") or path.endswith(":main") or spec.startswith("remote"):
        return None
    if path.endswith(".create") and spec.endswith("(cls, *args, **kwargs)"):  # it hands them to the constructor
        made = named(callee.path.rpartition(".")[0], release)
        return made and _constructor(made, release)
    return parse_spec(spec, callee.bound)


def _constructor(callee: Named, release: str) -> Signature | None:
    written = named(f"{callee.symbol.path}.__init__", release)
    classes = ancestry(callee.symbol, release)
    for place, ancestor in enumerate(classes):
        if written and written.symbol.path == f"{ancestor.path}.__init__":
            return signature_of(written._replace(bound=True), release)
        if ancestor.kind == "dataclass":
            return _fields(classes[place:], release)
        if ancestor.kind == "foreign" and ancestor.path not in ("ABC", "abc.ABC", "object"):
            break
    return None


def _fields(classes: list[Symbol], release: str) -> Signature | None:
    """The catalog keeps no order of fields, so any positional arguments pass."""
    if any(found.kind == "foreign" and "Mapping" not in found.path for found in classes):
        return None  # it inherits fields that the catalog lacks
    members = (member for found in classes if found.is_class for member in own_members(found.path, release))
    return Signature(tuple(name for name, spec in members if spec.endswith("field")), (), frozenset(), True, False)


def _check_positions(
    context: Context, call: ast.Call, count: int, subject: str, accepted: dict[str, Signature]
) -> None:
    """Warns if an argument lands in another parameter on some releases, which a mere renaming does not do."""
    for place, argument in enumerate(call.args[:count]):
        landing = {
            release: accepted[release].positional[place]
            for release in KNOWN_RELEASES
            if release in accepted and place < len(accepted[release].positional)
        }
        if len(set(landing.values())) < 2:
            continue
        meant = last_name(argument) if last_name(argument) in landing.values() else next(iter(landing.values()))
        home = next(accepted[release] for release, name in landing.items() if name == meant)
        shifted = [
            release
            for release, name in landing.items()
            if name != meant and (meant in accepted[release].names or name in home.names)
        ]
        if shifted:
            problem = f"Argument {place + 1} of `{subject}` is `{landing[shifted[0]]}`, not `{meant}`,"
            context.report("shifted-argument", argument, subject, shifted, problem, "Pass it by keyword.")
            return


def _listed(names: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)
