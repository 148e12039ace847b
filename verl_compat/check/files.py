"""Finds a project's own files, and reads them."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_compat.catalog.source import decode
from verl_compat.check.findings import UnreadableError

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

    Ignores = list[tuple[Path, GitIgnoreSpec]]

MAX_BYTES = 2**20
#: A notebook holds its outputs too.
_MAX_NOTEBOOK_BYTES = 2**26

KINDS = {
    ".py": "python",
    **dict.fromkeys((".sh", ".bash", ".zsh", ".slurm", ".sbatch", ".pbs", ".lsf"), "shell"),
    **dict.fromkeys((".yaml", ".yml"), "yaml"),
    **dict.fromkeys((".patch", ".diff"), "patch"),
    ".ipynb": "notebook",
}
_TASK_FILE = re.compile(
    r"(gnu)?makefile|\.?justfile|jenkinsfile|snakefile|(docker|container)file(\..*)?|(launch|tasks)\.json|pixi\.toml"
    r"|.*\.(mk|dockerfile|ps1|bat|cmd|j2|jinja2?|tmpl|template)"
)
_BACKUP = re.compile(r".*(~|\.(bak|orig|old|swp))")
_FIRST_LINE = re.compile(
    rb"(?:\xef\xbb\xbf)?#(?:![^\n]*?[/ ](?:(python)[\d.]*|(?:ba|z|da|k)?sh)(?!\S)|(?:SBATCH|PBS|BSUB|\$) +-)"
)
_NEVER_OURS = re.compile(
    r"\.(git|hg|nox|tox|venv|hydra|ipynb_checkpoints)|__pycache__|node_modules|site-packages"
    r"|mlruns|swanlog|global_step_\d+|(offline-)?run-\d{8}_.*"
)


def read_bytes(file: Path) -> bytes:
    try:
        status = file.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UnreadableError("it is not a regular file")
        if status.st_size > (limit := _MAX_NOTEBOOK_BYTES if file.suffix == ".ipynb" else MAX_BYTES):
            raise UnreadableError(f"it is larger than the limit of {limit // 2**20} MiB")
        data = file.read_bytes()
    except OSError as error:
        raise UnreadableError(str(error.strerror).lower()) from error
    if b"\0" in data:
        raise UnreadableError("it holds NUL bytes, as UTF-16 and binary files do. Save it as UTF-8")
    return data


def read_text(file: Path) -> str:
    return decode(read_bytes(file))


def kind_of(file: Path, data: bytes) -> str:
    """python, shell, yaml, patch, notebook or tasks. ``data`` may be only the start of the file."""
    if kind := _kind_by_name(file.name):
        return kind
    if first := _FIRST_LINE.match(data[:200]):
        return "python" if first[1] else "shell"
    raise UnreadableError(f"it has no #! line, and its name ends in none of {', '.join(KINDS)}")


def _kind_by_name(name: str) -> str | None:
    name = name.lower()
    return KINDS.get(os.path.splitext(name)[1]) or ("tasks" if _TASK_FILE.fullmatch(name) else None)


def patterns(lines: Iterable[str]) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec

    valid: list[Any] = []
    for line in lines:
        with suppress(ValueError):  # git passes over a malformed pattern too
            valid += GitIgnoreSpec.from_lines([line]).patterns
    return GitIgnoreSpec(valid)


def files_under(root: Path, vendored: list[Path]) -> Iterator[Path]:
    """The files to check below an absolute ``root``. Copies of verl that it passes over go to ``vendored``.

    A folder that cannot be listed comes as a file, so that it is reported as unreadable.
    """
    stack = [(root, _ignores_above(root))]
    while stack:
        folder, ignores = stack.pop()
        ignores = ignores + _ignores_in(folder)
        try:
            entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
        except OSError:
            yield folder
            continue
        for entry in entries:
            path = folder / entry.name
            if entry.is_dir(follow_symlinks=False):
                if is_not_source(path) or _is_ignored(path, "/", ignores):
                    continue
                if _is_verl(path) or (entry.name.lower().startswith("verl") and _is_verl(path / "verl")):
                    vendored.append(path)
                else:
                    stack.append((path, ignores))
            elif entry.is_symlink() and not os.path.isfile(path):
                continue
            elif _is_of_a_kind(entry, path) and not _is_ignored(path, "", ignores):
                yield path


def _is_of_a_kind(entry: os.DirEntry[str], path: Path) -> bool:
    if _BACKUP.fullmatch(entry.name):
        return False
    if path.suffix.lower() in KINDS or not entry.is_file():
        return path.suffix.lower() in KINDS
    # Any other file is passed over unless it is text: an installer may be a script with an archive behind it.
    with suppress(OSError, UnreadableError), open(path, "rb", buffering=0) as file:
        return bool(kind_of(path, file.read(200)) and read_bytes(path))
    return False


def is_not_source(folder: Path) -> bool:
    """An environment, or the record of a past run."""
    markers = ("pyvenv.cfg", "conda-meta", ".hydra/overrides.yaml")
    return bool(_NEVER_OURS.fullmatch(folder.name)) or any(os.path.exists(folder / marker) for marker in markers)


def _is_verl(folder: Path) -> bool:
    markers = ("version/version", "protocol.py")
    return folder.name == "verl" and any(os.path.exists(folder / marker) for marker in markers)


def _is_ignored(path: Path, suffix: str, ignores: Ignores) -> bool:
    for folder, spec in reversed(ignores):
        is_ignored = spec.check_file(path.relative_to(folder).as_posix() + suffix).include
        if is_ignored is not None:
            return is_ignored
    return False


def _ignores_in(folder: Path) -> Ignores:
    try:
        return [(folder, patterns(read_text(folder / ".gitignore").splitlines()))]
    except UnreadableError:
        return []


def _ignores_above(root: Path) -> Ignores:
    top = next((folder for folder in (root, *root.parents) if os.path.exists(folder / ".git")), root)
    ignores: Ignores = []
    for folder in reversed((root, *root.parents)):
        if folder.is_relative_to(top):
            if _is_ignored(folder, "/", ignores):
                ignores = []  # it was asked for by name
            ignores += _ignores_in(folder) if folder != root else []
    return ignores
