"""The config of one release, for one training backend and one generation of workers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

from verl_compat.catalog import config_keys
from verl_compat.catalog.releases import ENGINE_WORKERS, LEGACY_WORKERS, REWARD_SECTION, read_ranges
from verl_compat.config.decisions import INSTANTIATED, OLD_REWARD, WORKERS
from verl_compat.config.interpolation import referent, resolve
from verl_compat.config.tree import lineage, sections_of


@cache
def _is_plain_dict(section: str) -> bool:
    """Whether some release has it as `{}`. It takes any key also where the YAML has come to list a few."""
    defaults = config_keys.all_defaults(section)
    shared = filter(None, (referent(default, section) for default in defaults))
    return {} in defaults or any(map(_is_plain_dict, shared))


@cache
def _catalogued_sections(release: str, backend: str, fully_async: bool) -> frozenset[str]:
    return sections_of(Schema(release, backend, fully_async).defaults)


def backend_of(key: str) -> str | None:
    """The training backend in whose own section ``key`` lies."""
    parts = key.split(".")
    return "megatron" if "megatron" in parts else "fsdp" if {"fsdp", "fsdp_config"} & set(parts) else None


@dataclass(frozen=True)
class Schema:
    release: str
    #: fsdp, megatron, or another of verl's engines, whose own keys the catalog lacks.
    backend: str = "fsdp"
    fully_async: bool = False
    #: The value of trainer.use_legacy_worker_impl.
    worker_impl: object = None
    rollout_mode: object = None
    #: The keys of the installed verl's composed config, which a fork or a commit of main may have changed.
    composed: Mapping[str, Any] | None = None

    @cached_property
    def defaults(self) -> Mapping[str, Any]:
        if self.composed is not None:
            return self.composed
        if self.backend not in ("fsdp", "megatron"):
            return config_keys.defaults(self.release)
        variant = "fully_async_megatron" if self.backend == "megatron" else "fully_async"
        fully_async = config_keys.defaults(self.release, variant) if self.fully_async else None
        return fully_async or config_keys.defaults(self.release, self.backend)

    @cached_property
    def sections(self) -> frozenset[str]:
        if self.composed is not None:
            return sections_of(self.composed)
        return _catalogued_sections(self.release, self.backend, self.fully_async)

    @cached_property
    def engine(self) -> bool:
        """Whether the engine workers train, and not the legacy ones."""
        impl = self.worker_impl or self.defaults.get(WORKERS)
        return self.meets(ENGINE_WORKERS) and (impl == "disable" or not self.meets(LEGACY_WORKERS))

    def meets(self, condition: str) -> bool:
        """Evaluates a condition of `decisions.py`."""
        if condition not in self._met:
            self._met[condition] = any(all(map(self._meets_term, terms.split())) for terms in condition.split("|"))
        return self._met[condition]

    @cached_property
    def _met(self) -> dict[str, bool]:
        return {}

    def _meets_term(self, term: str) -> bool:
        if term in ("legacy", "engine"):
            return self.engine == (term == "engine")
        if term == "async":
            return self.rollout_mode == "async" or self.meets("0.7.0-")
        return self.backend == term if term.isalpha() else self.release in read_ranges(term)

    def is_old_reward(self, key: str) -> bool:
        """Whether ``key`` is one of the reward's old keys, on a release that reads the new ones."""
        return key.partition(".")[0] in OLD_REWARD and self.meets(REWARD_SECTION)

    def is_stub(self, key: str) -> bool:
        """Whether the config keeps such a key, as a null that nothing reads."""
        return self.is_old_reward(key) and self.declares(key)

    def declares(self, key: str) -> bool:
        return key in self.defaults or key in self.sections

    def default(self, key: str) -> object:
        return resolve(key, self.defaults)

    def is_free_form(self, key: str) -> bool:
        """Whether ``key`` lies in a dict that takes anything, such as `engine_kwargs`."""
        section = self._innermost(key)
        if section == key:
            return False
        if section not in self.defaults:
            return _is_plain_dict(section)
        # A section that refers to another takes what that one takes, and has its keys once it is resolved.
        shared = referent(self.defaults[section], section)
        if shared not in self.sections:
            return True
        there = f"{shared}{key.removeprefix(section)}"
        return self.declares(there) or key not in config_keys.all_keys()

    def field(self, key: str) -> tuple[str, str] | None:
        """The section and the name by which ``key`` reaches one of verl's dataclasses, if no YAML has it."""
        if not any(section in INSTANTIATED for section in lineage(key)) or self.declares(key):
            return None
        section = self._innermost(key)
        if f"{section}._target_" not in self.defaults:
            return None
        return section, key[len(section) + 1 :].partition(".")[0]

    def _innermost(self, key: str) -> str:
        return next((name for name in lineage(key) if self.declares(name)), "")

    def releases_taking(self, section: str, name: str) -> set[str]:
        return config_keys.releases_with_field(self.defaults[f"{section}._target_"].rpartition(".")[2], name)
