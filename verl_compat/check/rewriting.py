"""Applies the edits of findings, and puts the result in the file's place."""

from __future__ import annotations

import difflib
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from verl_compat.check.findings import Edit, Source
from verl_compat.check.output import printable, shown, without_commands


def rewritten(source: Source) -> str:
    # The findings of one statement, or of one YAML file, share their edits.
    groups = {id(finding.edits): finding.edits for finding in source.findings}
    edits: list[Edit] = [edit for group in groups.values() for edit in group]
    pieces, at = [], 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
        pieces += [source.text[at : edit.start], edit.text]
        at = max(at, edit.end)
    return "".join([*pieces, source.text[at:]])


def encoded(source: Source, text: str) -> bytes:
    return text.encode(source.encoding, "surrogateescape")


def write(source: Source, text: str) -> None:
    """Replaces the file in one step, so that a failure leaves the old one whole. A link stays a link."""
    path = Path(os.path.realpath(source.path))
    if not path.stat().st_mode & 0o222 or not os.access(path, os.W_OK):
        raise OSError("it is read-only")
    if path.read_bytes() != encoded(source, source.text):
        raise OSError("it changed while it was being checked")
    descriptor, temporary = tempfile.mkstemp(dir=path.parent, prefix=".verl-compat-")
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(encoded(source, text))
            file.flush()
            os.fsync(descriptor)
        shutil.copymode(path, temporary)
        if hasattr(os, "geteuid") and os.geteuid() == 0:  # as in a container, on a mounted checkout
            os.chown(temporary, path.stat().st_uid, path.stat().st_gid)
        os.replace(temporary, path)
    finally:
        Path(temporary).unlink(missing_ok=True)


def diff(source: Source, text: str) -> Iterator[bytes]:
    """A patch that applies as it is, unless the lines that it shows hold control characters."""
    name = printable(shown(source.path))
    old, new = (re.findall(r"[^\n]*\n|[^\n]+", version) for version in (source.text, text))
    if source.encoding == "utf-8-sig":
        old[0], new[0] = "\ufeff" + old[0], "\ufeff" + new[0]
    for line in difflib.unified_diff(old, new, name, name):
        safe = re.sub(
            r"[\x00-\x08\x0b-\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]|\r(?!\n)",
            lambda match: ascii(match[0])[1:-1],
            line,
        )
        safe = without_commands(safe)
        safe += "" if line.endswith("\n") else "\n\\ No newline at end of file\n"
        yield safe.encode(source.encoding.removesuffix("-sig"), "surrogateescape")
