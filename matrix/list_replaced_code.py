"""Writes catalog/data/replaced_code.txt from a git clone of verl: list_replaced_code.py CLONE."""

import subprocess
import sys
from contextlib import suppress

from verl_compat.catalog import replaced_code

# A commit a little before or after the releases that can be kept is still most like one of them.
HISTORY = ["^v0.5.0", "v0.6.0", "v0.6.1", "v0.7.0", "v0.7.1", "v0.8.0", "v0.9.0"]


def git(*words: str) -> bytes:
    return subprocess.check_output(["git", "-C", sys.argv[1], *words])


if __name__ == "__main__":
    files = [f"verl/{replaced_code.FOLDER}/{name}" for name in replaced_code.MODULES]
    listed = git("rev-list", "--objects", "--full-history", *HISTORY, "--", *files).decode().splitlines()
    digests = set()
    for blob, _, file in (line.partition(" ") for line in listed):
        # A commit may have broken the file.
        with suppress(SyntaxError):
            if file in files:
                digests |= {digest for _, digest in replaced_code.fingerprints(git("cat-file", "blob", blob))}
    lines = ["# Written by matrix/list_replaced_code.py.", *sorted(digests), ""]
    replaced_code.FILE.write_text("\n".join(lines), "utf-8")
