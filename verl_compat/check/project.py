"""What the check of one file may ask about the rest of the project."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property, wraps
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from verl_compat.catalog.source import decode
from verl_compat.check.findings import Finding, Releases, Source, UnreadableError

T = TypeVar("T")

REFERENCE = r"\$\{\s*(?:oc\.select:\s*)?(\w+(?:\.\w+)+)"


class File(NamedTuple):
    kind: str
    data: bytes
    path: Path


class Project:
    """Searches the text of all files, since parsing those that never mention verl would double the time."""

    def __init__(self, files: list[File]) -> None:
        self._files = files
        self._search = cache(lambda pattern: re.search(pattern.encode(), self._python) is not None)
        self._yaml_keys = cache(_keys_in)
        #: What each `once_per_project` function has made.
        self.made: dict[object, Any] = {}
        self.has_key = cache(self._has_key)
        #: The keys of overrides that `fix` leaves, and that Hydra takes only while the config has them.
        self.overridden: set[str] = set()
        #: For each config file, the workers that the jobs which take it in choose. None stands for verl's default.
        self.workers: dict[Path, set[str | None]] = {}

    def files(self, kind: str) -> dict[Path, bytes]:
        return {file.path: file.data for file in self._files if file.kind == kind}

    def defines(self, member: str) -> bool:
        return self._search(rf"def {member}\b") or self._search(rf"\.{member}\b *(:[^=\n]+)?=[^=]")

    def calls(self, method: str) -> bool:
        """Whether the project itself calls a method of this name, on something other than ``self``."""
        return self._search(rf"\.{method}\b(?<!self\.{method})(?<!super\(\)\.{method})")

    def mentions(self, name: str) -> bool:
        return self._search(rf"{name}\b")

    def registers(self, method: str) -> bool:
        """Whether one of the project's own workers offers this method to its group."""
        return method.encode() in self._registered

    def _has_key(self, key: str) -> bool:
        """Whether the project gives its config this key, in a YAML file or as the fields of its dataclasses."""
        if "." in key and self._fields.issuperset(key.encode(errors="replace").split(b".")):
            return True
        name = key.rpartition(".")[2].encode() + b":"
        return any(kind == "yaml" and name in data and key in self._yaml_keys(data) for kind, data, _ in self._files)

    def has_field(self, name: str) -> bool:
        """Whether a dataclass of the project has it."""
        return name.encode() in self._fields

    def is_sourced(self, name: str) -> bool:
        """Whether a script of the project takes in a file of this name."""
        return name.encode(errors="replace") in self._sourced

    def refers_to(self, key: str) -> set[Path]:
        """The YAML files and scripts that have a `${...}` for this key."""
        return self._references.get(key.encode(errors="replace"), set())

    @cached_property
    def has_hydra_configs(self) -> bool:
        """A quick look, which spares other projects the import of Hydra."""
        yaml = (data for kind, data, _ in self._files if kind == "yaml")
        return b"hydra.main" in self._python or any(re.search(rb"(?m)^\W{0,3}defaults:", data) for data in yaml)

    @cached_property
    def _sourced(self) -> set[bytes]:
        scripts = b"\n".join(file.data for file in self._files if file.kind == "shell")
        return set(re.findall(rb"(?m)^[^#\n]*?(?<!\S)(?:source|\.) [^\n]*?([\w.-]+\.(?:ba)?sh)\b", scripts))

    @cached_property
    def _references(self) -> dict[bytes, set[Path]]:
        found: dict[bytes, set[Path]] = {}
        for file in self._files:
            for key in re.findall(REFERENCE.encode(), file.data) if file.kind != "python" else ():
                found.setdefault(key, set()).add(file.path)
        return found

    @cached_property
    def _python(self) -> bytes:
        return b"\n".join(data for kind, data, _ in self._files if kind == "python")

    @cached_property
    def _fields(self) -> set[bytes]:
        classes = re.findall(rb"@dataclass[^\n]*\nclass [^\n]*((?:\n[ \t\r][^\n]*|\n)*)", self._python)
        return set(re.findall(rb"\n    (\w+): ", b"".join(classes)))

    @cached_property
    def _registered(self) -> set[bytes]:
        return set(re.findall(rb"@register\b(?s:.{0,600}?)\bdef (\w+)", self._python))


def once_per_project(make: Callable[[Project], T]) -> Callable[[Project], T]:
    """For an index of the whole project, which is made when it is first asked for."""

    @wraps(make)
    def get(project: Project) -> T:
        if make not in project.made:
            project.made[make] = make(project)
        return project.made[make]

    return get


def _keys_in(data: bytes) -> set[str]:
    from verl_compat.check.yaml_tree import entries

    with suppress(UnreadableError):
        return {entry.key for entry in entries(decode(data))}
    return set()


@dataclass(frozen=True)
class FileTask:
    """What the check of one file is asked to do."""

    project: Project
    releases: Releases
    #: The releases that the file is known to be written for. A change since then is worth a warning.
    written_for: Releases
    rules: frozenset[str]
    aliased: bool = False
    #: The release whose own spelling ``fix`` writes. With None it writes what works on all ``releases``.
    target: str | None = None

    def wants(self, source: Source, finding: Finding) -> bool:
        """False if the rule is off, or if a comment on the line, on its statement or just above silences it."""
        if finding.rule not in self.rules:
            return False
        silenced = source.silenced.get(finding.line, set()) | source.silenced.get(finding.statement_line, set())
        return not silenced & {finding.rule, "*"}
