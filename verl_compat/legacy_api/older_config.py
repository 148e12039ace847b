"""The program keeps its config in the older shape. verl's parts get a translation, made as they are called."""

from __future__ import annotations

import copy
import os
import sys
import warnings
from collections import ChainMap
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple, cast

from omegaconf import DictConfig, OmegaConf

from verl_compat.config import Change, build
from verl_compat.config.decisions import ROLLOUT
from verl_compat.config.interpolation import referent, resolve
from verl_compat.config.translation import schema_for
from verl_compat.config.tree import Flat, flatten, lineage, nest
from verl_compat.config.typos import is_typo
from verl_compat.errors import ConfigError, VerlCompatWarning
from verl_compat.installed import source
from verl_compat.installed.detection import detect

#: The program, or an adapter, does what these say. The installed verl is not asked to.
_OURS = (
    "hydra",
    "data.sampler",
    "algorithm.filter_groups",
    "trainer.use_legacy_worker_impl",
    "reward_model.launch_reward_fn_async",
    "reward_model.use_reward_loop",
    "reward_model.overlong_buffer",
    "reward_manager",
    f"{ROLLOUT}.mode",
)
_OURS_IF_SYNC = ("data.truncation", f"{ROLLOUT}.ignore_eos")
_OURS_IF_TRAINER_SCORES = ("reward_model.reward_manager", "reward_model.reward_kwargs")
#: What `taken_over` reads.
SWITCHES = (f"{ROLLOUT}.mode", "reward_model.use_reward_loop")

#: OmegaConf's flag on a config that is a translation.
_TRANSLATED = "verl_compat_translated"
_PORT = "Turn it off, or port the trainer to verl_compat.run."
#: Switches whose feature the adapters lack: the key, the releases' trait that makes it so, and the next step.
_NOT_ADAPTED = (
    ("reward_model.enable", "scores_in_trainer", f"A reward model is a server now, and not a worker. {_PORT}"),
    (f"{ROLLOUT}.skip_rollout", "can_be_adapted", _PORT),
    ("transfer_queue.enable", "can_be_adapted", _PORT),
    ("algorithm.rollout_is_threshold", "tokenizes_rows", _PORT),
    ("algorithm.rollout_correction.bypass_mode", "tokenizes_rows", _PORT),
    (f"{ROLLOUT}.agent.agent_loop_manager_class", "can_be_adapted", f"It extends the older manager. {_PORT}"),
)


class _Translated(NamedTuple):
    config: DictConfig
    changes: list[Change]


class _Snapshot:
    """A config's values, as a key of the cache."""

    def __init__(self, values: Flat) -> None:
        self.values = values

    def __hash__(self) -> int:
        return len(self.values)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Snapshot) and self.values == other.values


def is_whole(config: object) -> bool:
    return isinstance(config, DictConfig) and all(name in config for name in ("actor_rollout_ref", "trainer"))


def is_older(config: object) -> bool:
    """Whether it is the program's whole config or a section of it, and not a translation."""
    if not isinstance(config, DictConfig):
        return False
    root = config._get_root()
    return is_whole(root) and not root._get_flag(_TRANSLATED)


def whole(part: DictConfig) -> DictConfig:
    """The config that `part` is a section of. A program may have changed a copy of the section, and that counts."""
    if not is_older(part):
        raise ConfigError(
            "Expected the job's config or one of its sections, such as config.actor_rollout_ref. "
            "A section that was built by itself cannot be translated: use copy.deepcopy of the job's own."
        )
    root, key = cast(DictConfig, part._get_root()), part._get_full_key(None)
    if key and OmegaConf.select(root, key) is not part:
        root = copy.deepcopy(root)
        OmegaConf.set_readonly(root, False)
        OmegaConf.update(root, key, OmegaConf.to_container(part), merge=False, force_add=True)
    return root


def translated(part: DictConfig) -> DictConfig:
    """The installed verl's form of the config or of one of its sections. It is shared: copy it to change it."""
    config = _translate(_Snapshot(flatten(whole(part))), source.current()).config
    key = part._get_full_key(None)
    return OmegaConf.select(config, key, default=part) if key else config


def is_sync(config: DictConfig, written_for: source.Source | None = None) -> bool:
    return (written_for or source.current()).tokenizes_rows and OmegaConf.select(config, f"{ROLLOUT}.mode") == "sync"


def loops_score(config: DictConfig, written_for: source.Source | None = None) -> bool:
    """Whether agent loops scored each response, so that the trainer's `reward_fn` only read the scores."""
    if (written_for or source.current()).release == "0.6.0":
        return False  # They did, but with the trainer's own kind of manager, which only the trainer has now.
    return not is_sync(config, written_for) and OmegaConf.select(config, "reward_model.use_reward_loop") is not False


