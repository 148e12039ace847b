"""Lets verl load a Python callable as its custom reward function.

verl takes a file and a name. It is given this file, and a name that holds the key of the pickled callable.
The pickle stays out of the config, which verl sends to experiment trackers.
"""

import inspect
import pickle
from collections.abc import Callable
from functools import cache, wraps

from omegaconf import DictConfig

from verl_compat._background import finish
from verl_compat.cluster import shipping
from verl_compat.installed import choices, traits

_PREFIX = "shipped_"


def point_config_at(config: DictConfig, key: str) -> None:
    node = choices.reward_function_key(config)
    choices.put(config, f"{node}.path", __file__)
    choices.put(config, f"{node}.name", _PREFIX + key)


@cache
def _load(key: str) -> Callable[..., object]:
    data = shipping.read(key)
    if data is None:
        raise AttributeError("This config names the reward callable of a run that has ended. Pass it again.")
    score = pickle.loads(data)
    if not (inspect.iscoroutinefunction(score) or inspect.iscoroutinefunction(score.__call__)):
        return score

    @wraps(score)
    async def awaited(*args: object, **kwargs: object) -> object:
        return await score(*args, **kwargs)

    @wraps(score)
    def blocking(*args: object, **kwargs: object) -> object:
        return finish(score(*args, **kwargs))

    return awaited if traits.AWAITS_REWARD_FUNCTIONS else blocking


def __getattr__(name: str) -> Callable[..., object]:
    if not name.startswith(_PREFIX):
        raise AttributeError(name)
    return _load(name.removeprefix(_PREFIX))
