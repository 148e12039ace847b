"""The TIMESLICE_* variables."""

from __future__ import annotations

import os
from typing import NamedTuple

from verl_compat import ConfigError

REQUIRE_PINNING = "TIMESLICE_REQUIRE_PG_PINNING"
_VARIABLES = ("TIMESLICE_ORCH_ADDR", "TIMESLICE_JOB_ID", "TIMESLICE_GROUP")
_ANSWERS = {**dict.fromkeys(("1", "true", "yes"), True), **dict.fromkeys(("0", "false", "no"), False)}


class Settings(NamedTuple):
    address: str
    job: str
    group: str


def read_settings() -> Settings:
    values = [os.environ.get(variable, "").strip() for variable in _VARIABLES]
    if missing := [variable for variable, value in zip(_VARIABLES, values, strict=True) if not value]:
        raise ConfigError(
            f"Time-slicing needs {' and '.join(missing)}. Set the orchestrator's host:port, and the job id and group "
            "that the pods have in their timeslice.io/job-id and timeslice.io/group labels."
        )
    host, _, port = values[0].rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 65536 or host.startswith(("http://", "https://")):
        raise ConfigError(f"TIMESLICE_ORCH_ADDR is {values[0]!r}. Give host:port, such as orchestrator:50051.")
    return Settings(*values)


def read_switch(variable: str, default: bool) -> bool:
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in _ANSWERS:
        raise ConfigError(f"{variable} is {os.environ[variable]!r}. Use one of {', '.join(_ANSWERS)}.")
    return _ANSWERS.get(value, default)


def job_variables() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name.startswith("TIMESLICE_")}


def pinning_required_by() -> str | None:
    return REQUIRE_PINNING if os.environ.get(REQUIRE_PINNING, "").strip() and not allows_unpinned_pools() else None


def allows_unpinned_pools() -> bool:
    return os.environ.get(REQUIRE_PINNING, "").strip().lower() in ("0", "false", "no", "off")


def refuse_job_without_lock() -> None:
    named = next((variable for variable in _VARIABLES if os.environ.get(variable, "").strip()), None)
    if named and read_switch("TIMESLICE_FULLY_ASYNC", default=True):
        raise ConfigError(
            f"{named} is set, but this job would use the shared GPUs without their lock. Train through verl_compat.run "
            f"with +async_training.trainer_name=timeslice, or with a subclass of that trainer. Or unset {named}."
        )