def taken_over(config: DictConfig, written_for: source.Source) -> set[str]:
    """The keys and sections that the older trainer acts on, so that the installed verl need not."""
    ours = {*_OURS, *(_OURS_IF_SYNC if is_sync(config, written_for) else ())}
    if written_for.scores_in_trainer and not loops_score(config, written_for):
        ours.update(_OURS_IF_TRAINER_SCORES)
    return ours


def check_at_start(config: DictConfig) -> None:
    """Refuses before Ray starts, and tells what will mean something else."""
    changes = _translate(_Snapshot(flatten(config)), source.current()).changes
    notes = [f"{'dropped: ' * change.lost}{change}" for change in changes if change.lost or change.kind == "meaning"]
    asked, read = (
        OmegaConf.select(config, f"reward_model.{section}.enable")
        for section in ("overlong_buffer", "reward_kwargs.overlong_buffer_cfg")
    )
    if asked and not read and loops_score(config):
        notes.append(
            f"reward_model.overlong_buffer has no effect, as on verl {source.current().release}: the agent loops "
            "score the responses, and read reward_model.reward_kwargs.overlong_buffer_cfg."
        )
    for note in notes:
        print(f"verl-compat: {note}", file=sys.stderr)


@lru_cache(maxsize=4)
def _translate(snapshot: _Snapshot, written_for: source.Source) -> _Translated:
    values = snapshot.values
    older = OmegaConf.create(nest(values))
    _refuse_switches(older, written_for)
    ours = taken_over(older, written_for)
    schema = schema_for(values, written_for.release, None)
    chosen = {
        key: _resolved(older, key) if any(f"${{{name}" in str(value) for name in ours - {"hydra"}) else value
        for key, value in values.items()
        if ours.isdisjoint(lineage(key)) and not _is_default(key, values, schema.defaults)
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", VerlCompatWarning)
        name = "ppo_megatron_trainer" if schema.backend == "megatron" else None
        result = build(nest(chosen), source=written_for.release, strict=False, pin_defaults=True, config_name=name)
    is_profiled = OmegaConf.select(older, "global_profiler.steps") is not None
    changes = [change for change in result.changes if _matters(change, is_profiled)]
    if (problems := [change.message for change in changes if change.lost]) and not os.environ.get(source.ALLOW_LOSS):
        advice = (
            f"The job would not mean the same on verl {detect().version}. Change these settings, or pass --allow-loss."
        )
        # A kept job's server gets its settings through the same translation.
        is_served = any(change.lost and change.key.startswith(ROLLOUT) for change in changes)
        text = "\n".join([*problems, advice])
        raise ConfigError(text if is_served else source.or_keep(text))
    if written_for.scores_in_trainer:
        # Each agent loop worker had a scorer of its own.
        result.config.reward.num_workers = result.config.actor_rollout_ref.rollout.agent.num_workers
    result.config._set_flag(_TRANSLATED, True)
    return _Translated(result.config, changes)


def _resolved(config: DictConfig, key: str) -> object:
    """For a reference to a key that the translation will not have."""
    value = OmegaConf.select(config, key)
    return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value


def _is_default(key: str, values: Flat, defaults: Mapping[str, object]) -> bool:
    """What only repeats the older default is left to `pin_defaults`, which knows the ones that must not be kept."""
    if key not in defaults:
        # Resolving turns a section that refers to another into a copy of it.
        section = next((name for name in lineage(key) if name in defaults), "")
        shared = referent(defaults[section], section) if section else None
        there = f"{shared}{key.removeprefix(section)}"
        return there in values and bool(values[there] == values[key])
    default = defaults[key]
    return bool(values[key] == default or values[key] == resolve(key, ChainMap({key: default}, values)))


def _matters(change: Change, is_profiled: bool) -> bool:
    # The program has its own keys, so a key that only looks like one of verl's is no typo.
    return not is_typo(change) and (is_profiled or ".profiler." not in change.key)


def _refuse_switches(config: DictConfig, written_for: source.Source) -> None:
    switches = [(key, advice) for key, trait, advice in _NOT_ADAPTED if getattr(written_for, trait)]
    if is_sync(config):
        agent_loops = (
            f"Set {ROLLOUT}.mode=async, {ROLLOUT}.agent.default_agent_loop=tool_agent and data.return_raw_chat."
        )
        switches.append((f"{ROLLOUT}.multi_turn.enable", f"Only agent loops call tools now. {agent_loops}"))
    if OmegaConf.select(config, "actor_rollout_ref.actor.profiler.tool") == "torch_memory":
        switches.append(("actor_rollout_ref.actor.profiler.tool", "Choose another tool than torch_memory."))
    if OmegaConf.select(config, "actor_rollout_ref.actor.strategy") == "megatron":
        switches.append(("actor_rollout_ref.actor.checkpoint.async_save", "No save would be finished. Turn it off."))
    for key, advice in switches:
        if OmegaConf.select(config, key):
            text = f"A trainer of verl {written_for.release} cannot have {key} on verl {detect().version}. {advice}"
            raise ConfigError(source.or_keep(text) if OmegaConf.select(config, f"{ROLLOUT}.name") == "vllm" else text)
