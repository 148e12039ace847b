"""Config that means the same on every release."""

from verl_compat.config.building import build, refuse_losses
from verl_compat.config.gpus import split_gpus
from verl_compat.config.overrides import translate_overrides
from verl_compat.config.report import Change, TranslatedOverrides, Translation
from verl_compat.config.translation import translate
from verl_compat.config.yaml_file import read_yaml

__all__ = [
    "Change",
    "TranslatedOverrides",
    "Translation",
    "build",
    "read_yaml",
    "refuse_losses",
    "split_gpus",
    "translate",
    "translate_overrides",
]
