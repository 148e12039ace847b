"""Runs a project's nox sessions on each verl release, with pins that are known to work."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING

from verl_compat.catalog.releases import RELEASES, engine_pins_file, parse_release, pins_file
from verl_compat.errors import ConfigError

if TYPE_CHECKING:
    from nox import Session

__all__ = ["RELEASES", "install_verl"]


def install_verl(session: Session, release: str, engines: bool = False) -> None:
    """Install ``release`` and its pins, and with ``engines`` also vLLM and Megatron, for ``cpu_cluster``.

    If VERL_CHECKOUT names a checkout, that verl runs on those pins.
    """
    try:
        pins = pins_file(release)
    except ConfigError as error:
        session.error(str(error))
    checkout = os.environ.get("VERL_CHECKOUT")
    if checkout and not Path(checkout, "verl", "__init__.py").is_file():
        session.error(f"VERL_CHECKOUT is {checkout}, which has no verl/__init__.py. Give the checkout's top folder.")
    prepare_session(session)
    session.install(f"verl=={parse_release(release)}", "-r", str(pins))
    if engines:
        # Their own requirements would replace torch, and add gigabytes of CUDA libraries.
        session.install("--no-deps", "-r", str(engine_pins_file(release)))
    if checkout:
        # Ahead of the wheel and not in its place, so that the environment stays good for the next run.
        folders = [str(Path(checkout).resolve()), session.env.get("PYTHONPATH") or os.environ.get("PYTHONPATH")]
        session.env["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def prepare_session(session: Session) -> None:
    # uv does not read pip's settings, and a local folder is the usual way to offer a CPU build of torch.
    if links := os.environ.get("PIP_FIND_LINKS"):
        session.env.setdefault("UV_FIND_LINKS", os.environ.get("UV_FIND_LINKS") or ",".join(links.split()))
    # uv writes no bytecode, and without any, each Ray worker would compile torch anew.
    session.env["PYTHONDONTWRITEBYTECODE"] = None
