"""The installed verl under a second name: `verl.utils` is this module's `utils`.

Any process can import that name with no set-up, so its objects can be pickled, and vLLM can load a class by name.
verl's own `__init__` does not run, since it would load the job's plug-ins, which were written for the kept verl.
"""

from __future__ import annotations

import builtins
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from pkgutil import resolve_name
from typing import Any

from verl_compat.kept_verl import folder, importing


def second_name(path: str) -> str:
    return __name__ + path.removeprefix("verl")


def load(path: str, *, skipping: Sequence[str] = ()) -> Any:
    """`verl.a.b:Name` of the installed verl. The `__init__` of the packages in `skipping` does not run."""
    for package in skipping:
        spec = ModuleSpec(second_name(package), None)
        spec.submodule_search_locations = [str(folder.installed_folder().parent.joinpath(*package.split(".")))]
        sys.modules.setdefault(spec.name, module_from_spec(spec))
    return resolve_name(second_name(path))


def _import(
    name: str,
    scope: Mapping[str, object] | None = None,
    local_scope: Mapping[str, object] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> object:
    if level or name.partition(".")[0] != "verl":
        return builtins.__import__(name, scope, local_scope, fromlist, level)
    module = builtins.__import__(second_name(name), fromlist=fromlist or ["__name__"])
    return module if fromlist else sys.modules[__name__]


@cache
def _package_path() -> list[str]:
    importing.redirect((__name__,), _import)
    return [str(folder.installed_folder())]


def __getattr__(name: str) -> object:
    if name == "__path__":
        return _package_path()
    if name == "DataProto":
        return import_module(second_name("verl.protocol")).DataProto
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
