"""The engine workers of 0.7.0 and later, which take a TensorDict without padding."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from verl_compat.errors import ConfigError
from verl_compat.installed import choices, traits
from verl_compat.installed.detection import detect
from verl_compat.workers import batches
from verl_compat.workers.groups import start_group

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from tensordict import TensorDict
    from verl.single_controller.ray import RayResourcePool, RayWorkerGroup
    from verl.workers.config import CriticConfig
    from verl.workers.engine_workers import TrainingWorkerConfig

    from verl_compat.installed.protocols import Batch, WorkerGroup


def refuse_wrong_log_probs(config: DictConfig) -> None:
    """On 0.7 the FSDP engine sizes a padded batch's attention mask from the response alone."""
    padded = choices.uses_fsdp(config) and not config.actor_rollout_ref.model.use_remove_padding
    if padded and not traits.MASKS_PADDED_BATCHES:
        raise ConfigError(
            f"The engine workers of verl {detect().version} compute wrong log-probs when "
            "actor_rollout_ref.model.use_remove_padding is false. Set it to true, "
            "set trainer.use_legacy_worker_impl=auto, or move to verl 0.8.0 or later."
        )


def start(config: DictConfig, pool: RayResourcePool, cleanup: ExitStack) -> dict[str, WorkerGroup | None]:
    import ray
    from verl.single_controller.ray import RayClassWithInitArgs
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker

    refuse_wrong_log_probs(config)
    shared, policy = config.actor_rollout_ref, ray.remote(ActorRolloutRefWorker)
    has_ref = choices.needs_reference_policy(config)
    ref_model = has_ref and not choices.ref_is_base_model(config)
    if shared.hybrid_engine:
        policies = ["actor_rollout_ref" if ref_model else "actor_rollout"]
    else:
        policies = ["ref", "actor"] if ref_model else ["actor"]
    roles = {role: RayClassWithInitArgs(policy, config=shared, role=role) for role in policies}
    if choices.needs_critic(config):
        critic_config = omega_conf_to_dataclass(config.critic)
        roles["critic"] = RayClassWithInitArgs(ray.remote(TrainingWorker), config=value_worker(critic_config))

    groups = start_group(config, pool, roles, cleanup)
    if critic := groups.get("critic"):
        build_critic(critic, critic_config)
    for role in policies:
        groups[role].init_model()
    return {"actor": groups[policies[-1]], "ref": groups[policies[0]] if has_ref else None, "critic": critic}


def build_critic(group: RayWorkerGroup, critic: CriticConfig) -> None:
    from verl.workers.utils.losses import value_loss

    group.reset()
    group.set_loss_fn(partial(value_loss, config=critic))


def value_worker(critic: CriticConfig) -> TrainingWorkerConfig:
    from verl.workers.engine_workers import TrainingWorkerConfig

    if hasattr(critic.model, "fsdp_config"):
        # On 0.7 the section has the legacy worker's shape, and the engine adds no value head by itself.
        model, engine = critic.model_config, critic.model.fsdp_config
        names = _with_value_head(model.hf_config.architectures)
        model.hf_config.update({"architectures": names, "num_labels": 1, "classifier_dropout": 0.0})
    elif getattr(critic, "model_config", None):
        # So has Megatron's, whose `engine` is left empty.
        model, engine = critic.model_config, critic.megatron
        model.architectures = _with_value_head(model.architectures)
    else:
        model, engine = critic.model, critic.engine
    engine.infer_max_token_len_per_gpu = critic.ppo_infer_max_token_len_per_gpu
    engine.max_token_len_per_gpu = critic.ppo_max_token_len_per_gpu
    return TrainingWorkerConfig(
        model_type="value_model",
        model_config=model,
        engine_config=engine,
        optimizer_config=critic.optim,
        checkpoint_config=critic.checkpoint,
    )


def _with_value_head(architectures: list[str]) -> list[str]:
    return [name.replace("ForCausalLM", "ForTokenClassification") for name in architectures]


