"""Gives back the lock of a job that was killed while it held it. It reads that job's TIMESLICE_* variables."""

import sys

from verl_compat import VerlCompatError
from verl_compat_adapters.timeslice.lock import GroupLock
from verl_compat_adapters.timeslice.settings import read_settings

if __name__ == "__main__":
    try:
        settings = read_settings()
        if not GroupLock(settings, patience=5, attempt=5).release():
            sys.exit(f"Another job holds group {settings.group!r}, so nothing was done.")
    except VerlCompatError as error:
        sys.exit(str(error))
    print(f"Job {settings.job!r} does not hold group {settings.group!r} any more.")
