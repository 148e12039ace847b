"""``python -m verl_compat.running.start (SCRIPT | -m MODULE) [ARG ...]``: Python's own start, with aliases on."""

from __future__ import annotations

import os
import runpy
import sys


def search_like_python(script: str | None) -> None:
    """Puts first on the path the folder that ``python SCRIPT`` or ``python -m`` would, since a verl may be there."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if script is None else os.path.dirname(os.path.realpath(script))


def main() -> None:
    from verl_compat.aliases import install

    is_module = sys.argv[1] == "-m"
    sys.argv = sys.argv[2 if is_module else 1 :]
    search_like_python(None if is_module else sys.argv[0])
    install()
    if is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")


if __name__ == "__main__":
    main()
