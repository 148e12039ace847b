"""`sft`: checks the conversations, and starts their training as `run` starts a job."""

from __future__ import annotations

import math
from copy import deepcopy
from typing import TYPE_CHECKING, Any

from omegaconf import DictConfig, OmegaConf

from verl_compat.adapter_paths import refuse_shared_gpus
from verl_compat.agent_loop import templates
from verl_compat.catalog.maths import KEY, STABLE
from verl_compat.checkpoints import base_models, record, resuming
from verl_compat.errors import ConfigError
from verl_compat.installed import choices
from verl_compat.installed.detection import detect
from verl_compat.job_config import settling
from verl_compat.job_config.engines import ROLLOUT
from verl_compat.trainer import launch
from verl_compat.trainer.base import Metrics, Trainer, overrides
from verl_compat.trainer.conversations import Conversations, Template

if TYPE_CHECKING:
    from verl_compat.trainer.session import Session

_ACTOR = "actor_rollout_ref.actor"
#: With these, one update of the actor is one step of cross-entropy, whatever the config says about RL.
_FIXED = {
    KEY: STABLE,
    record.SUPERVISED: True,
    "actor_rollout_ref.hybrid_engine": False,
    "algorithm.use_kl_in_reward": False,
    "critic.enable": False,
    # verl's -log_prob x advantage. Each advantage is 1.
    f"{_ACTOR}.policy_loss.loss_mode": "gpg",
    f"{_ACTOR}.loss_agg_mode": "token-mean",
    f"{_ACTOR}.entropy_coeff": 0,
    f"{_ACTOR}.ppo_epochs": 1,
    f"{_ACTOR}.shuffle": False,
    f"{_ACTOR}.use_kl_loss": False,
    f"{ROLLOUT}.n": 1,
    # The workers divide their logits by it.
    f"{ROLLOUT}.temperature": 1.0,
    # No engine starts, and this one has no settings to check.
    f"{ROLLOUT}.name": "hf",
    f"{ROLLOUT}.log_prob_micro_batch_size": None,
}
#: The same, for keys that a release may not have.
_FIXED_WHERE_SET = {
    "algorithm.rollout_correction.bypass_mode": False,
    "algorithm.rollout_correction.rollout_is": None,
    "algorithm.rollout_is": False,
    "distillation.enabled": False,
    f"{_ACTOR}.use_prefix_grouper": False,
    f"{ROLLOUT}.checkpoint_engine.backend": "naive",
    "reward.reward_model.enable": False,
    "reward_model.enable": False,
}


def sft(
    config: DictConfig,
    train_dataset: object,
    trainer: type[Trainer] | Trainer | str | None = None,
    *,
    val_dataset: object = None,
) -> Metrics:
    """Train on the assistant's turns of conversations, and return the last step's metrics. `config` is left as it is.

    `config` is the one that `run` takes. `sft` reads the model, the actor's optimizer and workers, the `trainer`
    section, and of `data` the batch size, the order and `apply_chat_template_kwargs`. It saves and resumes as `run`
    does. A step is one update on `data.train_batch_size` rows, and `train/loss` is the mean over their trained tokens.

    A dataset is a list of dicts, a Hugging Face `Dataset` or a torch one. Each row has `messages`, and may have
    `enable_thinking`, and `tools` as functions or JSON schemas. Every assistant message is trained on, with its end
    token, except one that opens the conversation. A row may have `data.max_prompt_length + data.max_response_length`
    tokens.
    `val_dataset` gives `val/loss`, as `trainer.val_before_train` and `trainer.test_freq` say, and after the last step.

    `trainer` has the hooks, as in `run`. Those for sampling and for sending weights do not fire. In `on_batch`,
    `advantages` is the weight of each token, and `index` is each row's number.
    """
    detect()
    chosen = launch.choose(trainer, config, "colocated")
    if not overrides(chosen, "gpu_lock"):
        refuse_shared_gpus()
    config = _settled(config)
    resuming.check(config)
    base_models.make_readable(config, here=True)
    return launch.start(config, chosen, "colocated", Supervised(config, train_dataset, val_dataset))


