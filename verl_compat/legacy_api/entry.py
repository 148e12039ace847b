"""The older `main_ppo`: a task runner whose steps a program can call and override, and the function that starts it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

import ray
from omegaconf import DictConfig, OmegaConf
from verl.trainer.ppo.utils import Role

from verl_compat.checkpoints import output_folder
from verl_compat.cluster import pools, shutdown
from verl_compat.installed import choices, lookup, source
from verl_compat.legacy_api import older_config
from verl_compat.legacy_api.translated import validate_config

if TYPE_CHECKING:
    from ray.actor import ActorClass
    from verl.single_controller.ray import ResourcePoolManager

_POOL = "global_pool"


def need_reference_policy(role_worker_mapping: Mapping[Role, ActorClass]) -> bool:
    return not {Role.RefPolicy, Role.ActorRolloutRef}.isdisjoint(role_worker_mapping)


def need_reward_model(role_worker_mapping: Mapping[Role, ActorClass]) -> bool:
    return Role.RewardModel in role_worker_mapping


def run_ppo(config: DictConfig, task_runner_class: ActorClass | None = None) -> None:
    output_folder.settle(config)
    pools.connect(older_config.translated(config))
    runner = (task_runner_class or ray.remote(num_cpus=1)(TaskRunner)).remote()
    with shutdown.clean_up():
        ray.get(runner.run.remote(config))
    if timeline := config.ray_kwargs.get("timeline_json_file"):
        ray.timeline(filename=timeline)


class TaskRunner:
    def __init__(self) -> None:
        self.role_worker_mapping: dict[Role, ActorClass] = {}
        self.mapping: dict[Role, str] = {}

    def add_actor_rollout_worker(self, config: DictConfig) -> tuple[type, type]:
        from verl_compat.legacy_api import groups, workers

        _place(self, Role.ActorRollout, workers.AsyncActorRolloutRefWorker)
        return workers.AsyncActorRolloutRefWorker, groups.RayWorkerGroup

    def add_critic_worker(self, config: DictConfig) -> None:
        from verl_compat.legacy_api import workers

        _place(self, Role.Critic, workers.CriticWorker)

    def add_ref_policy_worker(self, config: DictConfig, ref_policy_cls: type) -> None:
        if choices.needs_reference_policy(config):
            _place(self, Role.RefPolicy, ref_policy_cls)

    def add_reward_model_resource_pool(self, config: DictConfig) -> None:
        model = older_config.translated(config).reward.reward_model
        if model.enable:
            self.mapping[Role.RewardModel] = "reward_pool" if model.enable_resource_pool else _POOL

    # Up to 0.7.0 the translation refuses a reward model, so there is never a worker to add.
    add_reward_model_worker = add_reward_model_resource_pool

    def init_resource_pool_mgr(self, config: DictConfig) -> ResourcePoolManager:
        sections = {_POOL: config.trainer}
        model = OmegaConf.select(config, "reward.reward_model")
        if model and model.enable_resource_pool:
            sections["reward_pool"] = model
        elif model:
            model.update(nnodes=config.trainer.nnodes, n_gpus_per_node=config.trainer.n_gpus_per_node)
        # Up to 0.6.1 this is what placed them, also for a subclass that adds the workers itself.
        self.mapping.update({role: self.mapping.get(role, _POOL) for role in self.role_worker_mapping})
        shapes = {name: [section.n_gpus_per_node] * section.nnodes for name, section in sections.items()}
        return lookup.load_stable("ResourcePoolManager")(resource_pool_spec=shapes, mapping=self.mapping)

    def run(self, config: DictConfig) -> None:
        from verl_compat.legacy_api.reward import load_reward_manager
        from verl_compat.legacy_api.trainer import RayPPOTrainer

        OmegaConf.resolve(config)
        policy, group_class = self.add_actor_rollout_worker(config)
        self.add_critic_worker(config)
        self.add_reward_model_resource_pool(config)
        self.add_ref_policy_worker(config, policy)
        validate_config(config, choices.needs_reference_policy(config), choices.needs_critic(config))
        tokenizer, processor = choices.tokenizer_and_processor(older_config.translated(config))
        rewards = {
            name: load_reward_manager(config, tokenizer, shown, **config.reward_model.get("reward_kwargs", {}))
            for shown, name in enumerate(("reward_fn", "val_reward_fn") if source.current().scores_in_trainer else ())
        }
        manager = self.init_resource_pool_mgr(config)
        trainer = RayPPOTrainer(config, tokenizer, self.role_worker_mapping, manager, group_class, processor, **rewards)
        trainer.init_workers()
        trainer.fit()


def _place(runner: TaskRunner, role: Role, worker: type) -> None:
    runner.role_worker_mapping[role], runner.mapping[role] = ray.remote(worker), _POOL
