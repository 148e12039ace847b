"""Runs as Python starts in a measured session, and makes our modules load with their branches marked.

The marks go to a shared memory map of a file. So a fork needs no set-up, and a killed process has nothing to save.
"""

import builtins
import marshal
import mmap
import os
import sys
from importlib.machinery import SourceFileLoader
from types import CodeType

VARIABLE = "BRANCH_HITS"


def start(hits: str) -> None:
    with open(hits, "r+b") as file:
        vars(builtins)["__mark_branch__"] = mmap.mmap(file.fileno(), 0).__setitem__
    folder = os.path.join(os.path.dirname(hits), sys.implementation.cache_tag)
    marked, plain = set(os.listdir(folder)), SourceFileLoader.get_code

    def get_code(self: SourceFileLoader, fullname: str) -> CodeType | None:
        if fullname in marked:
            with open(os.path.join(folder, fullname), "rb") as file:
                source, code = marshal.loads(file.read())
            # A copy of the module, or one edited since, runs as it is.
            if code.co_filename == os.path.realpath(self.path) and source == self.get_data(self.path):
                return code
        return plain(self, fullname)

    SourceFileLoader.get_code = get_code  # type: ignore[assignment]


if VARIABLE in os.environ:
    start(os.environ[VARIABLE])
