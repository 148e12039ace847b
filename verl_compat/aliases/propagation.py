"""Sends the aliases to child processes and Ray workers, since an import hook belongs to one process."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from pkgutil import resolve_name
from typing import Any

from verl_compat.catalog.maths import SOURCE_VARIABLE
from verl_compat.cluster.environment import EXTERNAL_MODULES, join_modules, split_modules
from verl_compat.errors import ConfigError
from verl_compat.installed.source import ALLOW_LOSS, DRIVER_FOLDER, KEEP_ADVICE, KEPT, OWN_KEYS, RUN, SOURCE
from verl_compat.maths.choice import VARIABLE as LIKE

_AUTOLOAD = "verl_compat.aliases.autoload"
# The workers of a running cluster do not inherit our environment. ray.init passes its runtime_env through this hook.
_HOOK = "RAY_RUNTIME_ENV_HOOK"
_OUR_HOOK = f"{__name__}.add_to_runtime_env"
_EARLIER_HOOK = "VERL_COMPAT_EARLIER_RUNTIME_ENV_HOOK"
_PASSED_ON = (LIKE, SOURCE_VARIABLE, SOURCE, ALLOW_LOSS, RUN, OWN_KEYS, KEEP_ADVICE)


def start() -> None:
    if _AUTOLOAD not in split_modules(os.environ.get(EXTERNAL_MODULES)) and ray_is_running():
        raise ConfigError(
            "Ray is already running, so its workers would not get the aliases. Call aliases.install() before "
            f"ray.init(), or set {EXTERNAL_MODULES}={_AUTOLOAD} in the job's runtime_env."
        )
    os.environ[EXTERNAL_MODULES] = _with_autoload(os.environ)
    if os.environ.get(_HOOK) != _OUR_HOOK:
        _set(_EARLIER_HOOK, os.environ.get(_HOOK))
        os.environ[_HOOK] = _OUR_HOOK


def stop() -> None:
    _set(
        EXTERNAL_MODULES,
        ",".join(module for module in split_modules(os.environ.get(EXTERNAL_MODULES)) if module != _AUTOLOAD),
    )
    if os.environ.get(_HOOK) == _OUR_HOOK:
        _set(_HOOK, os.environ.pop(_EARLIER_HOOK, None))


def add_to_runtime_env(runtime_env: Mapping[str, object] | None) -> dict[str, object]:
    if earlier := os.environ.get(_EARLIER_HOOK):
        runtime_env = resolve_name(earlier)(runtime_env)
    return with_aliases(runtime_env)


def with_aliases(runtime_env: Mapping[str, Any] | None) -> dict[str, object]:
    extended = dict(runtime_env or {})
    ours = {name: os.environ[name] for name in _PASSED_ON if name in os.environ}
    variables = {DRIVER_FOLDER: os.getcwd(), **ours, **(extended.get("env_vars") or {})}
    extended["env_vars"] = {**variables, EXTERNAL_MODULES: _with_autoload({**os.environ, **variables})}
    if KEPT in os.environ:
        return resolve_name("verl_compat.kept_verl.start:for_workers")(extended)
    # verl reads the variable when it is imported, which is too late for a worker that starts with `recipe`.
    extended.setdefault("worker_process_setup_hook", "verl_compat.aliases.install")
    return extended


def ray_is_running() -> bool:
    return hasattr(sys.modules.get("ray"), "is_initialized") and sys.modules["ray"].is_initialized()


def _with_autoload(environment: Mapping[str, str]) -> str:
    # First, since the other modules may import old paths.
    return join_modules(_AUTOLOAD, environment.get(EXTERNAL_MODULES))


def _set(variable: str, value: str | None) -> None:
    if value:
        os.environ[variable] = value
    else:
        os.environ.pop(variable, None)
