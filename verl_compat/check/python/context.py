"""Where the reader of a file stands: which releases get here, what catches a fault, and what names mean."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from verl_compat.catalog import history
from verl_compat.check.findings import Finding, Releases, Source
from verl_compat.check.project import FileTask
from verl_compat.check.python.modules import modules_of
from verl_compat.check.python.values import NOTHING, Known, OwnModule, Scope, Values, last_name

Located = ast.expr | ast.stmt | ast.alias
#: Each name that a branch has bound, with what it meant before.
Rebound = dict[tuple[Scope, str], Values | None]

# A broad handler is taken for a guard only around imports. Elsewhere it hides the fault and fixes nothing.
_CAUGHT_BY = {
    "ModuleNotFoundError": {"ModuleNotFoundError", "ImportError", "Exception", "BaseException"},
    "ImportError": {"ImportError", "Exception", "BaseException"},
    "AttributeError": {"AttributeError", "ConfigAttributeError"},
    "TypeError": {"TypeError"},
}
_BLOCKS = ("body", "orelse", "handlers", "finalbody", "cases")


@dataclass
class Catcher:
    """A ``try`` that goes on after these exceptions, and the releases on which it has caught one."""

    exceptions: set[str]
    caught: set[str] = field(default_factory=set)
    #: The line and the path of the import that failed on each.
    imports: dict[str, tuple[int, str]] = field(default_factory=dict)


@dataclass
class Fault:
    finding: Finding
    owner: str
    #: Withdraws the finding, given what the rest of the file turned out to hold.
    unless: Callable[[], bool] | None


class Context:
    def __init__(self, source: Source, task: FileTask, module: ast.Module) -> None:
        self.source, self.task, self.module = source, task, module
        self.project = task.project
        self._is_ascii = source.text.isascii()
        self.releases = task.releases | task.written_for
        #: The releases that entered the function being read, and those that have got this far in it.
        self.entered = self.live = self.releases
        self.aliased = task.aliased
        self.scope = Scope()
        self.catchers: list[Catcher] = []
        self.is_muted = False
        self.statement_line = 1
        self.owner = ""
        self.faults: dict[tuple[int, str, str, str], Fault] = {}
        #: The file's own functions and classes: who mentions each, and on which releases.
        self.mentions: dict[str, set[tuple[str, Releases]]] = {}
        #: The class of each private method, which runs no more widely than that class does.
        self.enclosing: dict[str, str] = {}
        #: Attributes and methods that the file gives to its own classes, and those that it gives to others.
        self.own_members: set[str] = set()
        self.patched: set[str] = set()
        #: The names that the file looks up on instances of its own classes.
        self.looked_up: set[str] = set()
        #: Attributes that were found on every release, with the owner whose id is in the key.
        self.found: dict[tuple[int, str, bool, Releases], tuple[Values, Values]] = {}
        #: The parts of the dicts that have been judged as settings.
        self.judged: set[ast.AST] = set()
        self._given: dict[str, list[ast.expr]] = {}
        self._rebound: list[Rebound] = []
        self._unchecked: set[int] = set()

    def statements(self) -> Iterator[ast.stmt]:
        """All of the file's. Leaving the expressions out makes this ten times as fast as `ast.walk`."""
        stack: list[ast.AST] = [self.module]
        while stack:
            node = stack.pop()
            if isinstance(node, ast.stmt):
                yield node
            if hasattr(node, "body") or hasattr(node, "cases"):
                stack += (part for block in _BLOCKS for part in getattr(node, block, ()))

    @cached_property
    def assigned(self) -> dict[str, list[ast.expr]]:
        """What the file gives to each name or attribute, or to an item of it, in any of its functions."""
        for node in self.statements():
            if isinstance(node, ast.For):
                self.note_given(node.target, node.iter)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                self.note_given(node.targets[-1] if isinstance(node, ast.Assign) else node.target, node.value)
        return self._given

    def note_given(self, target: ast.expr, value: ast.expr) -> None:
        if last_name(value) == "items" and isinstance(target, ast.Tuple):
            target = target.elts[-1]
        if name := last_name(target.value if isinstance(target, ast.Subscript) else target):
            self._given.setdefault(name, []).append(value)

    def everywhere(self, thing: object) -> Values:
        return dict.fromkeys(self.live, thing)

    def report(
        self,
        rule: str,
        node: Located,
        subject: str,
        releases: Iterable[str],
        problem: str,
        advice: str = "",
        *,
        raises: str | None = None,
        unless: Callable[[], bool] | None = None,
    ) -> Finding | None:
        """Notes a fault on those of ``releases`` that get here, unless the code expects what it ``raises``."""
        failing = self.live.intersection(releases)
        if not failing or self.is_muted:
            return None
        for catcher in reversed(self.catchers):
            if raises and catcher.exceptions & _CAUGHT_BY[raises]:
                catcher.caught |= failing
                if rule.startswith("missing-") and isinstance(node, ast.alias):
                    catcher.imports |= dict.fromkeys(failing, (node.lineno, history.to_path(subject)))
                self.live -= failing
                return None
        offset = self.offset(node.lineno, node.col_offset)
        key = offset, rule, problem, advice
        if key in self.faults:
            self.faults[key].finding.fails_on |= failing
        else:
            finding = self.source.add(offset, rule, subject, failing, problem, advice, self.statement_line)
            self.faults[key] = Fault(finding, self.owner, unless)
        return self.faults[key].finding

    def unchecked(self, node: Located, subject: str, problem: str) -> None:
        offset = self.offset(node.lineno, node.col_offset)
        if not self.is_muted and offset not in self._unchecked:
            self._unchecked.add(offset)
            self.source.add_unchecked(offset, subject, problem, self.statement_line if self.statement_line > 1 else 0)

    def own(self, module: Path, name: str) -> Values:
        """What a name of another file of the project stands for."""
        found = modules_of(self.project).member(self.source.path, module, name)
        return self.everywhere(found) if isinstance(found, OwnModule) else found

    def offset(self, line: int, utf8_column: int) -> int:
        start = self.source.line_starts[line - 1]
        if self._is_ascii:
            return start + utf8_column
        return start + len(self.source.text[start : start + utf8_column].encode()[:utf8_column].decode())

    def mention(self, name: str) -> None:
        self.mentions.setdefault(name, set()).add((self.owner, self.live))

    def bind(self, name: str, values: Values) -> None:
        """Gives ``name`` a meaning on the releases that get here."""
        names = self.scope.names
        old = names.get(name)
        if self._rebound:
            self._rebound[-1].setdefault((self.scope, name), old)
        if (old or values) and self.live != self.releases:
            kept = {release: thing for release, thing in (old or NOTHING).items() if release not in self.live}
            values = kept | {release: thing for release, thing in values.items() if release in self.live}
        names[name] = values

    def enter_branch(self, live: Releases) -> None:
        """Begins code that ``live`` releases may run."""
        self.live = live
        self._rebound.append({})

    def leave_branch(self, doubtful: Releases) -> None:
        """Ends it. The ``doubtful`` releases may also have passed it by."""
        for (scope, name), old in self._rebound.pop().items():
            if self._rebound:
                self._rebound[-1].setdefault((scope, name), old)
            if old is not None and (new := scope.names[name]):
                scope.names[name] = {
                    release: thing
                    for release, thing in new.items()
                    if release not in doubtful or old.get(release) in (thing, Known(None))
                }

    @contextmanager
    def inside(self, scope: Scope, live: Releases, owner: str) -> Iterator[None]:
        """For a function's body, which no ``try`` around its definition guards."""
        place = self.scope, self.live, self.entered, self.owner, self.statement_line
        guards = self.is_muted, self.catchers, self._rebound
        self.scope, self.live, self.entered, self.owner, self.statement_line = scope, live, live, owner, 1
        self.is_muted, self.catchers, self._rebound = False, [], []
        yield
        self.scope, self.live, self.entered, self.owner, self.statement_line = place
        self.is_muted, self.catchers, self._rebound = guards

    @contextmanager
    def muted(self) -> Iterator[None]:
        """For code that never runs, such as annotations, but that tells what names mean."""
        was, self.is_muted = self.is_muted, True
        yield
        self.is_muted = was
