"""Lets a recipe find the kept verl's YAML files from any working directory."""

from __future__ import annotations

import re

from verl_compat.installed.detection import detect
from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original

#: From the top of a checkout, or of a project that has the checkout as its submodule.
_IN_CHECKOUT = re.compile(r"file://(?:\.\.?/)*(?:verl/)+((?:trainer|experimental)(?:/\w+)*/config)/?")


# The base class, since Hydra loads its own subclasses anew as it looks for plug-ins.
@patch("hydra.plugins.config_source:ConfigSource.__init__")
def read_kept_config(start: Original, provider: str, path: str) -> None:
    """Recipes name `file://verl/trainer/config`, which Hydra reads from the working directory."""
    inside = _IN_CHECKOUT.fullmatch(path)
    start(provider, f"file://{detect().path / inside[1]}" if inside else path)