class Supervised:
    """The work of `sft`. It sets the job's length in `config`, since only the data gives that."""

    def __init__(self, config: DictConfig, train_dataset: object, val_dataset: object) -> None:
        data, trainer, actor = config.data, config.trainer, config.actor_rollout_ref.actor
        if val_dataset is None and trainer.get("val_only"):
            raise ConfigError("trainer.val_only is set, and sft was given no val_dataset.")
        template = Template(choices.tokenizer_and_processor(config)[0], templates.options_of(config))
        limit = data.max_prompt_length + data.max_response_length
        rows = Conversations("train_dataset", train_dataset, template, limit)
        val_rows = None if val_dataset is None else Conversations("val_dataset", val_dataset, template, limit)
        if len(rows) < data.train_batch_size:
            raise ConfigError(
                f"train_dataset has {len(rows)} rows, fewer than data.train_batch_size ({data.train_batch_size})."
            )
        longest = max(each.longest for each in (rows, val_rows) if each)
        if actor.use_dynamic_bsz and longest > actor.ppo_max_token_len_per_gpu * _sequence_ranks(actor):
            raise ConfigError(f"The longest row has {longest} tokens. Raise {_ACTOR}.ppo_max_token_len_per_gpu for it.")
        in_epochs = trainer.total_epochs * (len(rows) // data.train_batch_size)
        trainer.total_training_steps = trainer.total_training_steps or in_epochs
        self._last_step = min(trainer.total_training_steps, in_epochs)
        # What verl refuses is better known before Ray starts.
        settling.for_training(config)
        self._rows: Any = rows, val_rows

    def move_to_object_store(self) -> None:
        import ray

        self._rows = ray.put(self._rows)

    def train(self, config: DictConfig, session: Session, *_: type) -> None:
        import ray

        from verl_compat.trainer.loops.supervised import SupervisedTrainer

        SupervisedTrainer(config, self._last_step, *ray.get(self._rows)).train(session)


def _settled(config: DictConfig) -> DictConfig:
    """A copy."""
    if not OmegaConf.is_dict(config) or "actor_rollout_ref" not in config:
        raise ConfigError("sft takes the same config as run. Make one with verl_compat.config.build(settings).config.")
    OmegaConf.set_readonly(config := deepcopy(config), False)
    for key in ("data.train_batch_size", "trainer.total_epochs", "trainer.total_training_steps"):
        value = OmegaConf.select(config, key)
        if not (type(value) is int and value > 0) and (value is not None or not key.endswith("steps")):
            raise ConfigError(f"{key} is {value!r}. Set it to a whole number above 0.")
    where_set = {key: value for key, value in _FIXED_WHERE_SET.items() if OmegaConf.select(config, key)}
    for key, value in (_FIXED | where_set).items():
        choices.put(config, key, value)
    _fit_batches(config)
    settling.settle(config, resumes=True)
    return config


def _fit_batches(config: DictConfig) -> None:
    actor, rollout, size = (
        config.actor_rollout_ref.actor,
        config.actor_rollout_ref.rollout,
        config.data.train_batch_size,
    )
    gpus = config.trainer.nnodes * config.trainer.n_gpus_per_node
    ranks = gpus // _sequence_ranks(actor)
    if actor.strategy == "megatron":
        ranks //= actor.megatron.tensor_model_parallel_size * actor.megatron.pipeline_model_parallel_size
    if ranks < 1 or size % ranks:
        raise ConfigError(
            f"data.train_batch_size ({size}) must be a multiple of the number of data-parallel ranks, of which "
            f"the job's {gpus} GPUs make {ranks}. Change the batch size, the GPUs or the actor's parallel sizes."
        )
    actor.ppo_mini_batch_size = size
    if not actor.use_dynamic_bsz:
        if not (most := actor.ppo_micro_batch_size_per_gpu or math.ceil((actor.ppo_micro_batch_size or 0) / ranks)):
            raise ConfigError(f"Set {_ACTOR}.ppo_micro_batch_size_per_gpu, or {_ACTOR}.use_dynamic_bsz=true.")
        # A size that fits RL's `n` responses to each prompt may not divide these rows. It changes no result.
        fitting = max(rows for rows in range(1, most + 1) if size // ranks % rows == 0)
        actor.ppo_micro_batch_size, actor.ppo_micro_batch_size_per_gpu = None, fitting
    # Validation reads these.
    rollout.log_prob_micro_batch_size_per_gpu = actor.ppo_micro_batch_size_per_gpu
    rollout.log_prob_use_dynamic_bsz = actor.use_dynamic_bsz
    rollout.log_prob_max_token_len_per_gpu = actor.ppo_max_token_len_per_gpu


def _sequence_ranks(actor: DictConfig) -> int:
    """How many ranks share out the tokens of a row."""
    if actor.strategy == "megatron":
        return actor.megatron.context_parallel_size
    return max(part.get("ulysses_sequence_parallel_size") or 1 for part in (actor, actor.get("fsdp_config") or actor))
