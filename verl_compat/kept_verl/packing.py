"""The last check on packed samples, in the worker that has built the model."""

from __future__ import annotations

import inspect

from verl_compat.errors import ConfigError
from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original
from verl_compat.job_config import kept


@patch("verl.models.transformers.monkey_patch:apply_monkey_patch")
def refuse_unknown_model(prepare: Original, *args: object, **options: object) -> object:
    """In a model that is newer than the kept verl, one packed sample can change the log-probs of the next."""
    given = inspect.signature(prepare).bind(*args, **options).arguments
    # Where the argument is left out, the caller does not say whether it packs.
    if given.get("use_remove_padding") and not kept.knows(kind := given["model"].config.model_type):
        raise ConfigError(
            f"The kept verl does not know models of type {kind}, so packed samples may change each other's "
            "log-probs. Set use_remove_padding=False for this model."
        )
    return prepare(*args, **options)
