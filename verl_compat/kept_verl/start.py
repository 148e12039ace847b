"""Makes a process part of a kept job: the driver, each of Ray's workers, and each Python that those start."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Mapping
from functools import cache
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

import wrapt

from verl_compat.cluster.environment import EXTERNAL_MODULES, join_modules
from verl_compat.kept_verl import config_folder, folder, neighbours, nodes, seam

_AUTOLOAD = f"{__package__}.autoload"
_SETUP_HOOK = "worker_process_setup_hook"


@cache
def install() -> None:
    """Before the process imports verl or the project."""
    folder.use(nodes.folder_here())
    neighbours.install()
    seam.install()
    wrapt.register_post_import_hook(_guard_packing, "verl.models.transformers.monkey_patch")
    wrapt.register_post_import_hook(lambda _: config_folder.read_kept_config.apply(), "hydra")
    # A child process has none of our import hooks.
    paths = [str(nodes.SITECUSTOMIZE.parent), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(paths))
    os.environ[EXTERNAL_MODULES] = join_modules(_AUTOLOAD, os.environ.get(EXTERNAL_MODULES))


def _guard_packing(module: ModuleType) -> None:
    from verl_compat.kept_verl import packing

    packing.refuse_unknown_model.on(module)


def for_workers(runtime_env: Mapping[str, Any]) -> dict[str, object]:
    """The job's runtime environment, under which each worker joins the job before the project's own hook runs."""
    variables = runtime_env["env_vars"]
    variables = {**variables, EXTERNAL_MODULES: join_modules(_AUTOLOAD, variables.get(EXTERNAL_MODULES))}
    own = runtime_env.get(_SETUP_HOOK)
    hook = _before(own) if own else f"{__name__}.in_worker"
    return nodes.for_workers({**runtime_env, "env_vars": variables, _SETUP_HOOK: hook})


def in_worker() -> None:
    from verl_compat.aliases import install as install_hooks

    install()
    install_hooks()


def _before(own: str | Callable[[], object]) -> Callable[[], None]:
    from ray import cloudpickle

    # Unpickling it imports the project, so that waits too.
    later = cloudpickle.dumps(own)

    def set_up() -> None:
        in_worker()
        hook = pickle.loads(later)
        (resolve_name(hook) if isinstance(hook, str) else hook)()

    return set_up
