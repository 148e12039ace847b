"""The engine workers of 0.7.0 and later, which take a TensorDict without padding."""

from __future__ import annotations

from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any

from verl_compat import probes
from verl_compat.detection import detect
from verl_compat.errors import ConfigError
from verl_compat.names.roles import need_reference_policy
from verl_compat.native import choices
from verl_compat.workers import metrics, settings
from verl_compat.workers.placement import start_group

if TYPE_CHECKING:
    from omegaconf import DictConfig


def refuse_wrong_log_probs(config: DictConfig) -> None:
    """On 0.7 the FSDP engine sizes a padded batch's attention mask from the response alone."""
    shared = config.actor_rollout_ref
    mended = probes.exists("verl.workers.utils.padding:build_attention_mask_from_nested")
    if not mended and shared.actor.strategy in settings.FSDP and not shared.model.use_remove_padding:
        raise ConfigError(
            f"The engine workers of verl {detect().version} compute wrong log-probs when "
            "actor_rollout_ref.model.use_remove_padding is false. Set it to true, "
            "set trainer.use_legacy_worker_impl=auto, or move to verl 0.8.0 or later."
        )


def start(config: DictConfig, pool: Any, cleanup: ExitStack) -> dict[str, Any]:
    import ray
    from verl.single_controller.ray import RayClassWithInitArgs
    from verl.utils.config import omega_conf_to_dataclass
    from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker
    from verl.workers.utils.losses import value_loss

    refuse_wrong_log_probs(config)
    shared, policy = config.actor_rollout_ref, ray.remote(ActorRolloutRefWorker)
    has_ref = need_reference_policy(config)
    ref_model = has_ref and not choices.ref_is_base_model(config)
    if shared.hybrid_engine:
        policies = ["actor_rollout_ref" if ref_model else "actor_rollout"]
    else:
        policies = ["ref", "actor"] if ref_model else ["actor"]
    roles = {role: RayClassWithInitArgs(policy, config=shared, role=role) for role in policies}
    if settings.needs_critic(config):
        critic_config = omega_conf_to_dataclass(config.critic)
        roles["critic"] = RayClassWithInitArgs(ray.remote(TrainingWorker), config=value_worker(critic_config))

    groups = start_group(config, pool, roles, cleanup)
    if critic := groups.get("critic"):
        critic.reset()
        critic.set_loss_fn(partial(value_loss, config=critic_config))
    for role in policies:
        groups[role].init_model()
    return {"actor": groups[policies[-1]], "ref": groups[policies[0]] if has_ref else None, "critic": critic}


def value_worker(critic: Any) -> Any:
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
    """Borrows the methods of verl's trainer, which know the flags that their release's workers read."""

    def __init__(self, config: DictConfig, actor: Any, ref: Any, critic: Any) -> None:
        from verl.trainer.ppo.ray_trainer import RayPPOTrainer

        refuse_wrong_log_probs(config)
        # Its constructor would load the datasets.
        self.trainer = RayPPOTrainer.__new__(RayPPOTrainer)
        vars(self.trainer).update(
            config=config,
            actor_rollout_wg=actor,
            ref_policy_wg=ref,
            critic_wg=critic,
            ref_in_actor=ref is actor and choices.ref_is_base_model(config),
            use_legacy_worker_impl="disable",
        )

    def log_probs(self, batch: Any) -> Any:
        output, _mfu = self.trainer._compute_old_log_prob(batch)
        return output

    def ref_log_probs(self, batch: Any) -> Any:
        return self.trainer._compute_ref_log_prob(batch)

    def values(self, batch: Any) -> Any:
        return self.trainer._compute_values(batch)

    def update_actor(self, batch: Any) -> dict[str, list[float]]:
        samples = metrics.samples(self.trainer._update_actor(batch))
        if not probes.exists("verl.utils.metric.utils:Metric"):
            # 0.7.0 lists the share of each micro-batch on each data-parallel rank.
            ranks = len(set(self.trainer.actor_rollout_wg._query_dispatch_info("actor")))
            metrics.add_up_losses(samples, divisor=ranks * len(samples["actor/grad_norm"]))
        return samples

    def update_critic(self, batch: Any) -> dict[str, list[float]]:
        return metrics.samples(self.trainer._update_critic(batch))
