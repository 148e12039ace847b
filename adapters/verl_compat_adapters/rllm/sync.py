"""Mirrors the shared settings, then sets what rllm derives from them."""

import copy
from collections.abc import Iterable
from typing import Any

from omegaconf import DictConfig, OmegaConf, flag_override

from verl_compat import ConfigError
from verl_compat.config import Change, Translation
from verl_compat.config.report import Kind, announce_dropped
from verl_compat_adapters.rllm.provenance import SetBy, TrackedConfig
from verl_compat_adapters.rllm.shared_keys import ACTOR, CORRECTION, ROLLOUT, SHARED, Shared

_STEPS = "trainer.total_batches"
_BY_PROGRAM = (SetBy.PROGRAM, SetBy.PROGRAM_SINCE_LAST_SYNC)


def sync_config(
    config: DictConfig | dict[str, Any], overrides: Iterable[str] = (), *, strict: bool = True
) -> Translation:
    """A copy of rllm's composed ``config`` in which `rllm.*` and verl's own keys agree.

    ``overrides`` are the Hydra overrides that the config was composed with.
    """
    config = copy.deepcopy(config) if isinstance(config, DictConfig) else OmegaConf.create(config)
    if not isinstance(config.get("rllm"), DictConfig):
        raise ConfigError("The config has no `rllm` section. Pass the config that rllm composed.")
    sync = _Sync(TrackedConfig(config, overrides))
    with flag_override(config, "readonly", False):
        sync.run()
    announce_dropped(sync.changes, strict)
    return Translation(config, sync.changes)


