"""The job's log of its turns, in the form that the orchestrator's guide tells users to look for."""

from __future__ import annotations

import logging

from verl_compat_adapters.timeslice.settings import Settings

_log = logging.getLogger("verl_compat_adapters.timeslice")


def record(settings: Settings, event: str, details: str, level: int = logging.INFO) -> None:
    # verl leaves the root logger at WARNING. A level that the user has set for ours stays.
    if _log.level == logging.NOTSET:
        _log.setLevel(logging.INFO)
    if not _log.hasHandlers():
        _log.addHandler(logging.StreamHandler())
    _log.log(level, "[timeslice] job=%s %s group=%s %s", settings.job, event, settings.group, details)
