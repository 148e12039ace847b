"""Follows a file's control flow, keeping track of the releases that reach each statement."""

from __future__ import annotations

import ast
from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

from verl_compat.check.findings import Finding, Releases
from verl_compat.check.python import fallbacks, guards, lookups, subclasses, transformers_calls, written_settings
from verl_compat.check.python.calls import Calls
from verl_compat.check.python.context import Catcher, Context
from verl_compat.check.python.expressions import Expressions
from verl_compat.check.python.modules import modules_of
from verl_compat.check.python.values import (
    NOTHING,
    OPAQUE,
    Function,
    Instance,
    Known,
    Ours,
    OwnClass,
    OwnFunction,
    OwnModule,
    Scope,
    Values,
    last_name,
    text_of,
)

_NOWHERE: Releases = frozenset()
_PLAIN_BASES = ("ABC", "object")
_DEEPEST_CALL = 8


class Statements:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.expressions = Expressions(context)
        self.expressions.readers[ast.Call] = Calls(self.expressions, self._result_of).read
        self.classes: list[tuple[OwnClass, str]] = []
        #: The names of each import that fail, for ``fix``.
        self.failed_imports: dict[ast.Import | ast.ImportFrom, dict[ast.alias, Finding]] = {}
        self._waiting: deque[OwnFunction] = deque()
        self._class: OwnClass | None = None
        self._call_depth = 0
        self._functions: list[Function] = []
        self._readers: dict[type, Callable[[Any], object]] = {
            ast.AnnAssign: self._assignment,
            ast.Assert: self._assertion,
            ast.Assign: self._assignment,
            ast.ClassDef: self._class_definition,
            ast.Expr: lambda node: self.expressions.read(node.value),
            ast.If: self._if,
            ast.Import: self._import,
            ast.ImportFrom: self._import_from,
            ast.Match: self._match,
            **dict.fromkeys((ast.FunctionDef, ast.AsyncFunctionDef), self._function_definition),
            **dict.fromkeys((ast.For, ast.AsyncFor, ast.While), self._loop),
            **dict.fromkeys((ast.With, ast.AsyncWith), self._with),
            **dict.fromkeys((ast.Try, getattr(ast, "TryStar", ast.Try)), self._try),
            **dict.fromkeys((ast.Return, ast.Raise, ast.Continue, ast.Break), self._exit),
        }

    def read_module(self, module: ast.Module) -> None:
        self._block(module.body)
        self._read_waiting()
        for own, _ in self.classes:
            typed = (name for name, values in own.attributes.items() if values and not _is_plain(values))
            again = {method for name in typed for method in own.early_readers.get(name, ())}
            self._waiting += sorted(again, key=lambda method: method.node.lineno)
        for method in self._waiting:
            method.is_read = False
        self._read_waiting()
        for own, owner in self.classes:
            self.context.owner = owner
            subclasses.check_class(self.context, own)

    def release_tree(self) -> None:
        """Scopes and functions refer to each other, so without this the tree would wait for the collector."""
        for function in self._functions:
            function.body.clear()

    def _block(self, statements: Iterable[ast.stmt]) -> None:
        context, reader_of, plain = self.context, self._readers.get, self.expressions.read_parts
        for statement in statements:
            if not context.live:
                break
            context.statement_line = statement.lineno
            reader_of(type(statement), plain)(statement)

    def _import(self, node: ast.Import) -> None:
        context = self.context
        for alias in node.names:
            package, _, rest = alias.name.partition(".")
            values = NOTHING
            if package == "verl":
                values, finding = lookups.import_path(context, alias, alias.name)
                if finding and alias.asname:
                    self.failed_imports.setdefault(node, {})[alias] = finding
                values = values if alias.asname else lookups.import_path(context, alias, package)[0]
            elif package == "verl_compat":
                values = context.everywhere(Ours(rest if alias.asname else ""))
                context.aliased |= rest == "aliases.autoload"
            elif file := modules_of(context.project).find(context.source.path, alias.name if alias.asname else package):
                values = context.everywhere(OwnModule(file))
            context.bind(alias.asname or package, values)

    def _import_from(self, node: ast.ImportFrom) -> None:
        context = self.context
        package, _, rest = ("" if node.level else node.module or "").partition(".")
        file = modules_of(context.project).find(context.source.path, node.module or "", node.level)
        for alias in node.names:
            values = NOTHING
            if package == "verl":
                path = f"{node.module}:{alias.name}".removesuffix(":*")
                values, finding = lookups.import_path(context, alias, path)
                if path == "verl:__version__":
                    values = guards.version(context.live)
                if finding and alias.name != "*":
                    self.failed_imports.setdefault(node, {})[alias] = finding
            elif package == "verl_compat":
                values = (
                    context.everywhere(Ours(f"{rest}.{alias.name}"))
                    if rest
                    else lookups.stable(context, alias, alias.name)
                )
            elif package == "transformers":
                transformers_calls.check_name(context, alias, alias.name)
            elif file:
                values = context.own(file, alias.name)
            if alias.name == "*":
                for name, meaning in lookups.everything(context, values, file if package != "verl" else None):
                    context.bind(name, meaning)
            context.bind(alias.asname or alias.name, values)

    def _assignment(self, node: ast.Assign | ast.AnnAssign) -> None:
        context, expressions = self.context, self.expressions
        targets = node.targets if isinstance(node, ast.Assign) else [node.target]
        values = NOTHING
        if node.value is not None:
            is_flag = isinstance(node.value, ast.Constant) and isinstance(node.value.value, bool | None)
            is_guarded = (is_flag and bool(context.catchers)) or context.live != context.entered
            values = expressions.read(node.value) or guards.literal(node.value, context.live, is_guarded)
            if last_name(targets[0]) == "_target_":
                lookups.import_string(context, node.value, text_of(node.value))
        if isinstance(node, ast.AnnAssign) and _is_plain(values):
            values = expressions.instances(node.annotation) or values
        for target in targets:
            if expressions.has_settings and node.value and isinstance(target, ast.Attribute):
                written_settings.check_store(context, target, node.value)
            expressions.assign(target, values)

    def _assertion(self, node: ast.Assert) -> None:
        test, live = self.expressions.read(node.test), self.context.live
        true, false = guards.split(test, live)
        fallbacks.check_stop(self.context, node.test, false - true)
        self.context.live = live - (false - true)

    def _exit(self, node: ast.stmt) -> None:
        context, function = self.context, self.expressions.function
        if isinstance(node, ast.Return) and node.value and function:
            is_guarded = context.live != context.entered
            values = self.expressions.read(node.value) or guards.literal(node.value, context.live, is_guarded)
            function.returns.append((context.live, values))
        else:
            self.expressions.read_parts(node)
        context.live = _NOWHERE

    def _if(self, node: ast.If) -> None:
        context = self.context
        if last_name(node.test) == "TYPE_CHECKING":
            with context.muted():
                self._block(node.body)
            return self._block(node.orelse)
        test, entered = self.expressions.read(node.test), context.live
        true, false = guards.split(test, entered)
        left = entered - true - false
        if left:
            self._not_judged(node, node.test, [*node.body, *node.orelse])
        for block, live in ((node.body, true), (node.orelse, false)):
            if true != false and fallbacks.stops(block):
                context.live = entered
                fallbacks.check_stop(context, node.test, live - (true & false))
            left |= self._branch(block, live, true & false)
        context.live = left
        return None

    def _branch(self, block: list[ast.stmt], live: Releases, doubtful: Releases) -> Releases:
        """Reads ``block``, and gives the releases that come out at its end."""
        if not block:
            return live
        self.context.enter_branch(live)
        self._block(block)
        self.context.leave_branch(doubtful)
        return self.context.live

    def _loop(self, node: ast.For | ast.AsyncFor | ast.While) -> None:
        self.expressions.read(node.test if isinstance(node, ast.While) else node.iter)
        if not isinstance(node, ast.While):
            self.expressions.assign(node.target, NOTHING)
        self._any_of([node.body, node.orelse])

    def _match(self, node: ast.Match) -> None:
        if not guards.depends_on_release(self.expressions.read(node.subject)):
            return self._any_of([case.body for case in node.cases])
        return self._not_judged(node, node.subject, [statement for case in node.cases for statement in case.body])

    def _not_judged(self, node: ast.stmt, test: ast.expr, skipped: list[ast.stmt]) -> None:
        """Code that depends on the release in a way that we do not follow is listed, if it uses verl."""
        for part in (part for statement in skipped for part in ast.walk(statement)):
            is_import = isinstance(part, ast.Import | ast.ImportFrom) and "verl" in ast.unparse(part)
            if is_import or (isinstance(part, ast.Name) and not _is_plain(self.context.scope.get(part.id))):
                problem = "The code behind this test was not checked: its outcome on each release is not clear"
                self.context.unchecked(node, "version test", problem)
                break

    def _any_of(self, blocks: list[list[ast.stmt]]) -> None:
        entered = self.context.live
        for block in blocks:
            self._branch(block, entered, entered)
        self.context.live = entered

    def _with(self, node: ast.With | ast.AsyncWith) -> None:
        context = self.context
        catcher = Catcher(set())
        for item in node.items:
            manager = item.context_expr
            self.expressions.read(manager)
            if item.optional_vars:
                self.expressions.assign(item.optional_vars, NOTHING)
            if isinstance(manager, ast.Call) and last_name(manager) in ("suppress", "raises", "assertRaises"):
                catcher.exceptions.update(*map(_exception_names, manager.args))
        if not catcher.exceptions:
            return self._block(node.body)
        entered = context.live
        context.catchers.append(catcher)
        self._block(node.body)
        context.catchers.pop()
        context.live = entered
        return None

    def _try(self, node: ast.Try) -> None:
        context = self.context
        entered = context.live
        recovering = list(filter(fallbacks.recovers, node.handlers))
        bound_before = fallbacks.names_in_use(context, node)
        catcher = Catcher(set().union(*(_exception_names(handler.type) for handler in recovering)))
        context.catchers.append(catcher)
        self._block(node.body)
        context.catchers.pop()
        self._block(node.orelse)
        left = passed = context.live
        for handler in node.handlers:
            live = frozenset(catcher.caught) if handler in recovering and _is_fallback(node, handler) else entered
            if handler.name:
                context.bind(handler.name, NOTHING)
            left |= self._branch(handler.body, live, live & passed)
        self._branch(node.finalbody, entered, _NOWHERE)
        context.live = left
        if catcher.imports:
            fallbacks.mark(context, node, catcher, bound_before)

    def _function_definition(self, node: Function) -> None:
        context = self.context
        live = self._decorators(node)
        for default in filter(None, (*node.args.defaults, *node.args.kw_defaults)):
            self.expressions.read(default)
        own = self._class if context.scope.is_class else None
        scope = context.scope.parent if own and context.scope.parent else context.scope
        owner = context.owner or node.name
        if own:
            context.own_members.add(node.name)
            if node.name == "__init__" and own.bases:
                own.keeps = subclasses.kept_arguments(node)
            if node.name.startswith("_") and not node.name.endswith("__") and not own.bases:
                owner = f"{own.node.name}.{node.name}"
                context.mentions.setdefault(owner, set())
                context.enclosing[owner] = context.owner
        self._functions.append(node)
        function = OwnFunction(node, scope, live, owner, own)
        context.bind(node.name, context.everywhere(function))
        if not context.is_muted:
            self._waiting.append(function)

    def _class_definition(self, node: ast.ClassDef) -> None:
        context = self.context
        saved = context.scope, context.owner, self._class
        live = self._decorators(node)
        entered, context.live, context.owner = context.live, live, context.owner or node.name
        bases = []
        for base in node.bases:
            if last_name(base) not in _PLAIN_BASES:
                bases.append(self.expressions.read(base))
                fallbacks.check_use(context, base, bases[-1])
                subclasses.check_base(context, base, bases[-1])
        defined = entered - (live - context.live)
        context.scope = Scope(context.scope, is_class=True)
        own = self._class = OwnClass(node, bases, context.scope, context.live)
        own.file_members, own.file_lookups = context.own_members, context.looked_up
        if not context.is_muted:
            self.classes.append((own, context.owner))
        self._block(node.body)
        context.own_members.update(context.scope.names)
        context.scope, context.owner, self._class = saved
        context.live = defined
        context.bind(node.name, context.everywhere(own))

    def _decorators(self, node: Function | ast.ClassDef) -> Releases:
        """Reads them, and gives the releases on which no test mark skips the definition."""
        live = self.context.live
        for decorator in node.decorator_list:
            fallbacks.check_use(self.context, decorator, self.expressions.read(decorator))
            if isinstance(decorator, ast.Call) and not self.context.scope.is_class:
                with self.context.muted():
                    registries = self.expressions.read(decorator.func)
                subclasses.check_registered(self.context, decorator, registries, node)
            if (
                isinstance(decorator, ast.Call)
                and decorator.args
                and last_name(decorator).lower() in ("skipif", "skipunless")
            ):
                true, false = guards.split(self.expressions.read(decorator.args[0]), live)
                live = false if last_name(decorator).lower() == "skipif" else true
        return live

    def _read_waiting(self) -> None:
        while self._waiting:
            self._read_function(self._waiting.popleft())

    def _read_function(self, function: OwnFunction) -> None:
        if function.is_read:
            return
        function.is_read = True
        context, expressions, node = self.context, self.expressions, function.node
        caller, expressions.function = expressions.function, function
        with context.inside(Scope(function.scope), function.live, function.owner):
            arguments = node.args
            names = [*arguments.posonlyargs, *arguments.args, *arguments.kwonlyargs]
            context.scope.names = {
                name.arg: expressions.instances(name.annotation, is_parameter=True) for name in names
            }
            context.scope.names.update((name.arg, NOTHING) for name in (arguments.vararg, arguments.kwarg) if name)
            decorators = [last_name(decorator) for decorator in node.decorator_list]
            if (own := function.method_of) and names and "staticmethod" not in decorators:
                context.bind(names[0].arg, context.everywhere(own if "classmethod" in decorators else Instance(own)))
            self._block(node.body)
        expressions.function = caller

    def _result_of(self, function: OwnFunction) -> Values:
        """What a function of this file returns, where all its ``return`` statements agree."""
        if self._call_depth < _DEEPEST_CALL:
            self._call_depth += 1
            self._read_function(function)
            self._call_depth -= 1
        result = {}
        for release in function.live:
            things = [values.get(release) for live, values in function.returns if release in live]
            by_release = [thing for thing in things if isinstance(thing, Known) and thing.by_release]
            if things and all(thing == things[0] for thing in things):
                result[release] = things[0]
            elif by_release and not all(isinstance(thing, Known) for thing in things):
                result[release] = OPAQUE
            elif by_release and all(thing == by_release[0] for thing in by_release):
                result[release] = by_release[0]  # the other returns are for when verl is not installed
        return result


def _is_plain(values: Values) -> bool:
    return not values or all(isinstance(thing, Known) and not thing.by_release for thing in values.values())


def _exception_names(node: ast.expr | None) -> set[str]:
    if node is None:
        return {"BaseException"}
    return set(map(last_name, node.elts if isinstance(node, ast.Tuple) else [node]))


def _is_fallback(node: ast.Try, handler: ast.ExceptHandler) -> bool:
    """Whether ``handler`` is there for other releases of verl, and so runs only where the body breaks."""
    packages = set()
    for statement in node.body:
        if isinstance(statement, ast.Import):
            packages |= {alias.name.partition(".")[0] for alias in statement.names}
        elif isinstance(statement, ast.ImportFrom):
            packages.add((statement.module or "").partition(".")[0])
    if packages:
        return packages <= {"verl", "verl_compat"}
    return not _exception_names(handler.type).isdisjoint(
        ("TypeError", "AttributeError", "ImportError", "ModuleNotFoundError")
    )
