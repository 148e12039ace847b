"""Saved models that the installed transformers would misread with no error."""

from __future__ import annotations

import json
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from verl_compat.config.state import TranslationState
from verl_compat.config.switches import is_unused_model
from verl_compat.config.verdicts import MODEL

_MODELS = {
    f"{MODEL}.path": f"{MODEL}.override_config",
    "critic.model.path": "critic.model.override_config",
    "reward_model.model.path": "",
    "reward.reward_model.model_path": "",
}


def misread_models(state: TranslationState) -> Iterator[str]:
    """transformers 5 saves the rotary base only inside `rope_parameters`, which 4 does not look at."""
    for key, overridden in _MODELS.items():
        folder = state.value(key)
        if not isinstance(folder, str) or is_unused_model(state, key) or state.value(f"{overridden}.rope_theta"):
            continue
        file = Path(folder, "config.json").expanduser()
        if _has_only_new_rope(file) and (version := metadata.version("transformers")).startswith("4."):
            yield (
                f"{key}: transformers 5 saved {file}, and transformers {version} ignores its rope_parameters. "
                "The model would run with the default rope_theta. Copy rope_theta, and any scaling as "
                "rope_scaling, out of rope_parameters in that file."
            )


def _has_only_new_rope(file: Path) -> bool:
    try:
        saved = json.loads(file.read_bytes())
        parts = (saved, saved.get("text_config") or {})
        return any(part.get("rope_parameters") and "rope_theta" not in part for part in parts)
    except (OSError, ValueError, AttributeError):
        return False  # a hub name, or a fault that loading the model reports
