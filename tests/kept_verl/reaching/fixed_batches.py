"""Trains on fixed responses, and leaves the record in the folder that it is given."""

import sys
from pathlib import Path

from verl_compat.testing import record_run, untamed_job

folder = Path(sys.argv[1])
record_run(untamed_job(folder / "job", "+verl_compat.like=installed"), folder / "record")
