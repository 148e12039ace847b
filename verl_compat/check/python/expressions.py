"""Reads an expression: reports what breaks in it, and says what it stands for."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from verl_compat.check.python import (
    config_reads,
    contracts,
    fallbacks,
    guards,
    lookups,
    transformers_calls,
    written_settings,
)
from verl_compat.check.python.context import Context
from verl_compat.check.python.values import (
    NOTHING,
    OPAQUE,
    Instance,
    Key,
    Known,
    Named,
    OwnClass,
    OwnFunction,
    OwnModule,
    Scope,
    Values,
    last_name,
    one_of,
    text_of,
)

#: Attributes that say something whatever they are taken from.
_WATCHED_NAMES = config_reads.SECTIONS | transformers_calls.WATCHED


class Expressions:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.function: OwnFunction | None = None
        self._may_name_keys = config_reads.may_name_keys(context.source.text)
        self.has_settings = written_settings.has_dicts(context.source.text)
        #: By the type of the node. Whoever makes this object adds the reader of calls.
        self.readers: dict[type, Callable[[Any], Values]] = {
            ast.Attribute: self.chain,
            ast.Await: lambda node: self.read(node.value),
            ast.BinOp: self._arithmetic,
            ast.BoolOp: self._boolean,
            ast.Compare: self._comparison,
            ast.Dict: self._dictionary,
            ast.FormattedValue: self._formatted,
            ast.IfExp: self._conditional,
            ast.Lambda: self._lambda,
            ast.List: self._sequence,
            ast.NamedExpr: self._walrus,
            ast.Subscript: self._subscript,
            ast.Tuple: self._sequence,
            ast.UnaryOp: lambda node: self._fold(node, [node.operand]),
            **dict.fromkeys((ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp), self._comprehension),
        }

    def read(self, node: ast.expr) -> Values:
        # Over half of all nodes are these two leaves, so they are read without a further call.
        if type(node) is ast.Name:
            values = self.context.scope.get(node.id)
            if values and isinstance(one_of(values), (OwnFunction, OwnClass)):
                self.context.mention(node.id)
            return values
        if type(node) is ast.Constant:
            if self._may_name_keys:
                config_reads.check_string(self.context, node)
            return NOTHING
        reader = self.readers.get(type(node))
        return reader(node) if reader else self.read_parts(node)

    def assign(self, target: ast.expr, values: Values) -> None:
        if isinstance(target, ast.Name):
            self.context.bind(target.id, values)
        elif isinstance(target, (ast.Tuple, ast.List)):
            first = contracts.unpack(self.context, target.elts, values)
            opaque = self.context.everywhere(OPAQUE) if guards.depends_on_release(values) else NOTHING
            for place, item in enumerate(target.elts):
                self.assign(item, first if first and not place else opaque)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, NOTHING)
        elif isinstance(target, ast.Attribute):
            self.store(target, self.read(target.value), target.attr, values)
        else:
            self.read(target)

    def instances(self, annotation: ast.expr | None, is_parameter: bool = False) -> Values:
        """What a name with this annotation holds."""
        if not isinstance(annotation, (ast.Name, ast.Attribute)):
            return NOTHING
        # A base class stands for subclasses that have more, and a config class as often for a DictConfig.
        if "Base" in last_name(annotation) or (is_parameter and last_name(annotation).endswith("Config")):
            return NOTHING
        if type(annotation) is ast.Name and not self.context.scope.get(annotation.id):
            return NOTHING
        with self.context.muted():
            classes = self.read(annotation)
        return {r: Instance(c) for r, c in classes.items() if isinstance(c, Named) and c.is_class}

    def read_parts(self, node: ast.AST) -> Values:
        for part in ast.iter_child_nodes(node):
            if isinstance(part, ast.expr):
                self.read(part)
        return NOTHING

    def _fold(self, node: ast.expr, parts: list[ast.expr]) -> Values:
        known = {part: values for part in parts if (values := self.read(part))}
        return guards.fold(node, known, self.context.live) if known else NOTHING

    def chain(self, node: ast.Attribute | ast.Subscript, is_called: bool = False) -> Values:
        """Takes a whole chain at once, so that a config key is reported in full."""
        if type(node) is ast.Attribute and type(node.value) is ast.Name and node.attr not in _WATCHED_NAMES:
            # By far the commonest chain, and most often of something unknown.
            values = self.read(node.value)
            if not values:
                return NOTHING
            if type(first := one_of(values)) is not Key:
                return self._step(node, values, first, node.attr, is_called)
        steps: list[tuple[ast.Attribute | ast.Subscript, str]] = []
        root: ast.expr = node
        while type(root) is ast.Attribute or type(root) is ast.Subscript:
            if not (name := root.attr if isinstance(root, ast.Attribute) else text_of(root.slice)):
                break
            steps.append((root, name))
            root = root.value
        values = self.read(root)
        if steps and steps[0][1] in transformers_calls.WATCHED and isinstance(node, ast.Attribute):
            transformers_calls.check_attribute(self.context, node)
        steps.reverse()
        for place, (step, name) in enumerate(steps):
            if not values and name not in config_reads.SECTIONS:
                continue
            first = one_of(values)
            if (section := _section(step.value, first, name)) is not None:
                chain = ".".join([section, *(name for _, name in steps[place:])]).lstrip(".")
                return config_reads.check_read(self.context, node, chain)
            if values:
                values = self._step(step, values, first, name, is_called and step is node)
        return values

    def _step(
        self, node: ast.Attribute | ast.Subscript, owners: Values, first: object, name: str, is_called: bool
    ) -> Values:
        context = self.context
        fallbacks.check_use(context, node, owners)
        if isinstance(node, ast.Subscript) or (isinstance(first, Known) and first.value is not None):
            # A method of a plain value is worked out with its arguments.
            return owners if is_called else guards.fold(node, {node.value: owners}, context.live)
        if isinstance(first, OwnModule):
            return context.own(first.path, name)
        if isinstance(first, Instance) and isinstance(own := first.of, OwnClass):
            if first.bases_only:
                own.super_calls.add(name)
            else:
                context.looked_up.add(name)
                if not own.bases and name.startswith("_"):
                    context.mention(f"{own.node.name}.{name}")
                if name not in own.attributes and self.function and not is_called:
                    own.early_readers.setdefault(name, set()).add(self.function)
                if name in own.attributes or name in own.members.names or not any(own.bases):
                    return own.attributes.get(name, NOTHING)
        elif self.function and self.function.method_of and name == self.function.node.name:
            self.function.method_of.super_calls.add(name)
        contracts.check_result(context, owners, name)
        return lookups.attribute(context, node, owners, name, is_called)

    def store(self, node: ast.expr, owners: Values, name: str, values: Values) -> None:
        owner = one_of(owners)
        own = owner.of if isinstance(owner, Instance) else owner
        if not isinstance(own, OwnClass):
            self.context.patched.add(name)
            lookups.check_patch(self.context, node, owners, name)
            return
        self.context.own_members.add(name)
        if all(isinstance(thing, Known) and thing.value is None for thing in values.values()) and values:
            return
        # Methods run in any order, so an attribute means something only while all that is stored in it agrees.
        old = own.attributes.get(name)
        live, stored = self.context.live, own.stored_on.get(name, frozenset())
        new = {r: thing for r, thing in values.items() if r in live and r not in stored}
        own.attributes[name] = new | {r: t for r, t in (old or NOTHING).items() if r not in live or values.get(r) == t}
        own.stored_on[name] = stored | live

    def _subscript(self, node: ast.Subscript) -> Values:
        if text_of(node.slice) and isinstance(node.ctx, ast.Load):
            return self.chain(node)
        self.read(node.slice)
        if not (owners := self.read(node.value)):
            return NOTHING
        contracts.check_subscript(self.context, node, owners)
        return guards.fold(node, {node.value: owners}, self.context.live)

    def has_key(self, owner: ast.expr, name: str) -> Values:
        section = self.section_of(owner, name)
        return NOTHING if section is None else config_reads.having(self.context, section, name)

    def section_of(self, owner: ast.expr, name: str) -> str | None:
        """The section of verl's config that ``owner`` is, when it is asked for ``name``."""
        root = owner
        while isinstance(root, ast.Attribute) or (isinstance(root, ast.Subscript) and text_of(root.slice)):
            root = root.value
        if not isinstance(root, ast.Name):  # to read more than a chain twice would double the work at each level
            return None
        with self.context.muted():
            return _section(owner, one_of(self.read(owner)), name)

    def _comparison(self, node: ast.Compare) -> Values:
        folded = self._fold(node, [node.left, *node.comparators])
        if not folded and isinstance(node.ops[0], (ast.In, ast.NotIn)) and (name := text_of(node.left)):
            live = self.context.live
            true, false = guards.split(self.has_key(node.comparators[0], name), live)
            return guards.answer(*((true, false) if isinstance(node.ops[0], ast.In) else (false, true)), live)
        return folded

    def _boolean(self, node: ast.BoolOp) -> Values:
        context = self.context
        entered = context.live
        decided: frozenset[str] = frozenset()
        is_and = isinstance(node.op, ast.And)
        for operand in node.values:
            true, false = guards.split(self.read(operand), context.live)
            context.live, stops = (true, false) if is_and else (false, true)
            decided |= stops
        undecided, context.live = context.live, entered
        return guards.answer(*((undecided, decided) if is_and else (decided, undecided)), entered)

    def _conditional(self, node: ast.IfExp) -> Values:
        context = self.context
        test, entered = self.read(node.test), context.live
        true, false = guards.split(test, entered)
        values: Values = {}
        for part, live in ((node.body, true), (node.orelse, false)):
            context.live = live
            result = self.read(part) or (guards.literal(part, live, by_release=True) if true != false else NOTHING)
            values |= {release: result[release] for release in live - (true & false) if release in result}
        context.live = entered
        return values

    def _arithmetic(self, node: ast.expr) -> Values:
        while isinstance(node, ast.BinOp):  # a long sum is a deep tree
            self.read(node.right)
            node = node.left
        self.read(node)
        return NOTHING

    def _sequence(self, node: ast.List | ast.Tuple) -> Values:
        for flag, module in zip(node.elts, node.elts[1:], strict=False):
            if text_of(flag) == "-m":
                lookups.import_string(self.context, module, text_of(module))
        parts = {item: values for item in node.elts if (values := self.read(item))}
        is_version = parts and len(parts) == len(node.elts)
        return guards.fold(node, parts, self.context.live) if is_version else NOTHING

    def _dictionary(self, node: ast.Dict) -> Values:
        if self.has_settings:
            written_settings.check_dict(self.context, node)
        for key, value in zip(node.keys, node.values, strict=True):
            if text_of(key) == "_target_":
                lookups.import_string(self.context, value, text_of(value))
        return self.read_parts(node)

    def _formatted(self, node: ast.FormattedValue) -> Values:
        self.read(node.value)
        return self.read(node.format_spec) if node.format_spec else NOTHING

    def _walrus(self, node: ast.NamedExpr) -> Values:
        values = self.read(node.value)
        self.assign(node.target, values)
        return values

    def _lambda(self, node: ast.Lambda) -> Values:
        context = self.context
        outer = context.scope
        context.scope = Scope(outer, {name.arg: NOTHING for name in ast.walk(node.args) if isinstance(name, ast.arg)})
        self.read(node.body)
        context.scope = outer
        return NOTHING

    def _comprehension(self, node: ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp) -> Values:
        context = self.context
        outer, entered = context.scope, context.live
        context.scope = Scope(outer)
        depends_on_release = False
        for generator in node.generators:
            depends_on_release |= guards.depends_on_release(self.read(generator.iter))
            self.assign(generator.target, NOTHING)
            if contracts.is_group(context, generator.iter, depth=0):
                context.note_given(generator.target, generator.iter)
            for test in generator.ifs:
                context.live = guards.split(self.read(test), context.live)[0]
        self.read_parts(node)
        context.scope, context.live = outer, entered
        return context.everywhere(OPAQUE) if depends_on_release else NOTHING


def _section(owner: ast.expr, thing: object, name: str) -> str | None:
    """The config section that ``owner``, which stands for ``thing``, is, if it is one."""
    if isinstance(thing, Key):
        return thing.name
    is_root = name in config_reads.SECTIONS and config_reads.CONFIG_NAME.search(last_name(owner))
    return "" if is_root and not isinstance(thing, Instance) else None
