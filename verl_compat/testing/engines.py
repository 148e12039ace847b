"""Which real engines are installed, and how to get the others."""

from __future__ import annotations

import shlex
from importlib.util import find_spec

from verl_compat.catalog.releases import engine_pins_file
from verl_compat.errors import UnavailableError
from verl_compat.installed.detection import detect

#: The modules that each choice of `tiny_job` needs.
MODULES = {"vllm": ("vllm",), "megatron": ("megatron", "mbridge")}


def is_installed(engine: str) -> bool:
    return all(find_spec(module) for module in MODULES[engine])


def require(engine: str) -> None:
    if engine in MODULES and not is_installed(engine):
        pins = shlex.quote(str(engine_pins_file(detect().release)))
        raise UnavailableError(
            f"This job needs {' and '.join(MODULES[engine])}. Run `pip install --no-deps -r {pins}`, "
            "or in a noxfile call install_verl(session, release, engines=True)."
        )
