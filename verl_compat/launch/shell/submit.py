"""``python -m verl_compat.launch.shell.submit FOLDER job submit ...``: the `ray` command, with that kept verl."""

from __future__ import annotations

import os
import sys
from typing import Any

from verl_compat.installed.patching import patch
from verl_compat.installed.protocols import Original
from verl_compat.installed.source import KEPT
from verl_compat.kept_verl import nodes


@patch("ray.dashboard.modules.job.sdk:JobSubmissionClient.submit_job")
def send_kept_verl(submit: Original, *, runtime_env: dict[str, Any] | None = None, **options: object) -> object:
    """The node that runs the entry point may have neither the kept folder nor a way to fetch a release."""
    return submit(runtime_env=nodes.for_workers(runtime_env), **options)


if __name__ == "__main__":
    from ray.scripts.scripts import main

    os.environ[KEPT] = sys.argv.pop(1)
    send_kept_verl.apply()
    main()
