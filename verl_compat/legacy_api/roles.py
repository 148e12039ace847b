"""Worker groups with the legacy workers' methods: a padded DataProto in and out."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

from verl import DataProto

from verl_compat.errors import ConfigError, VerlCompatError
from verl_compat.installed import choices
from verl_compat.legacy_api import servers
from verl_compat.legacy_api.servers import TokenRollout
from verl_compat.reward import contract
from verl_compat.workers import Workers

if TYPE_CHECKING:
    from verl.single_controller.ray import RayResourcePool, RayWorkerGroup


@dataclass(frozen=True)
class Role:
    #: critic, or the `role` of an ActorRolloutRefWorker.
    name: str
    #: The translation of the whole config. A critic may be given its dataclass alone.
    config: Any
    critic: object = None
    older: Any = None
    is_sync: bool = False

    @property
    def parts(self) -> set[str]:
        return set(self.name.split("_")) - {"rollout"}


class Team:
    """The groups of one policy, which `Workers` drives together. A trainer builds them one by one."""

    _latest: weakref.ref[Team] | None = None

    def __init__(self) -> None:
        self.taken: set[str] = set()
        self._built: dict[str, Any] = {}
        self._config: Any = None
        self._workers: Workers | None = None

    @classmethod
    def with_room_for(cls, roles: Iterable[Role]) -> Team:
        """Roles on different pools are started apart, so they join the latest team unless it has one of them."""
        parts = [part for role in roles for part in role.parts]
        if len(set(parts)) < len(parts):
            raise ConfigError("Two workers of one role in the same processes have no adapter. Give each its own pool.")
        team = cls._latest() if cls._latest else None
        if team is None or team.taken.intersection(parts):
            team = cls()
            cls._latest = weakref.ref(team)
        team.taken.update(parts)
        return team

    def add(self, group: RoleGroup) -> None:
        self._built.update(dict.fromkeys(group.role.parts, group.native))
        if "actor" in group.role.parts:
            self._config, self._built["pool"] = group.role.config, group.resource_pool
            if choices.ref_is_base_model(self._config):
                self._built["ref"] = group.native
        self._workers = None

    @property
    def workers(self) -> Workers:
        if self._config is None:
            raise VerlCompatError("The workers are driven together with the actor. Call its init_model() first.")
        self._workers = self._workers or Workers(self._config, **self._built)
        return self._workers


class RoleGroup:
    """verl's own group is `native`. It answers for all that is not here, and takes any batch that is no DataProto."""

    def __init__(self, native: RayWorkerGroup, role: Role, team: Team, pool: RayResourcePool) -> None:
        self.native, self.role, self.team, self.resource_pool = native, role, team, pool
        self._tokens: TokenRollout | None = None

    def __getattr__(self, name: str) -> object:
        if name == "native":
            raise AttributeError(name)
        return getattr(self.native, name)

    def init_model(self) -> object:
        result = self.native.init_model()
        if self.role.critic is not None:
            from verl.workers.utils.losses import value_loss

            self.native.set_loss_fn(partial(value_loss, config=self.role.critic))
        self.team.add(self)
        if self.role.is_sync and "rollout" in self.role.name:
            # Now, as the legacy worker did: the engine sizes its cache before the optimizer has taken its memory.
            self._tokens = TokenRollout(servers.for_tokens(self.role.config, self.team.workers), self.role.older)
        return result

    def generate_sequences(self, prompts: DataProto) -> DataProto:
        if self._tokens is None:
            raise ConfigError(
                "A worker group generates only with actor_rollout_ref.rollout.mode=sync, once init_model() has run. "
                "With mode=async, use the AgentLoopManager."
            )
        return self._tokens.generate_sequences(prompts)

    def compute_log_prob(self, data: DataProto) -> DataProto:
        if not isinstance(data, DataProto):
            return self.native.compute_log_prob(data)
        workers = self.team.workers
        if data.meta_info.get("is_lora"):
            return workers.ref_log_probs(data).rename("ref_log_prob", "old_log_probs")
        output = workers.log_probs(data)
        output.meta_info["temperature"] = workers.config.actor_rollout_ref.rollout.temperature
        return output

    def compute_ref_log_prob(self, data: DataProto) -> DataProto:
        if not isinstance(data, DataProto):
            return self.native.compute_ref_log_prob(data)
        return self.team.workers.ref_log_probs(data)

    def compute_values(self, data: DataProto) -> DataProto:
        return self.team.workers.values(data)

    def update_actor(self, data: DataProto) -> DataProto:
        if not isinstance(data, DataProto):
            return self.native.update_actor(data)
        workers = self.team.workers
        temperature = workers.config.actor_rollout_ref.rollout.temperature
        if data.meta_info.get("temperature", temperature) != temperature:
            raise ConfigError(
                f"The batch's meta_info has the temperature {data.meta_info['temperature']}, and the actor would be "
                f"trained at {temperature}. Set actor_rollout_ref.rollout.temperature before the workers start."
            )
        contract.require_finite_batch(data)
        return _reported(workers.update_actor(data))

    def update_critic(self, data: DataProto) -> DataProto:
        contract.require_finite_batch(data)
        return _reported(self.team.workers.update_critic(data))

    def load_checkpoint(self, local_path: str | None, *args: object, **options: object) -> object:
        # With None, 0.6.1 only offloaded the models. The engine does that as it builds them.
        return None if local_path is None else self.native.load_checkpoint(local_path, *args, **options)


def _reported(metrics: dict[str, float]) -> DataProto:
    return DataProto(meta_info={"metrics": {name: [value] for name, value in metrics.items()}})
