"""How the installed packages fit one verl: which break it, and which are only outside what it declares.

It imports none of them, since an engine's import may need a GPU.
"""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from importlib import metadata
from importlib.machinery import all_suffixes
from importlib.util import find_spec
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet

from verl_compat.catalog import neighbours
from verl_compat.catalog.neighbours import CORE, NEIGHBOURS, Break, Need
from verl_compat.catalog.source import parse
from verl_compat.installed.packages import version_of

PIP_NAMES = {
    "PIL": "pillow",
    "hydra": "hydra-core",
    "ray": "ray[default]",
    "transfer_queue": "TransferQueue",
    "yaml": "PyYAML",
    "zmq": "pyzmq",
}
_OLD_PYARROW = "pyarrow<23"
# These cannot stay as they are when numpy, pyarrow or transformers go back, and pip re-resolves only what is named.
_FOLLOWERS = ["datasets", "peft"]
_FOLLOWED = ("numpy", "pyarrow", "transformers")
_ENGINES = ("vllm", "sglang", "megatron-core")
_MAKES_NAMES = re.compile(rb"^def __getattr__\b|\bimport \*|sys\.modules\[|globals\(\)|__path__", re.MULTILINE)


@dataclass
class Fault:
    problem: str
    #: What to give to ``pip install``.
    install: list[str]
    #: What to give to a second ``pip install``, whose options must not reach the other packages.
    reinstall: list[str] = field(default_factory=list)


@dataclass
class Fit:
    version: str
    #: The nearest catalogued release.
    release: str
    needs: Sequence[Need]
    pyarrow_imports: bool = True
    #: This verl is yet to be installed, so that pip will move what it requires.
    is_planned: bool = False
    #: Why each installed package of `LOADED_LATE` that failed to import did so.
    import_errors: Mapping[str, str] = field(default_factory=dict)

    def faults(self) -> list[Fault]:
        found = [*self._missing(), *(fault for faults in self._by_package.values() for fault in faults)]
        # Left to itself, pip would take these past verl's limits to suit what it installs.
        caps = [str(bound) for bound in self._limits if "<" in str(bound.specifier)]
        return [Fault(fault.problem, fault.install + caps * bool(fault.install), fault.reinstall) for fault in found]

    def notes(self) -> Iterator[str]:
        for name, bound in (self._required | neighbours.of_extras(self.version)).items():
            if is_outside(bound) and name not in self._by_package:
                yield f"{name} is {version_of(name)}, and verl {self.version} declares {bound}. No break is known."
        for known in self._breaks:
            bound = Requirement(known.requirement)
            if not is_outside(bound) or self._is_certain(known) or bound.name in self._by_package:
                continue
            start = f"{bound.name} {version_of(bound.name)} breaks verl {self.release}"
            if known.variable:
                if os.environ.get(known.variable) != "1":
                    yield f"{start} unless the job has {known.variable}=1: {known.cause}."
            elif not _has(known.beside):
                yield f"{start} only beside {known.beside}, which is not installed. That needs {bound}."
            else:
                yield f"{start}, and may break this one."

    @cached_property
    def _required(self) -> dict[str, Requirement]:
        """The limits of this very release. Those of a nearby one say nothing sure about a checkout or a fork."""
        return neighbours.required(self.version)

    @cached_property
    def _breaks(self) -> list[Break]:
        return neighbours.breaks(self.release, {need.name for need in self.needs}, conditional=True)

    @cached_property
    def _limits(self) -> list[Requirement]:
        """What must hold of the packages that every job loads."""
        return [*self._required.values(), *(Requirement(known.requirement) for known in self._breaks if known.name)]

    @cached_property
    def _by_package(self) -> dict[str, list[Fault]]:
        """For each package, the faults of the first kind that it has. The later kinds say less."""
        found: dict[str, list[Fault]] = {}
        kinds = self._known_breaks, self._outside_limits, self._failing_imports, self._holding_back, self._broken
        for kind in kinds:
            earlier = set(found)
            for name, fault in kind():
                fault.install += _FOLLOWERS * (name in _FOLLOWED)
                if name not in earlier:
                    found.setdefault(name, []).append(fault)
        return found

    def _is_certain(self, known: Break) -> bool:
        return not known.variable and _has(known.beside) and (bool(known.name) or self.version == self.release)

    def _missing(self) -> Iterator[Fault]:
        for _, package, module in sorted(need for need in self.needs if need.part == CORE and "." not in need.name):
            if find_spec(package) is None:
                name = PIP_NAMES.get(package, package)
                yield Fault(f"{name} is not installed, and {module} imports it.", [str(self._required.get(name, name))])

    def _known_breaks(self) -> Iterator[tuple[str, Fault]]:
        for known in filter(self._is_certain, self._breaks):
            if is_outside(bound := Requirement(known.requirement)):
                problem = f"{bound.name} {version_of(bound.name)} breaks verl {self.version}: {known.cause}."
                yield bound.name, Fault(problem, [self._fix(bound.name)])

    def _outside_limits(self) -> Iterator[tuple[str, Fault]]:
        for name, bound in self._required.items():
            if is_outside(bound) and not neighbours.is_harmless(self.release, name, str(version_of(name))):
                problem = f"{name} is {version_of(name)}, and verl {self.version} requires {bound}."
                # Going back to numpy 1 would otherwise bring the next fault.
                followers = [_OLD_PYARROW] * (name == "numpy" and "1.26" in bound.specifier)
                yield name, Fault(problem, [str(bound), *followers])
        numpy = self._required.get("numpy")
        stays_old = is_outside(Requirement("numpy>=2")) and not (numpy and is_outside(numpy))
        if stays_old and (self.is_planned or not self.pyarrow_imports) and is_outside(Requirement(_OLD_PYARROW)):
            problem = f"pyarrow {version_of('pyarrow')} does not import beside numpy {version_of('numpy')}."
            yield "pyarrow", Fault(problem, [_OLD_PYARROW])

    def _failing_imports(self) -> Iterator[tuple[str, Fault]]:
        for package in filter(version_of, NEIGHBOURS):
            wanted = (need for need in self.needs if neighbours.owner(need.name) == package)
            if need := next((need for need in wanted if all(map(lacks, need.name.split("|")))), None):
                problem = f"{package} {version_of(package)} has no {need.name.replace('|', ' or ')}"
                problem += f", which {need.module} imports."
                if declared := neighbours.of_extras(self.version).get(package):
                    problem += f" verl {self.version} declares {declared}."
                yield package, Fault(problem, [self._fix(package)])

    def _holding_back(self) -> Iterator[tuple[str, Fault]]:
        """The neighbours that cannot stay beside a package that must move."""
        moving = {bound.name: bound for bound in self._limits if is_outside(bound)}
        for package in filter(version_of, NEIGHBOURS):
            for asked in requirements_of(package):
                if (bound := moving.get(asked.name)) and not _overlap(asked.specifier, bound.specifier):
                    problem = f"{package} {version_of(package)} requires {asked.name}{asked.specifier}"
                    yield package, Fault(f"{problem}, and verl {self.version} needs {bound}.", [self._fix(package)])

    def _broken(self) -> Iterator[tuple[str, Fault]]:
        """A build for another torch, or from git, has the same version as one that works. So pip must be forced."""
        for package, error in self.import_errors.items():
            version, base = version_of(package), neighbours.STANDS_ON.get(package)
            problem = f"{package} {version} does not import, and {neighbours.LOADED_LATE[package][1]}: {error}"
            advised = neighbours.advised(self.release, package) if base or package in _ENGINES else None
            pin = advised or f"{package}=={version and version.base_version}"
            options = neighbours.BUILD_OPTIONS.get(package, ())
            # Without options a plain install comes first, to bring what the package requires.
            first = [] if options else [pin, *([self._fix(base)] if base else [])]
            yield package, Fault(problem, first, [*options, pin])

    def _fix(self, package: str) -> str:
        advised = neighbours.advised(self.release, package) if package in _ENGINES else None
        known = (b.requirement for b in self._breaks if not b.variable and Requirement(b.requirement).name == package)
        return advised or next(known, None) or str(self._required.get(package, package))


