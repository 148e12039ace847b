"""Brings the kept verl to each node, whether or not it shares a disk with the driver."""

from __future__ import annotations

import hashlib
import os
import shutil
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.installed.patching import patch
from verl_compat.installed.source import KEPT
from verl_compat.kept_verl import cache

#: For Ray's workers: the digest of the driver's kept files.
DIGEST = "VERL_COMPAT_KEPT_DIGEST"
#: The value of `--keep` in the entry point of `ray job submit`, whose runtime environment has the kept verl.
SENT = "sent-with-the-job"
#: It gives the kept verl to the Pythons that have no setup hook: a worker's children, and Ray Client's server.
SITECUSTOMIZE = Path(__file__).parents[1] / "launch" / "shell" / "site" / "sitecustomize.py"
_CODE = (".py", ".so", ".yaml", ".yml", ".jinja", ".j2")
_LARGEST_DATA, _LARGEST_TOTAL = 1 << 20, 256 << 20


def for_workers(runtime_env: Mapping[str, Any] | None) -> dict[str, object]:
    """The runtime environment, with the kept verl in it."""
    extended, folder = dict(runtime_env or {}), Path(os.environ[KEPT])
    variables, modules = extended.get("env_vars") or {}, list(extended.get("py_modules") or ())
    digest = _digest(folder)
    # `ray job submit` may have sent it.
    if variables.get(DIGEST) != digest or not modules:
        name = f"sent-{digest}-{zlib.crc32(SITECUSTOMIZE.read_bytes()):x}"
        modules.append(str(cache.filled(name, partial(_pack, folder, digest)) / SITECUSTOMIZE.stem))
    return {**extended, "py_modules": modules, "env_vars": {**variables, KEPT: str(folder), DIGEST: digest}}


def folder_here() -> Path:
    """The driver's kept folder if this node has the same files there, and otherwise a copy in the cache."""
    folder, digest = Path(os.environ[KEPT]), os.environ.get(DIGEST, "")
    with suppress(OSError, ConfigError):
        if not digest or _digest(folder) == digest:
            return folder
    return cache.filled(f"kept-{digest}", partial(_unpack, digest))


def in_client_builder(module: ModuleType) -> ExitStack:
    return connect_with_hooks.on(module.ClientBuilder)


@patch("ray.client_builder:ClientBuilder.connect")
def connect_with_hooks(connect: Any) -> object:
    """Ray Client skips the runtime environment's hook and its setup hook, so workers would take the installed verl."""
    from ray._private import ray_constants

    job = connect.__self__._job_config
    runtime_env = resolve_name(os.environ[ray_constants.RAY_RUNTIME_ENV_HOOK])(job.runtime_env)
    if isinstance(setup := runtime_env.get("worker_process_setup_hook"), str):
        runtime_env["env_vars"][ray_constants.WORKER_PROCESS_SETUP_HOOK_ENV_VAR] = setup
    job.set_runtime_env(runtime_env)
    return connect()


def _digest(folder: Path) -> str:
    digest, total = hashlib.sha256(), 0
    for name in _files(folder):
        if (total := total + (folder / name).stat().st_size) > _LARGEST_TOTAL:
            raise ConfigError(
                f"The kept verl in {folder} is over {_LARGEST_TOTAL >> 20} MiB, which is too much to send to each "
                "node. Move data and outputs out of its verl/ and recipe/."
            )
        digest.update(os.fsencode(name) + b"\0" + hashlib.sha256((folder / name).read_bytes()).digest())
    return digest.hexdigest()[:32]


def _files(folder: Path) -> Iterator[str]:
    """Code, and the package's small data files. Jobs often leave their outputs among the recipes."""
    for top in ("verl", "recipe"):
        for place, folders, names in os.walk(folder / top, followlinks=True):
            folders[:] = sorted(name for name in folders if name != "__pycache__" and not name.startswith("."))
            for file in (Path(place, name) for name in sorted(names) if not name.startswith(".")):
                if file.is_file() and (file.suffix in _CODE or (top == "verl" and file.stat().st_size < _LARGEST_DATA)):
                    yield str(file.relative_to(folder))


def _pack(folder: Path, digest: str, target: Path) -> None:
    """Our `sitecustomize` as a package, with an archive in it that the project's `excludes` for Ray do not match."""
    (package := target / SITECUSTOMIZE.stem).mkdir(parents=True)
    shutil.copyfile(SITECUSTOMIZE, package / "__init__.py")
    with zipfile.ZipFile(package / digest, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as archive:
        for name in _files(folder):
            archive.write(folder / name, name)


def _unpack(digest: str, target: Path) -> None:
    # Ray has put the folder around each of `py_modules` there.
    for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep):
        if (archive := Path(entry, SITECUSTOMIZE.stem, digest)).is_file():
            return shutil.unpack_archive(archive, target, "zip")
    raise UnavailableError(
        f"This node lacks the kept verl of {os.environ[KEPT]}, and Ray has not brought it. An actor that sets its own "
        "`py_modules` must add those of the job."
    )
