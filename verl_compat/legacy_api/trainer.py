"""`RayPPOTrainer` with its older config, workers and rewards. The installed class gives the loop and the helpers."""

from __future__ import annotations

import copy
from typing import TYPE_CHECKING, Any

import numpy
import torch
from verl.single_controller.ray import RayClassWithInitArgs
from verl.trainer.ppo import ray_trainer
from verl.trainer.ppo.utils import Role

from verl_compat.errors import UnavailableError
from verl_compat.installed import source
from verl_compat.legacy_api import data, groups, older_config, reward
from verl_compat.legacy_api.rollout import AgentLoopManager, CheckpointEngineManager
from verl_compat.legacy_api.translated import RewardLoopManager
from verl_compat.maths import choice, order
from verl_compat.workers import batches, groups as workers_groups

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray.actor import ActorClass
    from torch.utils.data import Dataset, Sampler
    from transformers import PreTrainedTokenizerBase
    from verl import DataProto
    from verl.single_controller.ray import ResourcePoolManager

_TOKENS = ("input_ids", "attention_mask", "position_ids")
_DATA = ("train_dataset", "val_dataset", "collate_fn", "train_sampler")


class RayPPOTrainer(ray_trainer.RayPPOTrainer):
    # For the subclasses that do not call our constructor.
    use_teacher_policy = False
    reward_fn: Any = None
    val_reward_fn: Any = None
    rm_wg = None

    def __init__(
        self,
        config: DictConfig,
        tokenizer: PreTrainedTokenizerBase,
        role_worker_mapping: dict[Role, ActorClass],
        resource_pool_manager: ResourcePoolManager,
        ray_worker_group_cls: type = groups.RayWorkerGroup,
        processor: object = None,
        *args: object,
        **options: object,
    ) -> None:
        rewards = ("reward_fn", "val_reward_fn") if source.current().scores_in_trainer else ()
        names = (*rewards, *_DATA, "device_name")
        given = dict(zip(names[: len(args)], args, strict=True), **options)
        self.reward_fn, self.val_reward_fn = (given.pop(name, None) for name in rewards) if rewards else (None, None)
        datasets = [given.pop(name, None) for name in _DATA]
        self.config = config
        view = _ViewForVerl(self)
        ray_trainer.RayPPOTrainer.__init__(
            view,
            view.config,
            tokenizer,
            role_worker_mapping,
            resource_pool_manager,
            ray_worker_group_cls,
            processor,
            **given,
        )
        self.use_legacy_worker_impl = config.trainer.get("use_legacy_worker_impl", "auto")
        if rewards:
            self.use_reference_policy = (
                Role.RefPolicy in role_worker_mapping or self._actor_role is Role.ActorRolloutRef
            )
            self.use_reward_loop = config.reward_model.get("use_reward_loop", False)
        self._create_dataloader(*datasets)

    @property
    def _actor_role(self) -> Role:
        return Role.ActorRolloutRef if Role.ActorRolloutRef in self.role_worker_mapping else Role.ActorRollout

    def _create_dataloader(
        self,
        train_dataset: Dataset | None,
        val_dataset: Dataset | None,
        collate_fn: object,
        train_sampler: Sampler | None,
    ) -> None:
        section = self.config.data

        def load(split: str) -> Dataset:
            most = section.get(f"{split}_max_samples", -1)
            return data.create_rl_dataset(
                section[f"{split}_files"], section, self.tokenizer, self.processor, True, most
            )

        train_dataset = load("train") if train_dataset is None else train_dataset
        val_dataset = load("val") if val_dataset is None else val_dataset
        train_sampler = data.create_rl_sampler(section, train_dataset) if train_sampler is None else train_sampler
        super()._create_dataloader(train_dataset, val_dataset, collate_fn, train_sampler)

    def init_workers(self) -> None:
        config, pools = self.config, self.resource_pool_manager
        asked = {self._actor_role: {"config": config.actor_rollout_ref, "role": str(self._actor_role)}}
        if self.use_critic:
            asked[Role.Critic] = {"config": config.critic}
        if self.use_reference_policy and Role.RefPolicy in self.role_worker_mapping and not self.ref_in_actor:
            asked[Role.RefPolicy] = {"config": config.actor_rollout_ref, "role": "ref"}
        pools.create_resource_pool()
        self.resource_pool_to_cls: dict[object, dict[str, RayClassWithInitArgs]] = {}
        for role, arguments in asked.items():
            worker = RayClassWithInitArgs(self.role_worker_mapping[role], **arguments)
            self.resource_pool_to_cls.setdefault(pools.get_resource_pool(role), {})[str(role)] = worker
        options = {**workers_groups.group_options(config), "device_name": self.device_name}
        started: dict[str, Any] = {}
        for pool, classes in self.resource_pool_to_cls.items():
            colocated = groups.create_colocated_worker_cls(classes)
            started |= self.ray_worker_group_cls(resource_pool=pool, ray_cls_with_init=colocated, **options).spawn(
                classes
            )
        # The actor comes last, so that the inference engine sizes its cache from the memory that is left.
        for role in reversed(asked):
            started[str(role)].init_model()
        self.actor_rollout_wg = started[str(self._actor_role)]
        if self.use_critic:
            self.critic_wg = started[str(Role.Critic)]
        if self.use_reference_policy:
            self.ref_policy_wg = started.get(str(Role.RefPolicy), self.actor_rollout_wg)
        self._start_rollout()

    def _start_rollout(self) -> None:
        config, actor = self.config, self.actor_rollout_wg
        self.async_rollout_mode = not older_config.is_sync(config)
        if source.current().scores_in_trainer:
            if self.async_rollout_mode:
                self.async_rollout_manager = AgentLoopManager(config, actor)
            return
        pool = self.resource_pool_manager.get_resource_pool(Role.RewardModel) if self.use_rm else None
        self.reward_loop_manager = RewardLoopManager(config, pool)
        streams = not self.use_rm or config.reward.reward_model.enable_resource_pool
        scorers = self.reward_loop_manager.reward_loop_workers if streams else None
        self.async_rollout_manager = manager = AgentLoopManager(config, actor, reward_loop_worker_handles=scorers)
        section = config.actor_rollout_ref.rollout.checkpoint_engine
        self.checkpoint_manager = CheckpointEngineManager(section, actor, manager.rollout_replicas)

    def fit(self) -> None:
        if isinstance(self.train_dataloader.sampler, data.AbstractCurriculumSampler):
            raise UnavailableError(
                source.or_keep(
                    "verl's loop no longer updates a curriculum sampler. "
                    "Call its update(batch) from the on_batch hook of a verl_compat.Trainer."
                )
            )
        self._init_dump_executor()
        ray_trainer.RayPPOTrainer.fit(_ViewForVerl(self))

    def _validate(self, *args: object, **options: object) -> object:
        return ray_trainer.RayPPOTrainer._validate(_ViewForVerl(self), *args, **options)

    def _dump_generations(self, *args: object, **options: object) -> None:
        """verl writes in the background now, and an older loop would not wait for that."""
        self._init_dump_executor()
        super()._dump_generations(*args, **options)
        self._shutdown_dump_executor()

    def _get_gen_batch(self, batch: DataProto) -> DataProto:
        prompts = super()._get_gen_batch(batch)
        if source.current().tokenizes_rows:
            prompts.batch = batch.pop(batch_keys=list(_TOKENS)).batch
        return prompts

    def _balance_batch(self, batch: DataProto, metrics: dict[str, object], *args: object, **options: object) -> None:
        maths = choice.chosen(self.actor_rollout_wg.team.workers.config)
        if maths is None or args or options:
            super()._balance_batch(batch, metrics, *args, **options)
            return
        rows, logged = order.balance(batch.batch["attention_mask"].sum(-1).tolist(), self.actor_rollout_wg, maths)
        batch.reorder(torch.tensor(rows))
        metrics.update(logged)

    def _compute_or_extract_reward(
        self, batch: DataProto, reward_fn: Any = None, return_dict: bool = False, sum_reward: bool = False
    ) -> Any:
        if "rm_scores" in batch.batch and not source.current().tokenizes_rows:
            scores, columns = ray_trainer.extract_reward(batch)
        else:
            scores, columns = reward.compute_reward(batch, reward_fn)
        scores = scores.sum(-1) if sum_reward else scores
        if return_dict:
            return {"reward_tensor": scores, "reward_extra_info": columns}
        return scores if sum_reward else (scores, columns)

    def _compute_old_log_prob(self, batch: DataProto) -> tuple[DataProto, float]:
        return self.actor_rollout_wg.compute_log_prob(batch), 0

    def _compute_ref_log_prob(self, batch: DataProto) -> DataProto:
        return (self.actor_rollout_wg if self.ref_in_actor else self.ref_policy_wg).compute_ref_log_prob(batch)

    def _compute_values(self, batch: DataProto) -> DataProto:
        return self.critic_wg.compute_values(batch)

    def _update_actor(self, batch: DataProto) -> DataProto:
        return self.actor_rollout_wg.update_actor(batch)

    def _update_critic(self, batch: DataProto) -> DataProto:
        return self.critic_wg.update_critic(batch)

    def compute_rollout_importance_weights_and_add_to_batch(
        self, batch: DataProto
    ) -> tuple[DataProto, dict[str, float]]:
        """Of 0.6.0, where it did nothing without algorithm.rollout_is_threshold. That setting is refused."""
        return batch, {}


