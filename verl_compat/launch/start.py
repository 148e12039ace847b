"""``python -m verl_compat.launch.start (SCRIPT | -m MODULE) [ARG ...]``: Python's own start, with aliases on."""

from __future__ import annotations

import os
import runpy
import sys
from importlib import import_module


def search_like_python(script: str | None) -> None:
    """Puts first on the path the folder that ``python SCRIPT`` or ``python -m`` would, since a verl may be there."""
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if script is None else os.path.dirname(os.path.realpath(script))


def main() -> None:
    from verl_compat.aliases import install
    from verl_compat.installed.source import ENTRY_POINTS, KEPT
    from verl_compat.launch import own_settings

    if KEPT in os.environ:
        import_module("verl_compat.kept_verl.start").install()
    own_settings.take()
    is_module = sys.argv[1] == "-m"
    sys.argv = sys.argv[2 if is_module else 1 :]
    search_like_python(None if is_module else sys.argv[0])
    install()
    if is_module and sys.argv[0] in ENTRY_POINTS and hasattr(module := import_module(sys.argv[0]), "main"):
        # Run as `__main__`, the module would call its own `run_ppo`. Hydra finds the config as it does for a script.
        sys.argv[0], module.main.__wrapped__.__module__ = module.__file__ or "", "__main__"
        module.main()
    elif is_module:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")


if __name__ == "__main__":
    main()
