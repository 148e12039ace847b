"""Reads a call: into verl, into the file's own code, or of a function that imports or probes by a string."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable

from verl_compat.catalog import history
from verl_compat.check.python import (
    config_reads,
    contracts,
    fallbacks,
    guards,
    lookups,
    signatures,
    subclasses,
    transformers_calls,
    written_settings,
)
from verl_compat.check.python.expressions import Expressions
from verl_compat.check.python.values import (
    NOTHING,
    OPAQUE,
    Instance,
    Key,
    Known,
    Named,
    Ours,
    OwnClass,
    OwnFunction,
    Remote,
    Returned,
    Values,
    last_name,
    named,
    one_of,
    text_of,
)

#: Functions whose first argument is a dotted path that they import.
_IMPORTERS = {
    *("import_module", "__import__", "run_module", "resolve_name", "locate", "patch", "setattr", "delattr"),
    *("get_class", "get_method", "get_object", "load_class_from_fqn"),
}
_LISTED_PATH = re.compile(r"""(?:[\[(,:]\s*|= *f?)["']verl\.(?!py\b)[\w{]""")
_PROBES = {"hasattr", "getattr", "object", "setattr", "signature", "super", "remote"}


class Calls:
    def __init__(self, expressions: Expressions, result_of: Callable[[OwnFunction], Values]) -> None:
        self.expressions = expressions
        self.context = expressions.context
        self._result_of = result_of

    def read(self, node: ast.Call) -> Values:
        context, function, name, read = self.context, node.func, last_name(node), self.expressions.read
        callees = self.expressions.chain(function, True) if type(function) is ast.Attribute else read(function)
        if callees:
            fallbacks.check_use(context, function, callees)
        elif name == "dict" and self.expressions.has_settings:
            written_settings.check_dict(context, node)
        arguments = list(map(read, node.args))
        for keyword in node.keywords:
            read(keyword.value)
            if keyword.arg == "_target_":
                lookups.import_string(context, keyword.value, text_of(keyword.value))
        text = text_of(node.args[0]) if node.args else ""
        if name in ("import_module", "__import__") and node.args and not text:
            text = self._computed_path(node, arguments[0])
        if text.startswith("verl") and (values := self._call_with_path(node, name, text)):
            return values
        if name in _PROBES and (values := self._probe(node, name, arguments)):
            return values
        if isinstance(function, ast.Attribute):
            if name in contracts.worker_methods() and contracts.is_group(context, function.value):
                return contracts.check_rpc(context, node, name, arguments)
            if name == "get" and text:
                section = self.expressions.section_of(function.value, text)
                return NOTHING if section is None else config_reads.get(context, node, section, text)
            if name == "apply_chat_template":
                transformers_calls.check_template(context, node)
            if name == "__init__" and self.expressions.function and self.expressions.function.method_of:
                self.expressions.function.method_of.super_calls.add(name)
        if not callees and name == "remote" and isinstance(function, ast.Attribute):
            self._start_own_actor(node, function.value)
        if callees and not guards.depends_on_release(callees):
            return self._result(node, callees, arguments, text)
        if not callees and not any(arguments):
            return NOTHING
        parts = dict(zip(node.args, arguments, strict=True))
        if callees and isinstance(function, ast.Attribute):
            parts[function.value] = callees
        return guards.fold(node, parts, context.live)

    def _computed_path(self, node: ast.Call, argument: Values) -> str:
        """The path, if a constant holds it. Otherwise an import that may be of verl is listed as unchecked."""
        known = {thing.value if isinstance(thing, Known) else None for thing in argument.values()}
        if len(known) == 1 and isinstance(path := known.pop(), str):
            return path
        written = ast.unparse(node.args[0])
        is_listed = isinstance(node.args[0], ast.Name) and _LISTED_PATH.search(self.context.source.text)
        if is_listed or re.search(r"""["']verl[."']""", written):
            self.context.unchecked(node, "computed import", "This import was not checked: its name is computed")
        return ""

    def _call_with_path(self, node: ast.Call, name: str, text: str) -> Values:
        context = self.context
        if guards.asks_for_version(node):
            return guards.version(context.live)
        if name in ("find_spec", "importorskip", "exists") and (text == "verl" or text.startswith("verl.")):
            found = {release: named(history.to_path(text), release) for release in context.live}
            if name == "importorskip":
                context.live = frozenset(filter(found.get, found))
            return {release: thing or Known(None, by_release=True) for release, thing in found.items()}
        if name in _IMPORTERS and not _tolerates_absence(node):
            values = lookups.import_string(context, node.args[0], text)
            return NOTHING if name in ("patch", "setattr", "delattr", "__import__") else values
        return NOTHING

    def _start_own_actor(self, node: ast.Call, actor: ast.expr) -> None:
        if isinstance(actor, ast.Name):
            for release, own in self.context.scope.get(actor.id).items():
                if isinstance(own, OwnClass):
                    subclasses.check_construction(self.context, node, own, release)

    def _probe(self, node: ast.Call, name: str, arguments: list[Values]) -> Values:
        """The functions that ask about an object, or reach into it by a string."""
        context = self.context
        if name == "super" and self.expressions.function and self.expressions.function.method_of:
            return context.everywhere(Instance(self.expressions.function.method_of, bases_only=True))
        owners = arguments[0] if arguments else NOTHING
        member = text_of(node.args[1]) if len(node.args) > 1 else ""
        if name == "signature" and owners:
            return context.everywhere(OPAQUE)
        if name == "remote" and isinstance(node.func, ast.Attribute) and last_name(node.func.value) == "ray":
            subclasses.refuse_actor(context, node, owners, "ray.remote cannot wrap again")
        elif member and name in ("hasattr", "getattr") and (name == "hasattr" or len(node.args) > 2):
            answer = self.expressions.has_key(node.args[0], member) or lookups.having(owners, member, context.live)
            if member in contracts.worker_methods() and contracts.is_group(context, node.args[0]):
                answer = contracts.having_rpc(member, context.live)
            if name == "hasattr":
                return answer
            if (section := self.expressions.section_of(node.args[0], member)) is not None:
                config_reads.check_null(context, node, f"{section}.{member}".lstrip("."), node.args[2])
            with context.muted():
                found = lookups.attribute(context, node, owners, member)
            absent = context.live - guards.split(answer, context.live)[0]
            default = guards.literal(node.args[2], absent, by_release=True)
            is_key = not owners or isinstance(one_of(owners), Key)
            return found | {release: known._replace(is_default=is_key) for release, known in default.items()}
        elif member and name == "setattr" and isinstance(node.func, ast.Name):
            self.expressions.store(node, owners, member, NOTHING)
        elif member and name in ("getattr", "object", "setattr") and not _tolerates_absence(node):
            values = lookups.attribute(context, node.args[1], owners, member)
            return values if name == "getattr" else NOTHING
        return NOTHING

    def _result(self, node: ast.Call, callees: Values, arguments: list[Values], text: str) -> Values:
        context = self.context
        values: Values = {}
        of_verl = {}
        results: dict[OwnFunction, Values] = {}
        for release in context.live.intersection(callees):
            callee = callees[release]
            if isinstance(callee, Remote):
                of_verl[release] = callee.of
            elif isinstance(callee, Named):
                of_verl[release] = callee
                values[release] = self._product(node, callee, release)
            elif isinstance(callee, OwnClass):
                values[release] = Instance(callee)
                subclasses.check_construction(context, node, callee, release)
            elif isinstance(callee, OwnFunction):
                if callee not in results:
                    is_fixed = not node.args and not node.keywords
                    is_test = "verl" in callee.node.name.lower() or any(map(guards.depends_on_release, arguments))
                    results[callee] = self._result_of(callee) if is_fixed or is_test else NOTHING
                values[release] = results[callee].get(release)
            elif isinstance(callee, Ours):
                values[release] = self._call_ours(callee.name, text, release)
            if origin := contracts.origin_of(callee):
                values[release] = Returned(origin, node)
        if of_verl:
            contracts.check_use(context, node, of_verl)
            signatures.check_call(context, node, of_verl)
        return {release: thing for release, thing in values.items() if thing is not None}

    def _product(self, node: ast.Call, callee: Named, release: str) -> Instance | None:
        contracts.check_call(self.context, node, callee.symbol.path, release)
        if callee.is_class:
            subclasses.refuse_actor(self.context, node, {release: callee}, "starts only through .remote()")
            return Instance(callee)
        if not callee.symbol.spec.startswith("classmethod"):
            return None
        owner, _, name = callee.path.rpartition(".")
        return Instance(made) if name.startswith(("create", "from_")) and (made := named(owner, release)) else None

    def _call_ours(self, name: str, text: str, release: str) -> object:
        if name == "aliases.install":
            self.context.aliased = True
        elif name in ("has", "require"):
            answer = guards.has(text, frozenset([release]))
            if name == "require" and text:
                self.context.live -= guards.split(answer, frozenset([release]))[1]
            return answer[release]
        return Ours("detect()") if name == "detect" else None


def _tolerates_absence(call: ast.Call) -> bool:
    """``mock.patch(..., create=True)`` and ``monkeypatch.setattr(..., raising=False)``."""
    return any(keyword.arg in ("create", "raising") for keyword in call.keywords)
