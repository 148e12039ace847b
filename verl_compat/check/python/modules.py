"""What the project's Python files give to each other: subclasses of verl's, re-exports and version tests."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

from verl_compat.catalog.source import decode
from verl_compat.check.project import Project, once_per_project
from verl_compat.check.python.values import (
    NOTHING,
    Instance,
    Known,
    Named,
    Ours,
    OwnClass,
    OwnFunction,
    OwnModule,
    Values,
)

_IMPORTED = re.compile(rb"import[ \t]+(\([^)]*|[^\n\\]*(?:\\\r?\n[^\n\\]*)*)")
_FROM = re.compile(rb"from[ \t]+(\.*)([\w.]*)[ \t]+" + _IMPORTED.pattern)
_DEEPEST = 12
_MOST_READINGS = 4


@once_per_project
def modules_of(project: Project) -> Modules:
    return Modules(project.files("python"))


class Modules:
    """Files that never mention verl are read only once they turn out to import something that has to do with it."""

    def __init__(self, files: Mapping[Path, bytes]) -> None:
        self._files = files
        #: Reads a file, which then calls `publish`.
        self.read: Callable[[Path], object] = lambda path: None
        self.wanted: set[Path] = set()
        self._exports: dict[Path, dict[str, Values]] = {}
        self._readings: dict[Path, int] = {}
        self._open: list[Path] = []
        #: Who asked a module for which name, and got nothing.
        self._refused: set[tuple[Path, Path, str]] = set()
        self._found: dict[tuple[Path, str, int], Path | None] = {}

    def read_all(self) -> None:
        """Reads the wanted files, and then those that get something from them."""
        waiting = sorted(self.wanted)
        while waiting:
            for path in waiting:
                if path not in self._exports:
                    self._read(path)
            late = {asker for asker, module, name in self._refused if self._gives(module, name)}
            self._refused = {row for row in self._refused if row[0] not in late}
            again = {path for path in late if self._readings[path] < _MOST_READINGS}
            for path in again:
                del self._exports[path]
            self.wanted.update(list(self._importers()))
            waiting = sorted(self.wanted - self._exports.keys())

    def publish(self, path: Path, names: Mapping[str, Values]) -> None:
        self._exports[path] = {name: values for name, values in names.items() if self._is_of_interest(values)}

    def find(self, importer: Path, module: str, level: int = 0) -> Path | None:
        """The project's file for an import, if it has one."""
        if not level and module.partition(".")[0] not in self._top_names:
            return None
        question = importer.parent, module, level
        if question not in self._found:
            roots = importer.parents[level - 1 : level] if level else self._roots(importer, module)
            stems = (f"{root}/{module.replace('.', '/')}".rstrip("/") for root in roots)
            self._found[question] = next(filter(None, map(self._by_stem.get, stems)), None)
        return self._found[question]

    def member(self, importer: Path, module: Path, name: str) -> Values | OwnModule:
        """What ``from module import name`` gives."""
        if module not in self.wanted and self._hands_on(module, name):
            self.wanted.add(module)  # now, or the importer would have to be read again
        if values := self.exports(module).get(name):
            return values
        if module.name == "__init__.py" and (inner := self._by_stem.get(f"{module.parent}/{name}")):
            return OwnModule(inner)
        self._refused.add((importer, module, name))
        return NOTHING

    def exports(self, module: Path) -> Mapping[str, Values]:
        is_ready = module in self._exports or module in self._open or len(self._open) >= _DEEPEST
        if module in self.wanted and not is_ready:
            self._read(module)
        return self._exports.get(module, {})

    def _read(self, path: Path) -> None:
        self._readings[path] = self._readings.get(path, 0) + 1
        self._open.append(path)
        self.read(path)
        self._open.pop()
        self._exports.setdefault(path, {})

    def _hands_on(self, module: Path, name: str) -> bool:
        """Whether it imports this name from a file that is wanted."""
        has_name = name.encode(errors="replace") in self._imported.get(module, ())
        return has_name and any(name in names and file in self.wanted for file, names in self._sources(module))

    def _sources(self, path: Path) -> Iterator[tuple[Path | None, list[str]]]:
        """The file and the names of each `from ... import`."""
        for dots, module, names in _FROM.findall(self._files[path]):
            yield self.find(path, decode(module), len(dots)), re.findall(r"\w+", decode(names))

    def _takes_an_export(self, path: Path) -> bool:
        return any(
            file and not self._exports.get(file, {}).keys().isdisjoint(names) for file, names in self._sources(path)
        )

    def _gives(self, module: Path, name: str) -> bool:
        return bool(self._exports.get(module)) if name == "*" else name in self._exports.get(module, ())

    def _importers(self) -> Iterator[Path]:
        by_module: dict[bytes, set[bytes]] = {}
        for path, exports in self._exports.items():
            stem = path.parent.name if path.name == "__init__.py" else path.stem
            by_module.setdefault(stem.encode(errors="replace"), set()).update(name.encode() for name in exports)
        names = set().union(*by_module.values())
        for path, words in self._imported.items() if names else ():
            if path not in self.wanted:
                data = self._files[path]
                stems = [stem for stem in by_module if stem + b" import" in data] if b"*" in words else words
                used = (b"." + name if stem in words else b"" for stem in stems for name in by_module.get(stem, ()))
                if (not names.isdisjoint(words) and self._takes_an_export(path)) or any(t in data for t in used):
                    yield path

    @cached_property
    def _imported(self) -> dict[Path, set[bytes]]:
        """The words after each `import`, in the files that are not read anyway."""
        others = (path for path in self._files if path not in self.wanted)
        return {path: set(re.findall(rb"\w+|\*", b" ".join(_IMPORTED.findall(self._files[path])))) for path in others}

    @cached_property
    def _by_stem(self) -> dict[str, Path]:
        stems = {str(path).removesuffix(".py").removesuffix("/__init__"): path for path in self._files}
        # A folder with no __init__.py is a package too.
        return {str(folder): folder / "__init__.py" for folder in {path.parent for path in self._files}} | stems

    @cached_property
    def _top_names(self) -> dict[str, list[str]]:
        """The folders from which each name can be imported, were they on the path."""
        found: dict[str, list[str]] = {}
        above = {str(up) for folder in {path.parent for path in self._files} for up in folder.parents}
        for stem in above | self._by_stem.keys():
            folder, _, name = stem.rpartition("/")
            if self._by_stem.get(folder) not in self._files:
                found.setdefault(name, []).append(folder)
        return found

    def _roots(self, importer: Path, module: str) -> list[Path | str]:
        around: list[Path | str] = [up for up in importer.parents if self._by_stem.get(str(up)) not in self._files]
        elsewhere = self._top_names[module.partition(".")[0]]
        return [*around, *elsewhere] if len(elsewhere) == 1 else around

    def _is_of_interest(self, values: Values) -> bool:
        for release, thing in values.items():
            thing = thing.of if isinstance(thing, Instance) else thing
            if isinstance(thing, Named | Ours) or (isinstance(thing, Known) and thing.by_release):
                return True
            if isinstance(thing, OwnClass) and any(thing.verl_bases(release)):
                return True
            if isinstance(thing, OwnFunction):
                results = (result for _, returned in thing.returns for result in returned.values())
                return any(isinstance(result, Known) and result.by_release for result in results)
        return False