class _ViewForVerl:
    """The trainer as verl's `__init__`, `fit` and `_validate` need it: with today's config, and a rollout that scores.

    All other attributes are the trainer's own. So each method that verl calls on this view runs on the trainer.
    """

    _trainer: RayPPOTrainer
    _translation: DictConfig | None = None
    config: DictConfig

    def __init__(self, trainer: RayPPOTrainer) -> None:
        self._trainer = trainer
        self._follow_config()

    def __getattr__(self, name: str) -> object:
        return getattr(self._trainer, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("_trainer", "_translation", "config"):
            super().__setattr__(name, value)
        else:
            setattr(self._trainer, name, value)

    def _create_dataloader(self, *_: object) -> None:
        """The trainer loads its data later, when all that a subclass's version of this method may read is there."""

    def _follow_config(self) -> None:
        if (translation := older_config.translated(self._trainer.config)) is not self._translation:
            self._translation, self.config = translation, copy.deepcopy(translation)
            # Validation would pad its batch to a multiple of this, and the reward would see the copies.
            self.config.actor_rollout_ref.rollout.agent.num_workers = 1
            if source.current().scores_in_trainer and self._trainer.val_reward_fn is None:
                self.config.trainer.update(val_before_train=False, test_freq=-1)

    @property
    def async_rollout_manager(self) -> object:
        return self

    @property
    def checkpoint_manager(self) -> object:
        return _SyncedByGenerating() if source.current().scores_in_trainer else self._trainer.checkpoint_manager

    @property
    def llm_server_manager(self) -> object:
        """verl's loop uses it only to profile."""
        return _SyncedByGenerating() if source.current().scores_in_trainer else self._trainer.async_rollout_manager

    def generate_sequences(self, prompts: DataProto) -> DataProto:
        trainer = self._trainer
        self._follow_config()
        rollout = trainer.async_rollout_manager if trainer.async_rollout_mode else trainer.actor_rollout_wg
        output = rollout.generate_sequences(prompts)
        output.non_tensor_batch.setdefault("multi_modal_inputs", numpy.array([{} for _ in range(len(output))]))
        if source.current().scores_in_trainer:
            self._score(output, prompts.meta_info)
        return output

    def _score(self, output: DataProto, meta_info: dict[str, object]) -> None:
        trainer, batch = self._trainer, batches.shallow_copy(output)
        batch.meta_info.update(meta_info)
        batch.batch.setdefault("response_mask", batches.response_attention(batch))
        reward_fn = trainer.val_reward_fn if meta_info.get("validate") else trainer.reward_fn
        output.batch["rm_scores"], columns = trainer._compute_or_extract_reward(batch, reward_fn=reward_fn)
        output.non_tensor_batch.update({name: numpy.array(column) for name, column in columns.items()})
        output.meta_info["reward_extra_keys"] = list(columns)


class _SyncedByGenerating:
    """Each batch brings the weights, and puts the servers to sleep after it. So these have nothing left to do."""

    def _nothing(self, *_: object) -> None:
        pass

    update_weights = sleep_replicas = start_profile = stop_profile = _nothing
