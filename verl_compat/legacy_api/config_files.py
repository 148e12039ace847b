"""Gives Hydra the older release's YAML files, from the catalog, wherever a program names verl's config folder."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigResult, ConfigSource
from omegaconf import OmegaConf

from verl_compat.catalog import config_files
from verl_compat.config.composition import VerlFolder
from verl_compat.config.tree import nest

_VERL_FOLDER = re.compile(r"(?:^|/)verl[/.]trainer[/.]config/?$")


@contextmanager
def in_hydra(source: str) -> Iterator[None]:
    """Only for `hydra.main` and `hydra.compose`. Our own `build` goes past them, and gets the installed files."""
    compose, initialize = Hydra.compose_config, ConfigRepository.initialize_sources

    def with_older_files(repository: Any) -> None:
        repository.sources = [
            _OlderFolder(folder, source) if _VERL_FOLDER.search(folder.path) else folder
            for folder in repository.sources
        ]

    def initialize_sources(repository: Any, search_path: Any) -> None:
        initialize(repository, search_path)
        with_older_files(repository)

    def compose_config(hydra: Any, *args: Any, **options: Any) -> Any:
        from verl_compat.legacy_api import older_config
        from verl_compat.trainer import hosting

        with_older_files(hydra.config_loader.repository)
        with _replaced(ConfigRepository, "initialize_sources", initialize_sources):
            config = compose(hydra, *args, **options)
        if older_config.is_whole(config):
            older_config.check_at_start(config)
            hosting.refuse(*hosting.unread_keys(config))
        return config

    with _replaced(Hydra, "compose_config", compose_config):
        yield


@contextmanager
def _replaced(owner: type, name: str, method: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, method)
    try:
        yield
    finally:
        setattr(owner, name, original)


class _OlderFolder(ConfigSource):
    def __init__(self, named: ConfigSource, release: str) -> None:
        super().__init__(named.provider, f"file://{named.path}")
        self._folder = VerlFolder(release)

    @staticmethod
    def scheme() -> str:
        return "file"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return not config_path or self._folder.has_group(posixpath.normpath(config_path))

    def is_config(self, config_path: str) -> bool:
        return self._folder.file(config_path) is not None

    def load_config(self, config_path: str) -> ConfigResult:
        file = self._folder.file(config_path)
        assert file is not None
        values = dict(file.values)
        header = {"package": values.pop(config_files.PACKAGE, None)}
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(nest(values)), header)

    def list(self, config_path: str, results_filter: ObjectType | None) -> list[str]:
        group = posixpath.join(self._folder.path, config_path, "")
        inside = [
            file.removeprefix(group) for file in config_files.files(self._folder.release) if file.startswith(group)
        ]
        kinds = {name.partition("/")[0]: ObjectType.GROUP if "/" in name else ObjectType.CONFIG for name in inside}
        return sorted(name for name, kind in kinds.items() if results_filter in (None, kind))
