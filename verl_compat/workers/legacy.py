"""The FSDP and Megatron workers of 0.6.0 to 0.7.1, which take padded DataProto."""

from __future__ import annotations

import copy
import importlib
import math
from contextlib import ExitStack
from typing import TYPE_CHECKING

from verl_compat.errors import ConfigError
from verl_compat.installed import choices, traits
from verl_compat.installed.detection import detect
from verl_compat.maths import choice
from verl_compat.workers import batches
from verl_compat.workers.groups import start_group

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray.actor import ActorClass
    from verl.single_controller.ray import RayResourcePool

    from verl_compat.installed.protocols import Batch, WorkerGroup


def worker_class(name: str, strategy: str) -> ActorClass:
    import ray

    if strategy not in (*choices.FSDP, "megatron"):
        raise ConfigError(
            f"The legacy workers of verl {detect().version} have no strategy {strategy}. "
            "Choose fsdp, fsdp2 or megatron, or set trainer.use_legacy_worker_impl=disable on 0.7."
        )
    module = "megatron_workers" if strategy == "megatron" else "fsdp_workers"
    return ray.remote(getattr(importlib.import_module(f"verl.workers.{module}"), name))


def start(config: DictConfig, pool: RayResourcePool, cleanup: ExitStack) -> dict[str, WorkerGroup | None]:
    from verl.single_controller.ray import RayClassWithInitArgs
    from verl.utils.config import omega_conf_to_dataclass

    shared = config.actor_rollout_ref
    policy = worker_class("AsyncActorRolloutRefWorker", shared.actor.strategy)
    actor_role = "actor_rollout" if shared.hybrid_engine else "actor"
    roles = {actor_role: RayClassWithInitArgs(policy, config=_actor_section(config), role=actor_role)}
    if choices.needs_critic(config):
        if config.trainer.get("use_legacy_worker_impl") == "disable":
            raise ConfigError(
                f"On verl {detect().version} trainer.use_legacy_worker_impl=disable chooses an experimental "
                "critic that Workers does not drive. Set it to auto."
            )
        critic = worker_class("CriticWorker", config.critic.strategy)
        roles["critic"] = RayClassWithInitArgs(critic, config=omega_conf_to_dataclass(config.critic))
    if choices.needs_reference_policy(config) and not choices.ref_is_base_model(config):
        roles["ref"] = RayClassWithInitArgs(policy, config=shared, role="ref")

    groups = start_group(config, pool, roles, cleanup)
    # The actor comes last, so that the inference engine sizes its cache from the memory that is left.
    for role in reversed(roles):
        groups[role].init_model()
    actor = groups[actor_role]
    ref = groups.get("ref", actor) if choices.needs_reference_policy(config) else None
    return {"actor": actor, "ref": ref, "critic": groups.get("critic")}


def _actor_section(config: DictConfig) -> DictConfig:
    """On 0.6 a Megatron actor turns its mini-batch from prompts into one rank's responses only if it has a rollout."""
    shared = config.actor_rollout_ref
    if shared.hybrid_engine or shared.actor.strategy != "megatron" or traits.ENGINE_WORKERS:
        return shared
    shared = copy.deepcopy(shared)
    sizes = ("tensor_model_parallel_size", "pipeline_model_parallel_size", "context_parallel_size")
    ranks = config.trainer.nnodes * config.trainer.n_gpus_per_node // math.prod(shared.actor.megatron[s] for s in sizes)
    actor, rollout = shared.actor, shared.rollout
    actor.ppo_mini_batch_size = actor.ppo_mini_batch_size * rollout.n // ranks
    if actor.ppo_micro_batch_size:
        actor.ppo_micro_batch_size_per_gpu = actor.ppo_micro_batch_size = actor.ppo_micro_batch_size // ranks
        rollout.log_prob_micro_batch_size_per_gpu = rollout.log_prob_micro_batch_size // ranks
    return shared


class Calls:
    def __init__(self, config: DictConfig, actor: WorkerGroup, ref: WorkerGroup, critic: WorkerGroup) -> None:
        self.config, self.actor, self.ref, self.critic = config, actor, ref, critic

    def log_probs(self, batch: Batch) -> Batch:
        return self.actor.compute_log_prob(batch)

    def ref_log_probs(self, batch: Batch) -> Batch:
        return self.ref.compute_ref_log_prob(batch)

    def values(self, batch: Batch) -> Batch:
        return self.critic.compute_values(batch)

    def update_actor(self, batch: Batch) -> dict[str, list[float]]:
        batch.meta_info["multi_turn"] = self.config.actor_rollout_ref.rollout.multi_turn.enable
        strategy = self.config.actor_rollout_ref.actor.strategy
        return self._reported(self.actor.update_actor(batch), "actor", strategy)

    def update_critic(self, batch: Batch) -> dict[str, list[float]]:
        return self._reported(self.critic.update_critic(batch), "critic", self.config.critic.strategy)

    def _reported(self, output: Batch, role: str, strategy: str) -> dict[str, list[float]]:
        # With chosen maths, verl's own losses are right as they are, or are rewritten later.
        if choice.chosen(self.config):
            return batches.flattened(output.meta_info["metrics"])
        return _per_step(output, role, strategy)


def _per_step(output: Batch, role: str, strategy: str) -> dict[str, list[float]]:
    samples = batches.flattened(output.meta_info["metrics"])
    if strategy in choices.FSDP:
        # 0.6 lists each micro-batch's share of the loss, and 0.7 adds up all the optimizer steps.
        batches.add_up_losses(samples, divisor=len(samples[f"{role}/grad_norm"]))
    return samples
