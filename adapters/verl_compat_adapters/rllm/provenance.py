"""A config that knows who set each value: an override, the program, or a default."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from functools import reduce
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import DictConfig, OmegaConf

from verl_compat import ConfigError
from verl_compat.catalog import config_keys

ABSENT = object()
# OmegaConf's cache is copied and pickled with a config, and is no key of it.
_MEMORY = "verl_compat_adapters.rllm"


class SetBy(IntEnum):
    DEFAULT = 0
    PROGRAM = 1
    OVERRIDE = 2
    PROGRAM_SINCE_LAST_SYNC = 3


class TrackedConfig:
    def __init__(self, config: DictConfig, overrides: Iterable[str]) -> None:
        self.config = config
        self._as_given = OmegaConf.to_container(config)
        self._last_sync: dict[str, tuple[object, int]] = OmegaConf.get_cache(config).get(_MEMORY, {})
        self._overridden = set(_override_keys(overrides))
        self._seen: dict[str, SetBy] = {}

    def has(self, key: str) -> bool:
        return _find(self._as_given, key) is not ABSENT

    def get(self, key: str) -> Any:
        value = OmegaConf.select(self.config, key)
        return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value

    def set(self, key: str, value: object) -> None:
        OmegaConf.update(self.config, key, value, merge=False, force_add=True)

    def set_by(self, key: str, *defaults: object) -> SetBy:
        """Who gave ``key`` the value that it came with. verl's defaults are known; give any others."""
        value = _find(self._as_given, key)
        if key in self._last_sync:
            is_new = self.is_set_since_last_sync(key)
            setter = SetBy.PROGRAM_SINCE_LAST_SYNC if is_new else SetBy(self._last_sync[key][1])
        elif value is ABSENT or value in (*defaults, *(row[2] for row in config_keys.rows(key))):
            setter = SetBy.DEFAULT
        else:
            setter = SetBy.PROGRAM
        self._seen[key] = min(setter, SetBy.PROGRAM) if setter != SetBy.OVERRIDE else setter
        if key in self._overridden and setter != SetBy.PROGRAM_SINCE_LAST_SYNC:
            self._seen[key] = setter = SetBy.OVERRIDE
        return setter

    def is_set_since_last_sync(self, key: str) -> bool:
        return key in self._last_sync and _find(self._as_given, key) != self._last_sync[key][0]

    def remember(self) -> None:
        """Records the synced values, so that the next sync can tell what the program has set since."""
        now = OmegaConf.to_container(self.config)
        record = {
            key: (value, int(setter if value == _find(self._as_given, key) else SetBy.DEFAULT))
            for key, setter in self._seen.items()
            if (value := _find(now, key)) is not ABSENT
        }
        OmegaConf.get_cache(self.config)[_MEMORY] = record


def _find(tree: object, key: str) -> object:
    return reduce(lambda node, name: node.get(name, ABSENT) if isinstance(node, dict) else ABSENT, key.split("."), tree)


def _override_keys(overrides: Iterable[str]) -> Iterator[str]:
    try:
        parsed = OverridesParser.create().parse_overrides(list(overrides))
    except HydraException as error:
        raise ConfigError(f"Cannot read an override: {str(error).splitlines()[0]}") from error
    for override in parsed:
        if not override.is_delete():
            yield from _keys(override.key_or_group, override.value())


def _keys(key: str, value: object) -> Iterator[str]:
    yield key
    for name, item in value.items() if isinstance(value, dict) else ():
        yield from _keys(f"{key}.{name}", item)
