"""The paths whose stand-in the catalog cannot derive: they were in no wheel, or need their contract kept."""

from __future__ import annotations

FULLY_ASYNC = "verl.experimental.fully_async_policy"
#: Where checkouts of 0.6.1 and 0.7.0 keep the same code, beside the verl package.
RECIPE = "recipe.fully_async_policy"

_SEPARATION = "verl.experimental.separation"
_ROLE_HELPERS = ("create_resource_pool_manager", "create_role_worker_mapping")
_MANAGERS = (
    f"{FULLY_ASYNC}.fully_async_rollouter:FullyAsyncAgentLoopManager",
    f"{FULLY_ASYNC}.agent_loop.agent_loop:FullyAsyncAgentLoopManager",
    f"{RECIPE}.agent_loop.agent_loop:FullyAsyncAgentLoopManager",
    "verl_compat.aliases.old_manager:FullyAsyncAgentLoopManager",
)

#: The places to look, in order, as in the table of stable names. ``verl_compat:Name`` is a stable name.
STAND_INS: dict[str, tuple[str, ...]] = {
    f"{FULLY_ASYNC}.ray_trainer:FullyAsyncRayPPOTrainer": (
        f"{FULLY_ASYNC}.ray_trainer:FullyAsyncRayPPOTrainer",
        f"{RECIPE}.ray_trainer:FullyAsyncRayPPOTrainer",
        "verl_compat.aliases.old_trainer:FullyAsyncRayPPOTrainer",
    ),
    f"{FULLY_ASYNC}.agent_loop:FullyAsyncAgentLoopManager": _MANAGERS,
    f"{FULLY_ASYNC}.agent_loop.agent_loop:FullyAsyncAgentLoopManager": _MANAGERS,
    **{
        f"{FULLY_ASYNC}.fully_async_main:{name}": (f"{RECIPE}.fully_async_main:{name}", f"verl_compat:{name}")
        for name in _ROLE_HELPERS
    },
    **{f"{_SEPARATION}.utils:{name}": (f"verl_compat:{name}",) for name in _ROLE_HELPERS},
    f"{_SEPARATION}.ray_trainer:SeparateRayPPOTrainer": ("verl_compat:SeparateRayPPOTrainer",),
    "verl.trainer.main_ppo:TaskRunner": ("verl_compat:TaskRunner",),
    "verl.trainer.main_ppo_v0:BaseTaskRunner": ("verl_compat:TaskRunner",),
    "verl.trainer.main_ppo_v0:TaskRunner": ("verl_compat.aliases.runner_actor:TaskRunnerActor",),
    "verl.utils.net_utils:get_free_port": ("verl_compat:get_free_port",),
    "verl.workers.rollout.utils:get_free_port": ("verl_compat.names.ports:get_held_port",),
}
