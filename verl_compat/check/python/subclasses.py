"""What verl expects of the classes that inherit from its own."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import lru_cache

from verl_compat.catalog import KNOWN_RELEASES, history, span, usage
from verl_compat.catalog.source import function_spec
from verl_compat.check.absence import dotted, stable_name
from verl_compat.check.python import contracts
from verl_compat.check.python.context import Context
from verl_compat.check.python.signatures import Signature, mismatch, parse_spec, signature_of
from verl_compat.check.python.values import Function, Named, OwnClass, Values, ancestry, child, last_name, named

_NAMED_ATTRIBUTES = 16
#: Decorators that leave a method's parameters as they are written.
_TRANSPARENT = {"abstractmethod", "auto_await", "classmethod", "override", "register", "staticmethod"}


def check_base(context: Context, node: ast.expr, bases: Values) -> None:
    contracts.check_use(context, node, bases)
    refuse_actor(context, node, bases, "cannot be subclassed")


def refuse_actor(context: Context, node: ast.expr, classes: Values, consequence: str) -> None:
    for release, thing in classes.items():
        if isinstance(thing, Named) and thing.symbol.kind == "actor":
            plain = stable_name(thing.path) or (thing.path.endswith(":TaskRunner") and "TaskRunner")
            advice = f"The plain class is {f'verl_compat.{plain}' if plain else 'its __ray_actor_class__'}."
            problem = f"`{dotted(thing.path)}` is a Ray actor class, which {consequence},"
            context.report("ray-actor", node, dotted(thing.path), [release], problem, advice, raises="TypeError")


def check_class(context: Context, own: OwnClass) -> None:
    """Runs when the whole file has been read."""
    bases = {release: list(own.verl_bases(release)) for release in own.live}
    if not any(bases.values()):
        return
    for method in own.node.body:
        if not isinstance(method, Function):
            continue
        context.live, context.statement_line = own.live, method.lineno
        if method.name == "__init__":
            _check_constructor(context, own, method, bases)
        elif not method.name.startswith("__"):
            for release in own.live if _is_verls(method.name, bases) else ():
                _check_override(context, own, method, bases[release], release)


def _is_verls(name: str, bases: dict[str, list[Named]]) -> bool:
    """Whether verl has ever called a method of this name in a way that changed, or a base once had one."""
    noted = (contracts.note_on_member(base.path, name) for found in bases.values() for base in found)
    return usage.is_called_differently(name) or any(noted)


def _check_override(context: Context, own: OwnClass, method: Function, bases: list[Named], release: str) -> None:
    name = method.name
    paths = [child(base, name) for base in bases]
    inherited = next(filter(None, (named(path, release) for path in paths)), None)
    calls = list(_calls_reaching(own, name, bases, release))
    if inherited and calls:
        _check_arguments(context, method, inherited, calls, release)
    elif not any(call.caller for call in calls):
        for path in paths:
            _check_still_called(context, own, method, path, release, is_inherited=inherited is not None)


def _calls_reaching(own: OwnClass, name: str, bases: list[Named], release: str) -> Iterator[usage.Call]:
    """verl's calls of a method of this name, less those that other classes make on themselves."""
    for call in usage.calls(name, release):
        caller = call.caller.partition(".")[2]
        if not caller:
            yield call
        elif caller not in own.members.names or caller in own.super_calls:
            ancestors = (ancestor for base in bases for ancestor in ancestry(base.symbol, release))
            if any(f"{ancestor.path}.{caller}".endswith(f":{call.caller}") for ancestor in ancestors):
                yield call


def _check_arguments(
    context: Context, method: Function, inherited: Named, calls: list[usage.Call], release: str
) -> None:
    base, override = signature_of(inherited._replace(bound=True), release), _signature(method)
    if base is None or override is None:
        return
    for call in calls:
        # A call on some other object counts only if it fits the inherited method by name.
        if mismatch(base, call.positional, call.keywords, True) or not set(call.keywords) <= set(base.names):
            continue
        fault = mismatch(override, call.positional, call.keywords, is_complete=bool(call.caller))
        if fault and _follows_verl(context, override, inherited, method.name):
            subject = dotted(inherited.path)
            problem = f"This override of `{subject}` {fault}, so verl's call fails"
            advice = f"Give it the parameters ({', '.join(base.names)})."
            context.report("override-arguments", method, subject, [release], problem, advice)
            return


def _follows_verl(context: Context, override: Signature, inherited: Named, name: str) -> bool:
    """Whether the override is written for verl to call. Projects with their own loop change both sides."""
    if not context.project.calls(name):
        return True
    for release in KNOWN_RELEASES:
        thing = named(inherited.path, release)
        base = thing and signature_of(thing._replace(bound=True), release)
        if base and override.names == base.names:
            return True
    return False


def _check_still_called(
    context: Context, own: OwnClass, method: Function, path: str, release: str, is_inherited: bool
) -> None:
    name, owner = method.name, path.rpartition(".")[0]
    calling = [
        other
        for other in KNOWN_RELEASES
        if (thing := named(path, other)) and thing.symbol.kind == "def" and (base := named(owner, other))
        if any(_calls_reaching(own, name, [base], other))
    ]
    note = contracts.note_on_member(owner, name) if not is_inherited else ""
    if (calling or note) and name not in context.looked_up:
        words = [f"It does on {span(calling)}."] * bool(calling) + [*map(str, history.fate(path)), note]
        problem = f"verl does not call this override of `{dotted(path)}`"
        advice = " ".join(words).strip()
        context.report(
            "uncalled-override",
            method,
            dotted(path),
            [release],
            problem,
            advice,
            unless=lambda: context.project.calls(name),
        )


def _check_constructor(context: Context, own: OwnClass, method: Function, bases: dict[str, list[Named]]) -> None:
    if "__init__" in own.super_calls:
        return
    unset = {
        release: {
            name
            for ancestor in ancestry(bases[release][0].symbol, release)
            for name in usage.constructed(ancestor.path, release)
            if name not in context.own_members and not name.startswith("__")
        }
        for release in KNOWN_RELEASES
        if bases.get(release)
    }
    if names := sorted(set().union(*unset.values())):
        subject = dotted(bases[next(iter(unset))][0].path)
        more = len(names) - _NAMED_ATTRIBUTES
        listed = ", ".join(names[:_NAMED_ATTRIBUTES]) + (f" and {more} more" if more > 0 else "")
        context.report(
            "skipped-constructor",
            method,
            subject,
            [release for release in unset if unset[release]],
            f"`{own.node.name}` skips the constructor of `{subject}`, which leaves attributes unset",
            f"Call super().__init__, or set those that the inherited methods read: {listed}.",
        )


@lru_cache(1)  # it is asked for each release in turn
def _signature(method: Function) -> Signature | None:
    is_plain = {last_name(decorator) for decorator in method.decorator_list} <= _TRANSPARENT
    return parse_spec(function_spec(method), True) if is_plain else None
