"""rllm's imports from before and after verl moved its fully async code. Both spellings work on every release."""

import verl_compat
import verl_compat.aliases

verl_compat.aliases.install()


def old_spelling():
    from verl.experimental.fully_async_policy.agent_loop import FullyAsyncAgentLoopManager
    from verl.experimental.fully_async_policy.fully_async_main import (
        create_resource_pool_manager,
        create_role_worker_mapping,
    )
    from verl.experimental.fully_async_policy.ray_trainer import FullyAsyncRayPPOTrainer
    from verl.workers.rollout.utils import get_free_port

    return locals()


def new_spelling():
    from verl.experimental.agent_loop import AgentLoopManager
    from verl.experimental.separation.ray_trainer import SeparateRayPPOTrainer
    from verl.experimental.separation.utils import create_resource_pool_manager, create_role_worker_mapping
    from verl.utils.net_utils import get_free_port

    return locals()


def stable_names():
    """These need no aliases, and have one contract on every release."""
    from verl_compat import (
        AgentLoopManager,
        SeparateRayPPOTrainer,
        create_resource_pool_manager,
        create_role_worker_mapping,
        get_free_port,
    )

    return locals()


if __name__ == "__main__":
    print(f"verl {verl_compat.detect().version}")
    for imports in (old_spelling, new_spelling, stable_names):
        found = imports()
        print(f"\n{imports.__name__.replace('_', ' ')}")
        for name, value in found.items():
            print(f"  {name:<29} {value.__module__}.{value.__qualname__}")
