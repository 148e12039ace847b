"""Refuses the settings of a tool loop that would fail at the first row, or mean something else on another release."""

from __future__ import annotations

import os
from importlib import import_module

from omegaconf import DictConfig, OmegaConf

from verl_compat.agent_loop import tool_calls
from verl_compat.catalog.maths import KEY, SOURCE_KEY, SOURCE_VARIABLE
from verl_compat.config.decisions import AGENT_LOOP, ROLLOUT, TOOL_FILES
from verl_compat.errors import ConfigError
from verl_compat.installed.choices import followed_release, uses_servers
from verl_compat.installed.detection import detect
from verl_compat.installed.source import ALLOW_LOSS, SOURCE

_TURNS = f"{ROLLOUT}.multi_turn"
#: With one of these, the workers run code that may register a parser, and that we do not load here.
_OWN_CODE = (
    f"{_TURNS}.function_tool_path",
    f"{ROLLOUT}.agent.agent_loop_config_path",
    f"{ROLLOUT}.agent.agent_loop_manager_class",
    "actor_rollout_ref.model.external_lib",
    "ray_kwargs.ray_init.runtime_env.worker_process_setup_hook",
    "ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES",
)


def check(config: DictConfig) -> None:
    """For a config whose maths are settled."""
    turns = OmegaConf.select(config, _TURNS) or {}
    has_tools = any(map(turns.get, TOOL_FILES)) or OmegaConf.select(config, AGENT_LOOP) == tool_calls.LOOP
    if not (has_tools and uses_servers(config)):
        return
    _check_side(config, turns.get("tool_response_truncate_side"))
    if not tool_calls.schemas_of(config) and not any(OmegaConf.select(config, key) for key in _OWN_CODE):
        _check_format(turns.get("format"), turns.get("tool_config_path"))


def _check_side(config: DictConfig, side: object) -> None:
    key = f"{_TURNS}.tool_response_truncate_side"
    if side not in ("left", "right", "middle"):
        raise ConfigError(f"{key} is {side!r}, which verl would take for middle. Choose left, right or middle.")
    # With a source, the value has been converted.
    has_source = OmegaConf.select(config, SOURCE_KEY) or any(map(os.environ.get, (SOURCE_VARIABLE, SOURCE, ALLOW_LOSS)))
    if side != "middle" and not has_source and followed_release(config) != detect().release:
        raise ConfigError(
            f"{key}={side} names the side that is kept up to verl 0.7.1, and the side that is cut off from 0.8.0. "
            f"Set it through verl_compat.config.build with the source that you mean, or set +{KEY}=installed."
        )


def _check_format(name: object, tool_file: str | None) -> None:
    if name == "hermes":
        return
    from verl.experimental.agent_loop.tool_parser import ToolParser

    try:
        if name not in ToolParser._registry and tool_file:
            for entry in OmegaConf.select(OmegaConf.load(tool_file), "tools") or ():
                import_module(entry.class_name.rpartition(".")[0])
    except (ImportError, OSError):
        # Only the workers may have these.
        return
    if name not in ToolParser._registry:
        raise ConfigError(
            f"{_TURNS}.format is {name!r}, and verl {detect().version} has only {', '.join(ToolParser._registry)}. "
            "Choose one of those, or register your parser in a module that VERL_USE_EXTERNAL_MODULES names."
        )
