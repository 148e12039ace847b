"""Names agent loops, gets them to verl's workers, and builds one there for each row."""

from __future__ import annotations

import copy
import inspect
import pickle
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from verl_compat.agent_loop import in_verl, media, tool_calls, tool_loop
from verl_compat.agent_loop.base import AgentLoop, Trajectory
from verl_compat.agent_loop.output import AgentOutput, to_native
from verl_compat.agent_loop.tools import describe
from verl_compat.cluster import pools, shipping
from verl_compat.errors import ConfigError

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from transformers import PreTrainedTokenizerBase, ProcessorMixin
    from verl.utils.dataset.rl_dataset import RLHFDataset

BRIDGE = "verl_compat.agent_loop.registry.Bridge"
LOOPS: dict[str, type[AgentLoop]] = {}
Loop = TypeVar("Loop", bound=type[AgentLoop])


def register_agent_loop(name: str) -> Callable[[Loop], Loop]:
    """Run the decorated class for the rows whose `agent_name` is `name`. As in verl, the last of a name wins."""
    if not isinstance(name, str) or not name:
        raise TypeError('register_agent_loop needs a name: @register_agent_loop("mine").')

    def register(loop: Loop) -> Loop:
        if not (isinstance(loop, type) and issubclass(loop, AgentLoop)):
            raise TypeError(f"{loop!r} must be a subclass of verl_compat.AgentLoop.")
        if not inspect.iscoroutinefunction(inspect.unwrap(loop.run)) or inspect.isabstract(loop):
            raise TypeError(f"{loop.__name__} needs `async def run(self, sampling_params, **row)`.")
        try:
            inspect.signature(loop).bind()
        except TypeError:
            raise TypeError(f"{loop.__name__} is built without arguments. Do the work in setup(self).") from None
        LOOPS[name] = loop
        # So a module named in VERL_USE_EXTERNAL_MODULES serves verl's own entry points as well.
        in_verl.register_if_loaded(name, {"_target_": BRIDGE, "name": name})
        return loop

    return register


def with_agent_loops(config: DictConfig, tools: Sequence[Callable[..., object]] = ()) -> DictConfig:
    """A copy of `config` under which verl's workers know the loops registered in this process so far, and `tools`.

    `Rollout` and `run` call it themselves. It connects to Ray, if there are any loops, to reach every node.
    """
    from omegaconf import OmegaConf

    config = copy.deepcopy(tool_loop.choose(config, tools))
    loops: dict[str, Callable[[], AgentLoop]] = dict(LOOPS)
    if tools:
        if tool_calls.LOOP in LOOPS:
            raise ConfigError(f"tools= runs the loop {tool_calls.LOOP}, and you have registered one. Rename yours.")
        loops[tool_calls.LOOP] = partial(tool_loop.ToolLoop, describe(tools))
    if not loops:
        return config
    agent = config.actor_rollout_ref.rollout.agent
    entries = _listed_in(agent.agent_loop_config_path, loops)
    pools.connect(config)
    send = partial(shipping.pickled, whole=shipping.modules_only_here())
    files = {f"{index}.pickle": send(loop, *tools) for index, loop in enumerate(loops.values())}
    folder = shipping.new_folder()
    for name, file in zip(loops, files, strict=True):
        entries.append({"name": name, "_target_": BRIDGE, "pickled": f"{folder}/{file}"})
    shipping.write_on_every_node(folder, {**files, "loops.yaml": OmegaConf.to_yaml(entries).encode()})
    agent.agent_loop_config_path = f"{folder}/loops.yaml"
    return config


def _listed_in(path: str | None, ours: Collection[str]) -> list[dict[str, str]]:
    """The entries of the user's own list of loops. verl reads only one such file."""
    from omegaconf import OmegaConf

    if not path:
        return []
    if not Path(path).is_file():
        raise ConfigError(f"actor_rollout_ref.rollout.agent.agent_loop_config_path names {path}, which is not here.")
    listed: Any = OmegaConf.to_container(OmegaConf.load(path))
    if not isinstance(listed, list) or not all(isinstance(entry, dict) and "name" in entry for entry in listed):
        raise ConfigError(f"{path} must hold a list of agent loops, each with a name and a _target_.")
    for entry in listed:
        if entry["name"] in ours and entry.get("_target_") != BRIDGE:
            raise ConfigError(f"The agent loop {entry['name']} is both in {path} and registered. Rename one.")
    return [entry for entry in listed if entry["name"] not in ours]


class Bridge:
    """What verl's workers build for each row, in place of a subclass of their own changing base class."""

    def __init__(
        self,
        *,
        name: str,
        trainer_config: Any,
        server_manager: object,
        tokenizer: PreTrainedTokenizerBase,
        processor: ProcessorMixin | None,
        pickled: str | None = None,
        dataset_cls: type[RLHFDataset] | None = None,
        **_: object,
    ) -> None:
        self.loop = (LOOPS[name] if pickled is None else _load(pickled))()
        self.loop.config = trainer_config.config
        self.loop.tokenizer, self.loop.processor = tokenizer, processor
        self.loop._trajectory, self.loop._dataset_class = Trajectory(server_manager), dataset_cls

    async def run(self, sampling_params: dict[str, object], **row: object) -> object:
        loop = self.loop
        if inspect.isawaitable(setting_up := loop.setup()):
            await setting_up
        # Up to 0.7.1 all the rows of a batch share one dict.
        output = await loop.run(dict(sampling_params), **row)
        if not isinstance(output, AgentOutput):
            raise TypeError(f"{type(loop).__name__}.run returned {type(output).__name__}, not an AgentOutput.")
        # The v1 trainer fails on a row with no weight version, as when a loop never generated.
        versions = {f"{end}_global_steps": row["global_steps"] for end in ("min", "max") if "global_steps" in row}
        output = replace(
            output,
            metrics={**loop._trajectory.metrics, **dict(output.metrics)},
            extra_fields={**versions, **loop._trajectory.extra_fields, **output.extra_fields},
            multi_modal_data=media.for_training(output.multi_modal_data, output.prompt_ids, loop.processor),
        )
        rollout = loop.config.actor_rollout_ref.rollout
        return to_native(output, rollout.prompt_length, rollout.response_length, loop.tokenizer.pad_token_id)


@cache
def _load(path: str) -> Callable[[], AgentLoop]:
    return pickle.loads(Path(path).read_bytes())
