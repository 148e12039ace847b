"""Files that are searched and not parsed: patches to verl, notebooks, templates, Makefiles and the like."""

from __future__ import annotations

import json
import re

from verl_compat.check import absence
from verl_compat.check.findings import Source, UnreadableError
from verl_compat.check.project import FileTask

_PATCHED_FILE = re.compile(r"^--- (?:a/)?(verl(?:/\w+)+)\.py\b", re.MULTILINE)
_LAUNCH = re.compile(
    r"""^(?![ \t]*#).*?((?:-m|"module":)["',\s]+verl\.|actor_rollout_ref(?:\.[\w.]+=|:)|(?:import|from) verl\b(?!-))""",
    re.MULTILINE,
)


def check_patch(source: Source, task: FileTask) -> None:
    for match in _PATCHED_FILE.finditer(source.text):
        module = match[1].removesuffix("/__init__").replace("/", ".")
        absence.report(source, task, match.start(1), module, "missing-module")


def check_task_file(source: Source, task: FileTask) -> None:
    if found := _LAUNCH.search(source.text):
        problem = "What this file does with verl was not checked: only Python, shell and YAML are followed"
        source.add_unchecked(found.start(1), source.path.name, problem)


def check_notebook(source: Source, task: FileTask) -> None:
    """Its prose and its outputs do not count."""
    try:
        cells = json.loads(source.text.removeprefix("\ufeff"))["cells"]
        code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    except (ValueError, LookupError, TypeError, RecursionError):
        raise UnreadableError("it is not a notebook of format 4") from None
    if found := _LAUNCH.search(code):
        start = max(source.text.find(json.dumps(found[0], ensure_ascii=False)[1:-1]), 0)
        problem = "This notebook uses verl, and was not checked"
        advice = "Check the script that `jupyter nbconvert --to script` makes of it, and the commands that it runs."
        source.add_unchecked(start, source.path.name, problem).advice = advice