def _overlap(first: SpecifierSet, second: SpecifierSet) -> bool:
    """If any version meets both, then so does one at or just above a version that they name."""
    both = first & second
    named = [clause.version.removesuffix(".*") for clause in both if clause.operator != "==="]
    tried = ["0", *named, *(f"{version}.0.0.1" for version in named if version.replace(".", "").isdecimal())]
    return any(both.contains(version, prereleases=True) for version in tried)


def _has(requirement: str) -> bool:
    """True of no requirement."""
    return not requirement or bool(version_of((bound := Requirement(requirement)).name) and not is_outside(bound))


def is_outside(bound: Requirement) -> bool:
    """Whether the package is installed at a version outside ``bound``. A nightly counts as its release."""
    version = version_of(bound.name)
    return version is not None and not bound.specifier.contains(version.base_version)


def requirements_of(package: str) -> Iterator[Requirement]:
    """What an installed package always asks for on this machine."""
    for text in metadata.requires(package) or ():
        with suppress(InvalidRequirement):
            needed = Requirement(text)
            if needed.marker is None or needed.marker.evaluate({"extra": ""}):
                yield needed


def lacks(dotted: str) -> bool:
    """Whether an import of this module or name certainly fails, although its package is there."""
    top, *parts = dotted.split(".")
    spec = find_spec(top)
    folders = [Path(folder) for folder in (spec.submodule_search_locations or ())] if spec else []
    files = [folder / "__init__.py" for folder in folders]
    for part in parts:
        inside = [folder / part for folder in folders if (folder / part).is_dir()]
        modules = [file for folder in folders for end in all_suffixes() if (file := folder / (part + end)).is_file()]
        if not inside and not modules:
            return bool(files) and not any(_may_give(file, part) for file in files if file.is_file())
        folders, files = inside, modules or [folder / "__init__.py" for folder in inside]
    return False


def _may_give(file: Path, name: str) -> bool:
    try:
        data = file.read_bytes()
        if file.suffix != ".py" or _MAKES_NAMES.search(data):
            return True
        return name.encode() in data and name in _bound(parse(data))
    except (OSError, SyntaxError, ValueError):
        return True


def _bound(scope: ast.AST) -> Iterator[str]:
    for node in ast.iter_child_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, ast.expr) or isinstance(node, ast.Tuple):
            yield from _bound(node)