class Calls:
    """Padded DataProto in and out. Distillation is not driven from here."""

    def __init__(self, config: DictConfig, actor: WorkerGroup, ref: WorkerGroup, critic: WorkerGroup) -> None:
        refuse_wrong_log_probs(config)
        self.config, self.actor, self.ref, self.critic = config, actor, ref, critic

    def log_probs(self, batch: Batch) -> Batch:
        squares = self.config.actor_rollout_ref.actor.get("calculate_sum_pi_squared", False)
        rows = _unpadded(batch, compute_loss=False, calculate_entropy=True, calculate_sum_pi_squared=squares)
        output = self.actor.compute_log_prob(rows)
        result = _padded(output, rows, log_probs="old_log_probs", entropy="entropys", sum_pi_squared="sum_pi_squared")
        if (experts := output.get("routed_experts", None)) is not None:
            result.batch["routed_experts"] = experts
        return result

    def ref_log_probs(self, batch: Batch) -> Batch:
        in_actor = self.ref is self.actor and choices.ref_is_base_model(self.config)
        rows = _unpadded(batch, compute_loss=False, calculate_entropy=False, no_lora_adapter=in_actor)
        compute = self.actor.compute_log_prob if in_actor else self.ref.compute_ref_log_prob
        return _padded(compute(rows), rows, log_probs="ref_log_prob")

    def values(self, batch: Batch) -> Batch:
        rows = _unpadded(batch, compute_loss=False)
        return _padded(self.critic.infer_batch(rows).get(), rows, values="values")

    def update_actor(self, batch: Batch) -> dict[str, list[float]]:
        actor = self.config.actor_rollout_ref.actor
        entropy = bool(actor.entropy_coeff or actor.get("calculate_entropy"))
        rows = self._mini_batches(batch, actor, calculate_entropy=entropy)
        samples = _samples(self.actor.update_actor(rows), "actor")
        if not traits.ADDS_UP_LOSSES:
            # 0.7.0 lists the share of each micro-batch on each data-parallel rank.
            ranks = len(set(self.actor._query_dispatch_info("actor")))
            batches.add_up_losses(samples, divisor=ranks * len(samples["actor/grad_norm"]))
        return samples

    def update_critic(self, batch: Batch) -> dict[str, list[float]]:
        return _samples(self.critic.train_mini_batch(self._mini_batches(batch, self.config.critic)).get(), "critic")

    def _mini_batches(self, batch: Batch, role: DictConfig, **flags: object) -> TensorDict:
        rollout = self.config.actor_rollout_ref.rollout
        size = role.ppo_mini_batch_size * rollout.n
        return _unpadded(
            batch,
            multi_turn=rollout.multi_turn.enable,
            global_batch_size=size,
            mini_batch_size=size,
            epochs=role.ppo_epochs,
            seed=role.data_loader_seed,
            dataloader_kwargs={"shuffle": role.shuffle},
            **flags,
        )


def _unpadded(batch: Batch, **flags: object) -> TensorDict:
    from verl.utils.tensordict_utils import assign_non_tensor
    from verl.workers.utils.padding import left_right_2_no_padding

    rows = left_right_2_no_padding(batch.to_tensordict())
    assign_non_tensor(rows, **flags)
    return rows


def _padded(output: TensorDict, rows: TensorDict, **names: str) -> Batch:
    """Those of the output's tensors that `names` renames, each as wide as the responses."""
    from verl import DataProto
    from verl.workers.utils.padding import no_padding_2_padding

    found = {name: output.get(key, None) for key, name in names.items()}
    return DataProto.from_dict(
        {name: no_padding_2_padding(tensor, rows).float() for name, tensor in found.items() if tensor is not None}
    )


def _samples(output: TensorDict, role: str) -> dict[str, list[float]]:
    from verl.utils import tensordict_utils

    reported = batches.flattened(tensordict_utils.get(output, "metrics"))
    reported[f"perf/mfu/{role}"] = reported.pop("mfu")
    return {name if name.startswith((f"{role}/", "perf/mfu/")) else f"{role}/{name}": v for name, v in reported.items()}
