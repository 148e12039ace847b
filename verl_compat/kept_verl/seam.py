"""Joins the kept verl's vLLM modules to the installed verl, as a process imports them."""

from __future__ import annotations

import builtins
from collections.abc import Mapping, Sequence
from functools import cache
from pkgutil import resolve_name
from types import ModuleType, SimpleNamespace
from typing import NoReturn

import wrapt

from verl_compat.errors import UnavailableError
from verl_compat.kept_verl import importing

_PACKAGE = "verl.workers.rollout.vllm_rollout"
#: By the name of a kept class: what stands before it. The module is `vllm_rollout_spmd` up to 0.6.1.
_ROLLOUTS = {"vLLMRollout": "ForBatches", "vLLMAsyncRollout": "ForServers", "ServerAdapter": "Synced"}


@cache
def install() -> None:
    importing.redirect((_PACKAGE, "verl.utils.vllm"), _import_despite_new_vllm)
    for module in ("vllm_rollout_spmd", "vllm_rollout"):
        wrapt.register_post_import_hook(_join_rollouts, f"{_PACKAGE}.{module}")
    wrapt.register_post_import_hook(_join_replica, f"{_PACKAGE}.vllm_async_server")


def _join_rollouts(module: ModuleType) -> None:
    for name in _ROLLOUTS.keys() & vars(module).keys():
        _put_before(module, name, resolve_name(f"{__package__}.rollouts:{_ROLLOUTS[name]}"))


def _join_replica(module: ModuleType) -> None:
    _put_before(module, "vLLMReplica", _LaunchedByInstalled)


class _LaunchedByInstalled:
    async def launch_servers(self) -> None:
        from verl_compat.kept_verl import server

        await server.launch_for(self)


def _put_before(module: ModuleType, name: str, first: type) -> None:
    """A subclass and no `@patch`, because Ray pickles the methods of these classes, and wrapt's cannot be."""
    setattr(module, name, type(name, (first, getattr(module, name)), {"__module__": module.__name__}))


def _import_despite_new_vllm(
    name: str,
    scope: Mapping[str, object] | None = None,
    local_scope: Mapping[str, object] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> object:
    """Only the code that starts vLLM uses its inner names, and the installed verl's code runs in place of that."""
    if level or not fromlist or not name.startswith("vllm."):
        return builtins.__import__(name, scope, local_scope, fromlist, level)
    try:
        module: object = builtins.__import__(name, fromlist=fromlist)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}.") or error.name == "vllm":
            raise
        module = None
    if all(hasattr(module, each) for each in fromlist):
        return module
    return SimpleNamespace(**{each: getattr(module, each, _gone(name, each)) for each in fromlist})


def _gone(module: str, name: str) -> type:
    def refuse(*_: object, **__: object) -> NoReturn:
        raise UnavailableError(f"The kept verl uses {module}.{name}, which the installed vLLM does not have.")

    return type(name, (), {"__new__": refuse})
