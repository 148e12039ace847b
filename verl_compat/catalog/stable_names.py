"""Where each name that ``verl_compat`` exports lives."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from verl_compat.catalog.api import Api

_AGENT_LOOP = "verl.experimental.agent_loop"
FULLY_ASYNC = "verl.experimental.fully_async_policy"
#: Where checkouts of 0.6.1 and 0.7.0 keep the same code, beside the verl package.
RECIPE = "recipe.fully_async_policy"

#: The places to look, in order. The first that the install has wins.
STABLE_NAMES: dict[str, tuple[str, ...]] = {
    "AgentLoopManager": (f"{_AGENT_LOOP}.agent_loop:AgentLoopManager",),
    "DataProto": ("verl.protocol:DataProto",),
    "FSDPUlyssesShardingManager": (
        "verl.utils.ulysses:FSDPUlyssesShardingManager",
        "verl.workers.sharding_manager.fsdp_ulysses:FSDPUlyssesShardingManager",
    ),
    "FullyAsyncAgentLoopManager": (
        f"{FULLY_ASYNC}.fully_async_rollouter:FullyAsyncAgentLoopManager",
        f"{FULLY_ASYNC}.agent_loop.agent_loop:FullyAsyncAgentLoopManager",
        f"{RECIPE}.agent_loop.agent_loop:FullyAsyncAgentLoopManager",
        "verl_compat.rollout.old_manager:FullyAsyncAgentLoopManager",
    ),
    "FullyAsyncLLMServerClient": (
        "verl.workers.rollout.llm_server:FullyAsyncLLMServerClient",
        f"{FULLY_ASYNC}.fully_async_rollouter:FullyAsyncLLMServerClient",
    ),
    "FullyAsyncRayPPOTrainer": (
        f"{FULLY_ASYNC}.ray_trainer:FullyAsyncRayPPOTrainer",
        f"{RECIPE}.ray_trainer:FullyAsyncRayPPOTrainer",
        "verl_compat.trainer.loops.old_trainer:FullyAsyncRayPPOTrainer",
    ),
    "RayPPOTrainer": ("verl.trainer.ppo.ray_trainer:RayPPOTrainer",),
    "ResourcePoolManager": (
        "verl.single_controller.ray.base:ResourcePoolManager",
        "verl.trainer.ppo.ray_trainer:ResourcePoolManager",
    ),
    "Role": ("verl.trainer.ppo.utils:Role",),
    "SeparateRayPPOTrainer": (
        "verl.experimental.separation.ray_trainer:SeparateRayPPOTrainer",
        "verl_compat.trainer.loops.backport.ray_trainer:SeparateRayPPOTrainer",
    ),
    "TaskRunner": ("verl_compat.trainer.loops.task_runner:TaskRunner",),
    "apply_chat_template": (
        "verl.utils.tokenizer.chat_template:apply_chat_template",
        "verl.utils.chat_template:apply_chat_template",
    ),
    "create_device_mesh": (
        "verl.workers.fsdp_workers:create_device_mesh",
        "verl.workers.engine.fsdp.utils:create_device_mesh",
    ),
    "create_resource_pool_manager": ("verl_compat.workers.roles:create_resource_pool_manager",),
    "create_rl_dataset": (
        "verl.trainer.ppo.utils:create_rl_dataset",
        "verl.trainer.main_ppo:create_rl_dataset",
    ),
    "create_rl_sampler": (
        "verl.trainer.ppo.utils:create_rl_sampler",
        "verl.trainer.main_ppo:create_rl_sampler",
    ),
    "create_role_worker_mapping": ("verl_compat.workers.roles:create_role_worker_mapping",),
    "get_free_port": ("verl_compat.cluster.ports:get_free_port",),
    "get_held_port": ("verl_compat.cluster.ports:get_held_port",),
    "get_reward_manager_cls": (
        "verl.experimental.reward_loop.reward_manager.registry:get_reward_manager_cls",
        "verl.experimental.reward.reward_loop.registry:get_reward_loop_manager_cls",
    ),
    "get_sharding_strategy": (
        "verl.workers.fsdp_workers:get_sharding_strategy",
        "verl.workers.engine.fsdp.utils:get_sharding_strategy",
    ),
    "get_trajectory_info": (f"{_AGENT_LOOP}.agent_loop:get_trajectory_info",),
    "initialize_system_prompt": (
        "verl.utils.tokenizer.chat_template:initialize_system_prompt",
        "verl.utils.chat_template:initialize_system_prompt",
    ),
    "initialize_tools_from_config": (
        "verl.tools.tool_registry:initialize_tools_from_config",
        "verl.tools.utils.tool_registry:initialize_tools_from_config",
    ),
    "is_valid_ipv6_address": (
        "verl.utils.net_utils:is_valid_ipv6_address",
        "verl.workers.rollout.utils:is_valid_ipv6_address",
    ),
    "last_boxed_only_string": ("verl.utils.reward_score.math_reward:last_boxed_only_string",),
    "left_right_2_no_padding": (
        "verl.workers.utils.padding:left_right_2_no_padding",
        "verl.workers.roles.utils.padding:left_right_2_no_padding",
    ),
    "migrate_legacy_reward_impl": ("verl.experimental.reward_loop.reward_loop:migrate_legacy_reward_impl",),
    "need_reference_policy": ("verl_compat.workers.roles:need_reference_policy",),
    "need_reward_model": ("verl_compat.workers.roles:need_reward_model",),
    "no_padding_2_padding": (
        "verl.workers.utils.padding:no_padding_2_padding",
        "verl.workers.roles.utils.padding:no_padding_2_padding",
    ),
    "ppo_loss": ("verl.workers.utils.losses:ppo_loss", "verl.workers.roles.utils.losses:ppo_loss"),
    "remove_boxed": ("verl.utils.reward_score.math_reward:remove_boxed",),
    "update_prometheus_config": (
        "verl.workers.rollout.utils:update_prometheus_config",
        f"{_AGENT_LOOP}.prometheus_utils:update_prometheus_config",
    ),
}

_LEGACY_WORKER = "verl.workers.fsdp_workers:AsyncActorRolloutRefWorker"
_SEPARATE_TRAINER = STABLE_NAMES["SeparateRayPPOTrainer"]
#: What a name of ours is built on. It is there if one of those is, and always if it is not listed.
_BUILT_ON: dict[str, tuple[str, ...]] = {
    STABLE_NAMES["FullyAsyncAgentLoopManager"][-1]: STABLE_NAMES["AgentLoopManager"],
    STABLE_NAMES["FullyAsyncRayPPOTrainer"][-1]: _SEPARATE_TRAINER,
    STABLE_NAMES["TaskRunner"][-1]: ("verl.trainer.main_ppo_v0:TaskRunner", "verl.trainer.main_ppo:TaskRunner"),
    STABLE_NAMES["create_role_worker_mapping"][-1]: _SEPARATE_TRAINER,
    _SEPARATE_TRAINER[-1]: (_LEGACY_WORKER,),
}

#: Our own interface, loaded on first use like the stable names.
OWN_NAMES: dict[str, str] = {
    "AgentLoop": "verl_compat.agent_loop",
    "AgentOutput": "verl_compat.agent_loop",
    "Rollout": "verl_compat.rollout",
    "Trainer": "verl_compat.trainer",
    "Workers": "verl_compat.workers",
    "evaluate": "verl_compat.trainer.evaluation",
    "export": "verl_compat.exporting",
    "has": "verl_compat.installed.lookup",
    "init_agent_loop_manager": "verl_compat.rollout",
    "register_advantage": "verl_compat.algorithms",
    "register_agent_loop": "verl_compat.agent_loop",
    "register_policy_loss": "verl_compat.algorithms",
    "register_trainer": "verl_compat.trainer",
    "require": "verl_compat.installed.lookup",
    "run": "verl_compat.trainer",
    "sft": "verl_compat.trainer.supervised",
    "tool": "verl_compat.agent_loop",
}


def is_ours(path: str) -> bool:
    return path.startswith("verl_compat.")


def is_present(path: str, verl: Api) -> bool:
    """Whether a path, verl's or ours, gives something with that verl."""
    if not is_ours(path):
        return verl.find(path) is not None
    return path not in _BUILT_ON or any(is_present(base, verl) for base in _BUILT_ON[path])
