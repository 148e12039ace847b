"""Files that are searched and not parsed: patches to verl, Makefiles, justfiles and Dockerfiles."""

from __future__ import annotations

import re

from verl_compat.check import absence
from verl_compat.check.findings import Source
from verl_compat.check.project import FileTask

_PATCHED_FILE = re.compile(r"^--- (?:a/)?(verl(?:/\w+)+)\.py\b", re.MULTILINE)
_LAUNCH = re.compile(r"^(?![ \t]*#).*?(-m[\"',\s]+verl\.|actor_rollout_ref\.[\w.]+=)", re.MULTILINE)


def check_patch(source: Source, task: FileTask) -> None:
    for match in _PATCHED_FILE.finditer(source.text):
        module = match[1].removesuffix("/__init__").replace("/", ".")
        absence.report(source, task, match.start(1), module, "missing-module")


def check_task_file(source: Source, task: FileTask) -> None:
    if found := _LAUNCH.search(source.text):
        problem = "The jobs that this file starts were not checked: only shell and YAML are followed"
        source.add_unchecked(found.start(1), source.path.name, problem)
