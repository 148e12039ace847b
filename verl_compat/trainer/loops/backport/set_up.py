"""Builds the workers and the rollout of the separate trainer on 0.6.0 to 0.7.0, and makes its calls to them."""

from __future__ import annotations

from contextlib import ExitStack
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf
from verl.single_controller.ray import RayClassWithInitArgs
from verl.single_controller.ray.base import create_colocated_worker_cls
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.trainer.ppo.utils import Role
from verl.utils.config import omega_conf_to_dataclass

from verl_compat.errors import ConfigError
from verl_compat.installed import choices, traits
from verl_compat.installed.detection import detect
from verl_compat.rollout import servers
from verl_compat.weight_sync import lora
from verl_compat.weight_sync.backport import CheckpointEngineManager
from verl_compat.workers import engine, groups

if TYPE_CHECKING:
    from torch import Tensor
    from verl.single_controller.ray import RayResourcePool, RayWorkerGroup

    from verl_compat.installed.protocols import Batch
    from verl_compat.trainer.base import Metrics


class DirectCalls(RayPPOTrainer):
    """0.6 calls its workers from within `fit`. These are the methods that 0.7.0 made of those calls."""

    def _compute_old_log_prob(self, batch: Batch) -> tuple[Batch, float]:
        return self.actor_rollout_wg.compute_log_prob(batch), 0

    def _compute_ref_log_prob(self, batch: Batch) -> Batch:
        return (self.actor_rollout_wg if self.ref_in_actor else self.ref_policy_wg).compute_ref_log_prob(batch)

    def _compute_values(self, batch: Batch) -> Batch:
        return self.critic_wg.compute_values(batch)

    def _update_critic(self, batch: Batch) -> Batch:
        return self.critic_wg.update_critic(batch)

    def _update_actor(self, batch: Batch) -> Batch:
        batch.meta_info["multi_turn"] = self.config.actor_rollout_ref.rollout.multi_turn.enable
        return self.actor_rollout_wg.update_actor(batch)

    def _compute_or_extract_reward(self, batch: Batch, reward_fn: object) -> tuple[Tensor, dict[str, object]]:
        from verl.trainer.ppo.reward import compute_reward

        return compute_reward(batch, reward_fn)


BaseTrainer: Any = RayPPOTrainer if traits.TRAINER_HAS_STAGES else DirectCalls


def use_rollout_log_probs(config: DictConfig, batch: Batch) -> None:
    from verl.trainer.ppo import rollout_corr_helper as helper

    apply = getattr(helper, "apply_bypass_mode", None) or helper.apply_rollout_correction
    apply(
        batch=batch,
        rollout_corr_config=config.algorithm.rollout_correction,
        policy_loss_config=config.actor_rollout_ref.actor.policy_loss,
    )


def correct_for_rollout(trainer: RayPPOTrainer, batch: Batch) -> tuple[Batch, Metrics]:
    """Importance weights and rejection for the gap between the rollout's policy and the trainer's."""
    if not traits.ROLLOUT_CORRECTION:
        return trainer.compute_rollout_importance_weights_and_add_to_batch(batch)
    correction = trainer.config.algorithm.get("rollout_correction")
    if correction is None or "rollout_log_probs" not in batch.batch or choices.bypasses(trainer.config):
        return batch, {}

    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_correction_and_add_to_batch

    return compute_rollout_correction_and_add_to_batch(batch, correction)


class SetUp(BaseTrainer):
    def init_workers(self) -> None:
        self._init_resource_pools()
        self._create_worker_classes()
        self._init_worker_groups()
        self._init_models()
        self._init_reward_loop()
        self._init_async_rollout_manager()
        self.checkpoint_manager = CheckpointEngineManager(
            self.config, self.actor_rollout_wg, self.async_rollout_manager.rollout_replicas
        )

    def _init_resource_pools(self) -> None:
        self.resource_pool_manager.create_resource_pool()
        pools = self.resource_pool_manager.resource_pool_dict.values()
        self.resource_pool_to_cls: dict[RayResourcePool, dict[str, RayClassWithInitArgs]] = {pool: {} for pool in pools}

    def _create_worker_classes(self) -> None:
        self._create_actor_rollout_classes()
        self._create_critic_class()
        self._create_reference_policy_class()
        self._create_reward_model_class()

    def _add_worker(self, of_role: Role, **arguments: object) -> None:
        pool = self.resource_pool_manager.get_resource_pool(of_role)
        worker = RayClassWithInitArgs(cls=self.role_worker_mapping[of_role], **arguments)
        self.resource_pool_to_cls[pool][str(of_role)] = worker

    def _create_actor_rollout_classes(self) -> None:
        self._add_worker(Role.ActorRollout, config=self.config.actor_rollout_ref, role="actor")

    def _create_critic_class(self) -> None:
        if not self.use_critic:
            return
        self.orig_critic_cfg = critic = omega_conf_to_dataclass(self.config.critic)
        self._add_worker(
            Role.Critic, config=engine.value_worker(critic) if choices.uses_engine(self.config) else critic
        )

    @property
    def _has_reference_model(self) -> bool:
        return self.use_reference_policy and not choices.ref_is_base_model(self.config)

    def _create_reference_policy_class(self) -> None:
        if self._has_reference_model:
            self._add_worker(Role.RefPolicy, config=self.config.actor_rollout_ref, role="ref")

    def _create_reward_model_class(self) -> None:
        if self.config.reward_model.enable:
            raise ConfigError(
                f"SeparateRayPPOTrainer cannot use a reward model on verl {detect().version}. "
                "Use RayPPOTrainer, or verl 0.7.1 or later."
            )

    def _init_worker_groups(self) -> None:
        options = {**groups.group_options(self.config), "device_name": self.device_name}
        self.all_wg: dict[str, RayWorkerGroup] = {}
        for pool, workers in self.resource_pool_to_cls.items():
            if workers:
                fused = create_colocated_worker_cls(class_dict=workers)
                group = self.ray_worker_group_cls(resource_pool=pool, ray_cls_with_init=fused, **options)
                self.all_wg.update(group.spawn(prefix_set=workers.keys()))

    def _init_models(self) -> None:
        if self.use_critic:
            self.critic_wg = self.all_wg[str(Role.Critic)]
            if choices.uses_engine(self.config):
                engine.build_critic(self.critic_wg, self.orig_critic_cfg)
            else:
                self.critic_wg.init_model()
        self.ref_policy_wg = self.actor_rollout_wg = self.all_wg[str(Role.ActorRollout)]
        if self._has_reference_model:
            self.ref_policy_wg = self.all_wg[str(Role.RefPolicy)]
            self.ref_policy_wg.init_model()
        self.actor_rollout_wg.init_model()
        groups.send_merged_lora(self.actor_rollout_wg, self.config, own_gpus=True)

    def _init_reward_loop(self) -> None:
        """These releases' agent loop workers start their own."""

    def _init_async_rollout_manager(self) -> None:
        # The manager takes the size of a standalone rollout from the trainer's keys.
        config = deepcopy(self.config)
        for key in ("nnodes", "n_gpus_per_node"):
            config.trainer[key] = OmegaConf.select(config, f"rollout.{key}", default=config.trainer[key])
        lora.hide_from_servers(config)
        self.async_rollout_mode = True
        # Nothing to clean up: what this starts ends with the trainer's actor.
        self.async_rollout_manager = servers.start_early_manager(config, None, ExitStack())
