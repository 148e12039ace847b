"""The paths whose stand-in the catalog cannot derive: they were in no wheel, or need their contract kept."""

from __future__ import annotations

from verl_compat.catalog.stable_names import FULLY_ASYNC, RECIPE, SAME_CONTRACT, STABLE_NAMES

_SEPARATION = "verl.experimental.separation"

#: The places to look, in order, as in the table of stable names.
STAND_INS: dict[str, tuple[str, ...]] = {
    **{path: STABLE_NAMES[name] for path, name in SAME_CONTRACT.items()},
    **{
        f"{FULLY_ASYNC}.fully_async_main:{name}": (f"{RECIPE}.fully_async_main:{name}", *STABLE_NAMES[name])
        for name in ("create_resource_pool_manager", "create_role_worker_mapping")
    },
    f"{_SEPARATION}.utils:create_resource_pool_manager": STABLE_NAMES["create_resource_pool_manager"],
    f"{_SEPARATION}.ray_trainer:SeparateRayPPOTrainer": STABLE_NAMES["SeparateRayPPOTrainer"],
    "verl.trainer.main_ppo_v0:BaseTaskRunner": STABLE_NAMES["TaskRunner"],
    "verl.trainer.main_ppo_v0:TaskRunner": ("verl_compat.aliases.runner_actor:TaskRunnerActor",),
}
