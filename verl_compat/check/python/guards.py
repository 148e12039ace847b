"""Works out version tests and feature probes for each release."""

from __future__ import annotations

import ast
import operator
from collections.abc import Callable
from typing import Any

from packaging.version import Version

from verl_compat.catalog import RELEASES
from verl_compat.catalog.history import releases_with_any
from verl_compat.check.findings import Releases
from verl_compat.check.python.values import NOTHING, OPAQUE, Known, Named, Ours, Values, last_name, text_of
from verl_compat.errors import ConfigError
from verl_compat.installed.lookup import paths_of

_COMPARISONS: dict[type, Callable[..., bool]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Is: operator.is_,
    ast.IsNot: operator.is_not,
    ast.In: lambda item, whole: item in whole,
    ast.NotIn: lambda item, whole: item not in whole,
}
_FUNCTIONS: dict[str, Callable[..., object]] = {
    **dict.fromkeys(("Version", "LooseVersion", "parse", "parse_version"), Version),
    **{function.__name__: function for function in (bool, int, list, str, tuple)},
}
_METHODS = ("split", "startswith", "strip", "partition")
_ATTRIBUTES = ("major", "minor", "micro", "release", "base_version", "public")
#: Stands for verl's own objects, which are true and equal to no literal.
_SOMETHING = object()
_FAILURES = (ValueError, TypeError, LookupError, AttributeError, OverflowError)


def depends_on_release(values: Values) -> bool:
    return Known in map(type, values.values()) and any(type(t) is Known and t.by_release for t in values.values())


def split(test: Values, live: Releases) -> tuple[Releases, Releases]:
    """The releases on which ``test`` may be true, and those on which it may be false."""
    if not test or not depends_on_release(test):
        return live, live
    true, false = set(live), set(live)
    for release in live:
        thing = test.get(release)
        if thing is OPAQUE or (isinstance(thing, Known) and not thing.value):
            true.discard(release)
        if isinstance(thing, (Named, Ours)) or (isinstance(thing, Known) and thing.value):
            false.discard(release)
    return frozenset(true), frozenset(false)


def answer(true: Releases, false: Releases, live: Releases) -> Values:
    """The values for which ``split`` gives this."""
    return {
        release: Known(release in true, by_release=True) if release in true | false else OPAQUE
        for release in live - (true & false)
    }


def has(name: str, live: Releases) -> Values:
    """What ``verl_compat.has(name)`` says."""
    try:
        true = live.intersection(releases_with_any(paths_of(name)))
    except ConfigError:
        return dict.fromkeys(live, OPAQUE)
    return answer(true, live - true, live)


def version(live: Releases, parsed: bool = False) -> Values:
    return {release: Known(Version(release) if parsed else release, by_release=True) for release in live}


def asks_for_version(call: ast.Call) -> bool:
    """Whether this is ``importlib.metadata.version("verl")``, under any name."""
    return len(call.args) == 1 and text_of(call.args[0]) == "verl" and "version" in last_name(call).lower()


def literal(node: ast.expr, live: Releases, by_release: bool) -> Values:
    """A constant that a test may compare with, or a flag."""
    if not isinstance(node, (ast.Constant, ast.Tuple)) and last_name(node) not in _FUNCTIONS:
        return NOTHING
    try:
        return dict.fromkeys(live, Known(_Evaluation({}, RELEASES[0]).of(node), by_release))
    except _FAILURES:
        return NOTHING


def fold(node: ast.expr, parts: dict[ast.expr, Values], live: Releases) -> Values:
    """``node`` on each release, given the values of its ``parts``, if the release decides one of those."""
    if not any(map(depends_on_release, parts.values())):
        return NOTHING
    values = {}
    for release in live:
        things = [part.get(release) for part in parts.values()]
        try:
            is_default = any(isinstance(thing, Known) and thing.is_default for thing in things)
            values[release] = Known(_Evaluation(parts, release).of(node), True, is_default)
        except _FAILURES:
            if any(thing is OPAQUE or (isinstance(thing, Known) and _is_version(thing)) for thing in things):
                values[release] = OPAQUE
    return values


def _is_version(thing: Known) -> bool:
    return thing.by_release and not thing.is_default and not isinstance(thing.value, bool | None)


class _Evaluation:
    """The few operations that version tests are made of. Anything else raises one of ``_FAILURES``."""

    def __init__(self, parts: dict[ast.expr, Values], release: str) -> None:
        self.parts = parts
        self.release = release

    def of(self, node: ast.expr) -> Any:
        thing = self.parts.get(node, NOTHING).get(self.release)
        if isinstance(thing, Known) and thing is not OPAQUE:
            return thing.value
        if isinstance(thing, (Named, Ours)):
            return _SOMETHING
        match node:
            case ast.Constant(value):
                return value
            case ast.Tuple(items) | ast.List(items) | ast.Set(items):
                return (list if isinstance(node, ast.List) else tuple)(map(self.of, items))
            case ast.UnaryOp(ast.Not(), operand):
                return not self.of(operand)
            case ast.Compare(left, operators, others):
                operands = [self.of(operand) for operand in (left, *others)]
                steps = zip(operators, operands, operands[1:], strict=False)
                return all(_COMPARISONS[type(step)](one, other) for step, one, other in steps)
            case ast.Subscript(whole, ast.Slice(lower, upper, None)):
                return self.of(whole)[lower and self.of(lower) : upper and self.of(upper)]
            case ast.Subscript(whole, index):
                return self.of(whole)[self.of(index)]
            case ast.Attribute(whole, name) if name in _ATTRIBUTES:
                return getattr(self.of(whole), name)
            case ast.Call(ast.Name("map"), [ast.Name("int"), items]):
                return tuple(map(int, self.of(items)))
            case ast.Call(ast.Attribute(whole, name), arguments) if name in _METHODS:
                return getattr(self.of(whole), name)(*map(self.of, arguments))
            case ast.Call(_, [argument]):
                return _FUNCTIONS[last_name(node)](self.of(argument))
        raise ValueError
