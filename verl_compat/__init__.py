"""One program, written once, runs on every verl release and means the same on each.

Importing this package loads no verl, torch or Ray, and patches nothing. Each name loads when it is first used.
"""

from typing import TYPE_CHECKING

from verl_compat.catalog import stable_names as _table
from verl_compat.errors import (
    AlgorithmError as AlgorithmError,
    ConfigError as ConfigError,
    UnavailableError as UnavailableError,
    VerlCompatError as VerlCompatError,
    VerlCompatWarning as VerlCompatWarning,
    WeightSyncError as WeightSyncError,
)
from verl_compat.installed.detection import detect as detect

__version__ = "0.2.0"

if TYPE_CHECKING:
    from verl.experimental.agent_loop.agent_loop import (
        AgentLoopManager as AgentLoopManager,
        get_trajectory_info as get_trajectory_info,
    )
    from verl.experimental.reward_loop.reward_loop import (
        migrate_legacy_reward_impl as migrate_legacy_reward_impl,
    )
    from verl.experimental.reward_loop.reward_manager.registry import (
        get_reward_manager_cls as get_reward_manager_cls,
    )
    from verl.experimental.separation.ray_trainer import SeparateRayPPOTrainer as SeparateRayPPOTrainer
    from verl.protocol import DataProto as DataProto
    from verl.single_controller.ray.base import ResourcePoolManager as ResourcePoolManager
    from verl.tools.tool_registry import initialize_tools_from_config as initialize_tools_from_config
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer as RayPPOTrainer
    from verl.trainer.ppo.utils import (
        Role as Role,
        create_rl_dataset as create_rl_dataset,
        create_rl_sampler as create_rl_sampler,
    )
    from verl.utils.net_utils import is_valid_ipv6_address as is_valid_ipv6_address
    from verl.utils.reward_score.math_reward import (
        last_boxed_only_string as last_boxed_only_string,
        remove_boxed as remove_boxed,
    )
    from verl.utils.tokenizer.chat_template import (
        apply_chat_template as apply_chat_template,
        initialize_system_prompt as initialize_system_prompt,
    )
    from verl.utils.ulysses import FSDPUlyssesShardingManager as FSDPUlyssesShardingManager
    from verl.workers.engine.fsdp.utils import (
        create_device_mesh as create_device_mesh,
        get_sharding_strategy as get_sharding_strategy,
    )
    from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient as FullyAsyncLLMServerClient
    from verl.workers.rollout.utils import update_prometheus_config as update_prometheus_config
    from verl.workers.utils.losses import ppo_loss as ppo_loss
    from verl.workers.utils.padding import (
        left_right_2_no_padding as left_right_2_no_padding,
        no_padding_2_padding as no_padding_2_padding,
    )

    from verl_compat.agent_loop import (
        AgentLoop as AgentLoop,
        AgentOutput as AgentOutput,
        register_agent_loop as register_agent_loop,
        tool as tool,
    )
    from verl_compat.algorithms import (
        register_advantage as register_advantage,
        register_policy_loss as register_policy_loss,
    )
    from verl_compat.cluster.ports import get_free_port as get_free_port, get_held_port as get_held_port
    from verl_compat.exporting import export as export
    from verl_compat.installed.lookup import has as has, require as require
    from verl_compat.rollout import Rollout as Rollout, init_agent_loop_manager as init_agent_loop_manager
    from verl_compat.rollout.old_manager import FullyAsyncAgentLoopManager as FullyAsyncAgentLoopManager
    from verl_compat.trainer import Trainer as Trainer, register_trainer as register_trainer, run as run
    from verl_compat.trainer.evaluation import evaluate as evaluate
    from verl_compat.trainer.loops.old_trainer import FullyAsyncRayPPOTrainer as FullyAsyncRayPPOTrainer
    from verl_compat.trainer.loops.task_runner import TaskRunner as TaskRunner
    from verl_compat.trainer.supervised import sft as sft
    from verl_compat.workers import Workers as Workers
    from verl_compat.workers.roles import (
        create_resource_pool_manager as create_resource_pool_manager,
        create_role_worker_mapping as create_role_worker_mapping,
        need_reference_policy as need_reference_policy,
        need_reward_model as need_reward_model,
    )
else:
    # Hidden from type checkers, which would otherwise let a misspelt name pass.
    def __getattr__(name: str) -> object:
        from importlib import import_module

        if name in _table.OWN_NAMES:
            return getattr(import_module(_table.OWN_NAMES[name]), name)
        if name in _table.STABLE_NAMES:
            from verl_compat.installed.lookup import load_stable

            return load_stable(name)
        if name == "__all__":
            errors = [key for key, value in globals().items() if isinstance(value, type)]
            return ["detect", *errors, *_usable_names()]
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *_usable_names()})

    def _usable_names() -> list[str]:
        # A name that would raise is left out, or inspect.getmembers and `import *` would fail.
        from verl_compat.installed.lookup import has

        return [name for name in (*_table.OWN_NAMES, *_table.STABLE_NAMES) if name in ("has", "require") or has(name)]
