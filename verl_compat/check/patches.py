"""Patches to verl's source, which cannot apply where the file is gone."""

from __future__ import annotations

import re

from verl_compat.check import absence
from verl_compat.check.findings import Source
from verl_compat.check.project import FileTask

_PATCHED_FILE = re.compile(r"^--- (?:a/)?(verl(?:/\w+)+)\.py\b", re.MULTILINE)


def check(source: Source, task: FileTask) -> None:
    for match in _PATCHED_FILE.finditer(source.text):
        module = match[1].removesuffix("/__init__").replace("/", ".")
        absence.report(source, task, match.start(1), module, "missing-module")
