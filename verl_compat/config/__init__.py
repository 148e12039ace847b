"""Config that means the same on every release."""

from importlib import import_module
from typing import TYPE_CHECKING

_HOMES = {
    "Change": "report",
    "TranslatedOverrides": "report",
    "Translation": "report",
    "build": "building",
    "read_yaml": "yaml_file",
    "refuse_losses": "building",
    "split_gpus": "gpus",
    "translate": "translation",
    "translate_overrides": "overrides",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from verl_compat.config.building import build as build, refuse_losses as refuse_losses
    from verl_compat.config.gpus import split_gpus as split_gpus
    from verl_compat.config.overrides import translate_overrides as translate_overrides
    from verl_compat.config.report import (
        Change as Change,
        TranslatedOverrides as TranslatedOverrides,
        Translation as Translation,
    )
    from verl_compat.config.translation import translate as translate
    from verl_compat.config.yaml_file import read_yaml as read_yaml
else:
    # `check` needs only some of the modules, and start-up is most of what it costs.
    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
