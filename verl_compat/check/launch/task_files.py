"""Makefiles and similar files. Their commands are shell only after another language has filled them in."""

from __future__ import annotations

import re

from verl_compat.check.findings import Source
from verl_compat.check.project import FileTask

_LAUNCH = re.compile(r"^(?![ \t]*#).*?(-m[\"',\s]+verl\.|actor_rollout_ref\.[\w.]+=)", re.MULTILINE)


def check(source: Source, task: FileTask) -> None:
    if found := _LAUNCH.search(source.text):
        problem = "The jobs that this file starts were not checked: only shell and YAML are followed"
        source.add_unchecked(found.start(1), source.path.name, problem)
