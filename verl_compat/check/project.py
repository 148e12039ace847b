"""What the check of one file may ask about the rest of the project."""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

from verl_compat.check.findings import Finding, Releases, Source, UnreadableError

_BASE_CONFIG = re.compile(rb"- /?(ppo_(?:megatron_)?trainer)\s")


class File(NamedTuple):
    kind: str
    data: bytes
    stem: str


class Project:
    """Searches the text of all files, since parsing those that never mention verl would double the time."""

    def __init__(self, files: list[File]) -> None:
        self._files = files
        self._search = cache(lambda pattern: re.search(pattern.encode(), self._python) is not None)
        self._yaml_keys = cache(_keys_in)
        self.has_key = cache(self._has_key)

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
        return any(name in data and key in self._yaml_keys(data) for found in self._yaml.values() for data in found)

    def base_config(self, name: str) -> str | None:
        """The primary config of verl's that the project's config of this name extends, if there is no doubt."""
        bases = {match and match[1].decode() for match in map(_BASE_CONFIG.search, self._yaml.get(name, ()))}
        return bases.pop() if len(bases) == 1 else None

    @cached_property
    def _yaml(self) -> dict[str, list[bytes]]:
        by_name: dict[str, list[bytes]] = {}
        for file in self._files:
            if file.kind == "yaml":
                by_name.setdefault(file.stem, []).append(file.data)
        return by_name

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


def _keys_in(data: bytes) -> set[str]:
    from verl_compat.check.launch.yaml_tree import entries

    with suppress(UnreadableError):
        return {entry.key for entry in entries(data.decode("utf-8", "replace"))}
    return set()


@dataclass(frozen=True)
class Job:
    """What is asked about one file."""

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
