"""What a job's data files and saved models say about how its settings act."""

from __future__ import annotations

import json
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

from verl_compat.config.decisions import MODEL
from verl_compat.config.dropped import is_unused_model
from verl_compat.config.state import TranslationState


def rows_name_their_loop(state: TranslationState) -> bool:
    """Whether the training rows have an `agent_name`. False if that cannot be seen from here."""
    files = state.value("data.train_files")
    if not files or state.value("data.custom_cls.path"):
        return False
    try:
        from pyarrow.parquet import read_schema

        paths = [
            Path(file).expanduser().resolve(strict=True) for file in ([files] if isinstance(files, str) else files)
        ]
        return any("agent_name" in read_schema(path).names for path in paths)
    except (ImportError, OSError, TypeError, ValueError):
        return False  # a remote file, or another format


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
