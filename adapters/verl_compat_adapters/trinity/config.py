"""The root of the tree: filled from a Trinity job, and turned into verl's config."""

import copy
import os
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, is_dataclass
from operator import attrgetter
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from verl_compat import ConfigError
from verl_compat.config import Translation, build, read_yaml, split_gpus
from verl_compat_adapters.trinity import sections

_ACTOR = "actor_rollout_ref.actor"
_DOUBLED_FOR_DPO = (
    f"{_ACTOR}.ppo_micro_batch_size_per_gpu",
    "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu",
)
#: Our field, and the field of Trinity's `Config` that it copies.
_COPIED = {
    "buffer": "buffer",
    "enable_preview": "trainer.enable_preview",
    "synchronizer": "synchronizer",
    "data.train_batch_size": "buffer.batch_size",
    "actor_rollout_ref.explorer_name": "explorer.name",
    "actor_rollout_ref.synchronizer": "synchronizer",
    "actor_rollout_ref.model.path": "model.model_path",
    "actor_rollout_ref.rollout.n": "algorithm.repeat_times",
    "actor_rollout_ref.rollout.temperature": "buffer.explorer_input.taskset.rollout_args.temperature",
    f"{_ACTOR}.ppo_mini_batch_size": "buffer.batch_size",
    "critic.model.path": "model.critic_model_path",
    "critic.model.tokenizer_path": "model.critic_model_path",
    "critic.ppo_mini_batch_size": "buffer.batch_size",
    "critic.rollout_n": "algorithm.repeat_times",
    # An attribute and no field, as in Trinity: verl's dataclass for the critic would reject it.
    "critic.synchronizer": "synchronizer",
    "trainer.project_name": "project",
    "trainer.experiment_name": "name",
    "trainer.default_local_dir": "checkpoint_job_dir",
    "trainer.save_freq": "trainer.save_interval",
    "trainer.sync_freq": "synchronizer.sync_interval",
    "trainer.sft_warmup_steps": "buffer.trainer_input.sft_warmup_steps",
}


@dataclass
class veRLConfig:
    data: sections.Data = field(default_factory=sections.Data)
    actor_rollout_ref: sections.ActorRolloutRef = field(default_factory=sections.ActorRolloutRef)
    critic: sections.Critic = field(default_factory=sections.Critic)
    reward_model: sections.RewardModel = field(default_factory=sections.RewardModel)
    custom_reward_function: sections.CustomRewardFunction = field(default_factory=sections.CustomRewardFunction)
    algorithm: sections.Algorithm = field(default_factory=sections.Algorithm)
    trainer: sections.Trainer = field(default_factory=sections.Trainer)
    buffer: Any = field(default_factory=dict)
    synchronizer: Any = None
    enable_preview: bool = True

    def synchronize_config(self, config: Any) -> None:
        """Fills in what follows from a Trinity job, or anything of its shape. On an error nothing changes."""
        updates = {ours: copy.deepcopy(attrgetter(theirs)(config)) for ours, theirs in _COPIED.items()}
        updates["trainer.nnodes"], updates["trainer.n_gpus_per_node"] = _trainer_gpus(config)
        updates[f"{_ACTOR}.use_kl_loss"] = config.algorithm.kl_loss_fn != "none"
        updates["algorithm.use_kl_in_reward"] = config.algorithm.kl_penalty_fn != "none"
        if config.trainer.actor_grad_clip is not None:
            updates[f"{_ACTOR}.grad_clip"] = config.trainer.actor_grad_clip

        # A DPO sample is a pair. The sizes that were doubled are remembered, so that it happens once.
        is_dpo = config.algorithm.algorithm_type == "dpo"
        doubled = vars(self).get("_doubled", {})
        for path in _DOUBLED_FOR_DPO:
            size = attrgetter(path)(self)
            single = size // 2 if doubled.get(path, 0) == size else size
            updates[path] = single * 2 if is_dpo else single
        if is_dpo:
            updates["actor_rollout_ref.rollout.n"] = 2

        for path, value in updates.items():
            section, _, name = path.rpartition(".")
            setattr(attrgetter(section)(self) if section else self, name, value)
        vars(self)["_doubled"] = {path: updates[path] for path in _DOUBLED_FOR_DPO if is_dpo}

    def to_verl(self, overrides: Iterable[str] = (), *, strict: bool = True) -> Translation:
        """What `verl_compat.config.build` makes of this tree for the installed verl."""
        # The tree holds Trinity's own defaults. Trinity never read those of verl 0.4.
        return build(self, overrides, source="0.4.0", strict=strict, pin_defaults=False)


def _trainer_gpus(config: Any) -> tuple[int, int]:
    models = [] if config.mode == "train" else [config.explorer.rollout_model, *config.explorer.auxiliary_models]
    rollout_gpus = sum(model.tensor_parallel_size * model.engine_num for model in models)
    split = split_gpus(config.cluster.node_num, config.cluster.gpu_per_node, rollout_gpus)
    gpus, batch_size = split.nnodes * split.n_gpus_per_node, config.buffer.batch_size
    if batch_size < 1 or batch_size % gpus:
        raise ConfigError(
            f"buffer.batch_size is {batch_size}. It must be positive and divisible by the {gpus} trainer GPUs."
        )
    return split


def load_config(config_path: str | os.PathLike[str]) -> veRLConfig:
    """Reads a YAML file. An unknown key or a wrong type raises ConfigError, which is a ValueError."""
    settings = _without_empty_sections(read_yaml(config_path), veRLConfig())
    try:
        return cast(veRLConfig, OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(veRLConfig), settings)))
    except (OmegaConfBaseException, TypeError) as error:
        key = getattr(error, "full_key", None) or "invalid configuration"
        raise ConfigError(f"{os.fspath(config_path)}: {key}: {str(error).splitlines()[0]}") from error


def _without_empty_sections(settings: object, default: object) -> object:
    if not (isinstance(settings, dict) and is_dataclass(default)):
        return settings
    defaults = {member.name: getattr(default, member.name) for member in fields(default)}
    return {
        name: _without_empty_sections(value, defaults.get(name))
        for name, value in settings.items()
        if value is not None or not (is_dataclass(defaults.get(name)) or defaults.get(name) == {})
    }
