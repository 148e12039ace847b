"""Everything that a program gets in place of verl's own under `aliases.install(source=...)`, with the reason.

verl's code is not changed, and goes on seeing verl's own objects: see `view.py`. The one patch is of Hydra,
which then finds the older release's YAML files (`HYDRA`).
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from verl_compat.catalog.releases import read_ranges
from verl_compat.catalog.stored import api
from verl_compat.installed.source import ADAPTED, REWARD_IN_TRAINER, TOKENIZED_ROWS

ADAPTERS = "verl_compat.legacy_api"
HYDRA = f"{ADAPTERS}.config_files:compose_older_config"


class Contract(NamedTuple):
    #: Where the older release defines it.
    path: str
    #: Our module, under `ADAPTERS`, that has an object of the same name.
    adapter: str
    #: The releases that a program may be written for.
    sources: str
    reason: str

    @property
    def name(self) -> str:
        return self.path.partition(":")[2]

    @property
    def place(self) -> str:
        return f"{ADAPTERS}.{self.adapter}:{self.name}"


def _each(modules: str, names: str, adapter: str, sources: str, reason: str) -> Iterator[Contract]:
    for module in modules.split():
        yield from (Contract(f"verl.{module}:{name}", adapter, sources, reason) for name in names.split())


LEGACY_WORKERS = "workers.fsdp_workers workers.megatron_workers"
LEGACY_MODULES = tuple(f"verl.{module}" for module in LEGACY_WORKERS.split())
_OLD_CONFIG = "It is given the older config, and verl's own needs the translation."
_OPTIONAL = "Trainers import it, and use it only with a setting that we refuse. Using it raises."

CONTRACTS = (
    # Workers.
    *_each(
        LEGACY_WORKERS,
        "ActorRolloutRefWorker AsyncActorRolloutRefWorker CriticWorker",
        "workers",
        ADAPTED,
        "The legacy workers are gone. These are the engine workers.",
    ),
    *_each(
        "single_controller.ray.base",
        "RayWorkerGroup create_colocated_worker_cls",
        "groups",
        ADAPTED,
        "The workers need the translated config, and their groups must take and return a padded DataProto.",
    ),
    # Rollout.
    *_each(
        "experimental.agent_loop.agent_loop",
        "AgentLoopManager",
        "rollout",
        ADAPTED,
        "It started the servers, and up to 0.7.0 it synced the weights before each batch.",
    ),
    *_each(
        "checkpoint_engine.base",
        "CheckpointEngineManager",
        "rollout",
        "0.7.1-0.7.1",
        "It must agree with that manager on whether the servers sleep, and 0.9.0 renames `trainer`.",
    ),
    *_each("experimental.agent_loop.agent_loop", "AgentLoopBase", "agent_loop", "0.6.0-0.6.1", "It called init_class."),
    *_each(
        "experimental.agent_loop.agent_loop",
        "AsyncLLMServerManager",
        "agent_loop",
        ADAPTED,
        "The client took the older config, and up to 0.7.0 the servers' handles.",
    ),
    # Reward.
    *_each(
        "trainer.ppo.reward",
        "compute_reward compute_reward_async load_reward_manager",
        "reward",
        REWARD_IN_TRAINER,
        "The trainer scored whole batches, with a manager from verl.workers.reward_manager.",
    ),
    # Data.
    *_each("utils.dataset.rl_dataset", "RLHFDataset", "data", TOKENIZED_ROWS, "Its rows had token ids."),
    *_each("trainer.main_ppo", "create_rl_dataset create_rl_sampler", "data", ADAPTED, "They build those classes."),
    *_each(
        "experimental.dataset.sampler",
        "AbstractCurriculumSampler AbstractSampler",
        "data",
        ADAPTED,
        "These base classes are gone, and a trainer's own loop is what calls them.",
    ),
    # Trainer.
    *_each(
        "trainer.ppo.ray_trainer",
        "RayPPOTrainer",
        "trainer",
        ADAPTED,
        "It had the older config and workers, and up to 0.7.0 it took reward functions.",
    ),
    *_each("trainer.main_ppo", "run_ppo", "entry", ADAPTED, "It starts that trainer."),
    *_each("trainer.main_ppo", "TaskRunner", "entry", "0.6.1-0.7.1", "It builds that trainer."),
    *_each("trainer.main_ppo", "TaskRunner", "runner_actor", "0.6.0-0.6.0", "The same, as an actor class."),
    *_each(
        "trainer.ppo.utils",
        "need_reference_policy need_reward_model",
        "entry",
        REWARD_IN_TRAINER,
        "They took the role mapping.",
    ),
    # Config.
    *_each("utils.config", "omega_conf_to_dataclass validate_config", "translated", ADAPTED, _OLD_CONFIG),
    *_each("trainer.ppo.reward", "get_custom_reward_fn", "translated", ADAPTED, _OLD_CONFIG),
    *_each("experimental.reward_loop.reward_loop", "RewardLoopManager", "translated", "0.7.1-0.7.1", _OLD_CONFIG),
    *_each(
        "trainer.ppo.rollout_corr_helper",
        "compute_rollout_correction_and_add_to_batch",
        "translated",
        "0.6.1-0.7.1",
        _OLD_CONFIG,
    ),
    # These have no adapter.
    *_each(LEGACY_WORKERS, "RewardModelWorker", "absent", REWARD_IN_TRAINER, _OPTIONAL),
    *_each("workers.roles.critic", "CriticWorker", "absent", TOKENIZED_ROWS, _OPTIONAL),
    *_each("workers.roles.reward_model", "RewardModelWorker", "absent", "0.6.0-0.6.0", _OPTIONAL),
    *_each("utils.rollout_skip", "RolloutSkip", "absent", ADAPTED, _OPTIONAL),
    *_each("trainer.ppo.mismatch_helper", "compute_rollout_importance_weights", "absent", "0.6.0-0.6.0", _OPTIONAL),
    *_each("trainer.ppo.rollout_corr_helper", "apply_rollout_correction", "absent", "0.6.1-0.6.1", _OPTIONAL),
)


@cache
def of_release(source: str) -> Mapping[str, Contract]:
    """By path."""
    return {contract.path: contract for contract in CONTRACTS if source in read_ranges(contract.sources)}


def find(path: str, source: str) -> Contract | None:
    """The contract of what ``path`` gave on ``source``, be it a definition or a re-export."""
    symbol = api(source).find(path)
    return of_release(source).get(symbol.path) if symbol else None


def in_module(module: str, source: str) -> dict[str, Contract]:
    """By name."""
    names = {contract.name for contract in of_release(source).values()} & api(source).modules.names(module).keys()
    return {name: contract for name in names if (contract := find(f"{module}:{name}", source))}


def lie_within(module: str, source: str) -> bool:
    """Whether ``module`` or one of its submodules defines one."""
    return any(path.replace(":", ".").startswith(f"{module}.") for path in of_release(source))
