"""The job's log of its turns, in the form that the orchestrator's guide tells users to look for."""

from __future__ import annotations

import sys

from verl_compat_adapters.timeslice.settings import Settings


def record(settings: Settings, event: str, details: str) -> None:
    # Printed, since verl and the libraries that it loads decide what `logging` shows in a Ray worker.
    sys.stderr.write(f"[timeslice] job={settings.job} {event} group={settings.group} {details}\n")
    sys.stderr.flush()
