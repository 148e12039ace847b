"""What a job's data files say about how its settings act."""

from __future__ import annotations

from pathlib import Path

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
