"""Lets verl load a Python callable as its custom reward function.

verl takes a file and a name. It is given this file, and a name that holds the key of the pickled callable.
The pickle stays out of the config, which verl sends to experiment trackers.
"""

import asyncio
import inspect
import pickle
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any

from omegaconf import DictConfig

from verl_compat import probes
from verl_compat.trainer import settings, shipping

_PREFIX = "shipped_"


def point_config_at(config: DictConfig, key: str) -> None:
    node = "reward.custom_reward_function" if "reward" in config else "custom_reward_function"
    settings.put(config, f"{node}.path", __file__)
    settings.put(config, f"{node}.name", _PREFIX + key)


@cache
def _load(key: str) -> Callable[..., Any]:
    data = shipping.read(key)
    if data is None:
        raise AttributeError("This config names the reward callable of a run that has ended. Pass it again.")
    score = pickle.loads(data)
    if not (inspect.iscoroutinefunction(score) or inspect.iscoroutinefunction(score.__call__)):
        return score

    async def awaited(*args: Any, **kwargs: Any) -> Any:
        return await score(*args, **kwargs)

    def blocking(*args: Any, **kwargs: Any) -> Any:
        with ThreadPoolExecutor(1) as thread:
            return thread.submit(asyncio.run, awaited(*args, **kwargs)).result()

    # Only from 0.7.1 does every reward manager await what it is given.
    return awaited if probes.exists("verl.trainer.ppo.reward:extract_reward") else blocking


def __getattr__(name: str) -> Callable[..., Any]:
    if not name.startswith(_PREFIX):
        raise AttributeError(name)
    return _load(name.removeprefix(_PREFIX))
