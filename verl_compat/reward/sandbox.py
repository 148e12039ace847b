"""With `sandbox_fusion.url` set, verl's own reward for code runs that code in the sandbox, whoever calls it."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from contextlib import ExitStack
from functools import lru_cache
from importlib import import_module
from types import SimpleNamespace
from typing import TYPE_CHECKING, NamedTuple

from verl_compat.cluster import shipping
from verl_compat.installed import choices
from verl_compat.installed.patching import patch
from verl_compat.reward import contract

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray.actor import ActorHandle

    from verl_compat.installed.protocols import Original


class _Sandbox(NamedTuple):
    url: str
    max_concurrent: int
    memory_limit_mb: int


_in_use = ExitStack()


def use_here(config: DictConfig) -> None:
    _use(_named_in(config))


def use_in_manager(manager: contract.Manager, config: DictConfig) -> None:
    """For a manager of whole batches. With `launch_reward_fn_async`, verl sends it to another process."""
    use_here(config)
    if (sandbox := _named_in(config)) and getattr(manager, "compute_score", None):
        manager.compute_score = _use_at_each_call.around(manager.compute_score, sandbox)


def use_in_agent_loops(agent_loop_workers: Iterable[ActorHandle], config: DictConfig) -> None:
    if _named_in(config):
        use_in_scorers(contract.reward_workers(agent_loop_workers), config)


def use_in_scorers(reward_workers: Iterable[ActorHandle], config: DictConfig) -> None:
    if sandbox := _named_in(config):
        shipping.run_in(reward_workers, _use_in_scorer, sandbox)


def _named_in(config: DictConfig) -> _Sandbox | None:
    section = config.get("reward" if choices.has_reward_section(config) else "reward_model") or {}
    given = section.get("sandbox_fusion") or {}
    if not given.get("url"):
        return None
    return _Sandbox(given["url"], given.get("max_concurrent", 64), given.get("memory_limit_mb", 1024))


def _use_in_scorer(worker: object, sandbox: _Sandbox) -> None:
    _use(sandbox)
    manager = getattr(worker, "reward_loop", None) or getattr(worker, "reward_manager", None)
    # The manager named `remote` scores in actors of its own.
    if isinstance(helpers := getattr(manager, "reward_worker", None), list):
        shipping.run_in(helpers, _use_in_scorer, sandbox)


@lru_cache(1)
def _use(sandbox: _Sandbox | None) -> None:
    if sandbox is None:
        # This process may have served an earlier job.
        _in_use.close()
        return
    scores = import_module("verl.utils.reward_score")
    try:
        import_module(f"{scores.__name__}.prime_code")
    except ImportError:
        # Up to 0.8.0 it needs pyext, and the sandbox does not.
        vars(scores).setdefault("prime_code", SimpleNamespace(compute_score=lambda: None))
    _in_use.push(_score_in_sandbox.on(scores.prime_code, sandbox, threading.Semaphore(sandbox.max_concurrent)))


@patch("verl.utils.reward_score.prime_code:compute_score")
def _score_in_sandbox(
    sandbox: _Sandbox,
    turns: threading.Semaphore,
    _run_here: Original,
    completion: str,
    test_cases: object,
    continuous: bool = False,
) -> object:
    """verl runs the model's code on the training machine unless `default_compute_score` is given the sandbox's url.

    The agent loops of 0.6.1 and 0.7.0 do not give it, and no release does where a custom reward function calls it.
    """
    from verl.utils.reward_score.sandbox_fusion import compute_score

    return compute_score(sandbox.url, turns, sandbox.memory_limit_mb, completion, test_cases, continuous=continuous)


@patch("verl.utils.reward_score:default_compute_score")
def _use_at_each_call(sandbox: _Sandbox, score: Original, /, *args: object, **options: object) -> object:
    """A reward manager may be sent to a process that does not know the sandbox."""
    _use(sandbox)
    return score(*args, **options)
