"""The kept verl's rollout config, as the installed verl's server takes it."""

from __future__ import annotations

import dataclasses
import typing
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from verl_compat.config.translation import run_translation, schema_for
from verl_compat.config.tree import flatten, nest
from verl_compat.installed.detection import detect
from verl_compat.kept_verl import fit, installed_verl

if TYPE_CHECKING:
    from verl.workers.config import RolloutConfig

#: What a server did on the releases that have no key for it.
_IMPLIED = {"seed": 0, "logprobs_mode": "raw_logprobs"}
#: The kept verl reads these, and the server does not.
_NOT_FOR_SERVERS = ("agent", "multi_turn", "trace", "skip")


def for_installed(config: RolloutConfig, vllm_options: Mapping[str, object] | None = None) -> RolloutConfig:
    """`vllm_options` are arguments of `vllm.LLM`, which take the place of the config's."""
    own = {key: value for key, value in dataclasses.asdict(config).items() if key not in _NOT_FOR_SERVERS}
    # A project may have registered its replica under another name.
    own |= {"name": "vllm", "mode": "async"}
    values = flatten({"actor_rollout_ref": {"rollout": own}})
    state = run_translation(values, detect().release, schema_for(values, fit.serving_verl().release, None))
    tree: Any = nest(state.values)
    settings = {**_IMPLIED, **tree["actor_rollout_ref"]["rollout"]}
    kind = installed_verl.load("verl.workers.config:RolloutConfig")
    if vllm_options is not None:
        keys = {field.name for field in dataclasses.fields(kind)}
        settings |= {key: value for key, value in vllm_options.items() if key in keys}
        settings["engine_kwargs"] = {"vllm": {key: value for key, value in vllm_options.items() if key not in keys}}
    # The older vLLM always split a long prompt. The newer one would refuse to start.
    if settings["max_num_batched_tokens"] < (settings["max_model_len"] or 0):
        settings["enable_chunked_prefill"] = True
    return _filled(kind, settings)


def _filled(kind: Any, settings: Mapping[str, object]) -> Any:
    """The dataclass, with the settings that it declares. The others are a fork's own, or for the kept verl."""
    arguments = {}
    for key, hint in typing.get_type_hints(kind).items():
        if key in settings and not key.startswith("_"):
            inner = [each for each in (hint, *typing.get_args(hint)) if dataclasses.is_dataclass(each)]
            value = settings[key]
            arguments[key] = _filled(inner[0], value) if inner and isinstance(value, Mapping) else value
    return kind(**arguments)