class _Sync:
    def __init__(self, config: TrackedConfig) -> None:
        self.config = config
        self.changes: list[Change] = []

    def run(self) -> None:
        config = self.config
        for shared in SHARED:
            names = [name for name in shared.verl if config.has(name)]
            if names:
                self._mirror(shared, names)
            elif shared.rllm == "trainer.val_only":
                self._mirror(shared, list(shared.verl))  # Read on every release, though one YAML lacks it.
            elif shared.rllm.endswith(("tis_mode", "tis_cap")) and config.has("algorithm.rollout_is"):
                continue
            elif config.get(f"rllm.{shared.rllm}") not in (None, shared.default):
                key = f"rllm.{shared.rllm}"
                self._report_dropped(key, "removed", f"{key} has no effect: this verl has no {shared.verl[0]}.")
        if config.has("algorithm.rollout_is"):
            self._mirror_first_importance_sampling()
        self._derive()
        self._choose_mode()
        config.remember()

    def _mirror(self, shared: Shared, names: list[str]) -> None:
        config, key = self.config, f"rllm.{shared.rllm}"
        setters = {name: config.set_by(name) for name in names}
        native = max(names, key=setters.__getitem__)
        ours, theirs = config.set_by(key, shared.default, None), setters[native]
        value, native_value = config.get(key), config.get(native)
        if shared.rllm == _STEPS:
            # "No limit" is -1 for rllm and null for verl.
            value = None if value is None or value <= 0 else value
        if ours == theirs in _BY_PROGRAM and value != native_value:
            text = f"{key}={value!r} and {native}={native_value!r} are one setting, and both were set."
            self._report_dropped(key, "invalid", f"{text} Both are left as they are. Keep one of them.")
        elif theirs > ours:
            unlimited = shared.rllm == _STEPS and native_value is None
            self._copy(native, key, -1 if unlimited else native_value, ours)
            for name in names:
                if setters[name] == SetBy.DEFAULT:
                    self._copy(native, name, native_value, SetBy.DEFAULT)
        elif value is not None or ours > SetBy.DEFAULT or shared.rllm == _STEPS:
            for name in names:
                self._copy(key, name, value, setters[name])

    def _copy(self, origin: str, key: str, value: object, setter: SetBy) -> None:
        old = self.config.get(key)
        if old == value:
            return
        self.config.set(key, value)
        text = f"{origin} sets {key} to {value!r}, in place of {old!r}."
        # To assign a setting again drops nothing.
        is_assigned_again = self.config.is_set_since_last_sync(origin) and setter != SetBy.PROGRAM_SINCE_LAST_SYNC
        if setter == SetBy.DEFAULT or is_assigned_again:
            self.changes.append(Change(origin, "moved", text, to=(key,)))
        else:
            self.changes.append(Change(key, "invalid", f"{text} They are one setting: keep one.", lost=True))

    def _follow(self, cause: str, key: str, value: object, *defaults: object, needed: bool = True) -> None:
        """Sets a derived key. What the program set stays, and so does an override, unless rllm ``needed`` it."""
        config = self.config
        setter = config.set_by(key, *defaults)
        if config.get(key) == value:
            return
        if setter == SetBy.DEFAULT or (needed and setter == SetBy.OVERRIDE):
            config.set(key, value)
            self.changes.append(Change(cause, "moved", f"{cause} sets {key} to {value!r}.", to=(key,)))
        elif needed:
            text = f"{key} is left at {config.get(key)!r} as it was set, though {cause} calls for {value!r}."
            self._report_dropped(key, "invalid", text)

    def _report_dropped(self, key: str, kind: Kind, message: str) -> None:
        self.changes.append(Change(key, kind, message, lost=True))

    def _mirror_first_importance_sampling(self) -> None:
        """verl 0.6.0 has a switch and a level where later releases have one key, and no default threshold."""
        config, mode, cap = self.config, f"rllm.{CORRECTION}.tis_mode", f"{CORRECTION}.tis_cap"
        switch, level = "algorithm.rollout_is", "algorithm.rollout_is_level"
        ours, theirs = config.set_by(mode, None), max(config.set_by(switch), config.set_by(level))
        if theirs > ours:
            self._copy(switch, mode, config.get(level) if config.get(switch) else None, ours)
        elif config.get(mode) is not None or ours > SetBy.DEFAULT:
            self._follow(mode, switch, config.get(mode) is not None)
            self._follow(mode, level, config.get(mode) or config.get(level))
        if config.get(switch):
            self._mirror(Shared(cap, 2.0, ()), ["algorithm.rollout_is_threshold"])

    def _derive(self) -> None:
        get = self.config.get
        beta, high = "rllm.algorithm.kl_beta", "rllm.algorithm.eps_clip_high"
        self._follow(beta, f"{ACTOR}.use_kl_loss", (get(beta) or 0) > 0, needed=False)
        if get(high) is None and (low := get("rllm.algorithm.eps_clip")) is not None:
            self._follow("rllm.algorithm.eps_clip", f"{ACTOR}.clip_ratio_high", low, needed=False)
        replay = f"{ROLLOUT}.enable_rollout_routing_replay"
        if get("rllm.algorithm.router_replay") == "R3" and self.config.has(replay):
            self._follow("rllm.algorithm.router_replay", replay, True)
        for phase, section in (("train", ROLLOUT), ("val", f"{ROLLOUT}.val_kwargs")):
            if get(f"{section}.do_sample") is False:
                ours = f"rllm.rollout.{phase}.temperature"
                self._follow(f"{section}.do_sample", ours, 0.0, 1.0)
                self._follow(f"{section}.do_sample", f"{section}.temperature", get(ours))

    def _choose_mode(self) -> None:
        config, cause = self.config, "rllm.async_training.enable"
        separate = bool(config.get(cause))
        self._follow(cause, "actor_rollout_ref.hybrid_engine", not separate)
        backend = f"{ROLLOUT}.checkpoint_engine.backend"
        if config.has(backend) and separate == (config.get(backend) == "naive"):
            self._follow(cause, backend, "nccl" if separate else "naive", "naive")
        if separate:
            for name, key in (
                ("mini_batch_size", f"{ACTOR}.ppo_mini_batch_size"),
                ("partial_rollout", "async_training.partial_rollout"),
            ):
                if (value := config.get(f"rllm.async_training.{name}")) is not None:
                    self._follow(f"rllm.async_training.{name}", key, value, False)
