"""A tool loop's settings are refused as the config is settled, however they got into it."""

import pytest
from omegaconf import OmegaConf

from verl_compat.config import build
from verl_compat.errors import ConfigError
from verl_compat.job_config.settling import checked_copy

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.6.1", "0.9.1")]

ROLLOUT = "actor_rollout_ref.rollout"
SIDE, FORMAT = f"{ROLLOUT}.multi_turn.tool_response_truncate_side", f"{ROLLOUT}.multi_turn.format"
JOB = {f"{ROLLOUT}.name": "vllm", f"{ROLLOUT}.mode": "async", f"{ROLLOUT}.agent.default_agent_loop": "tool_agent"}


def settle(changes):
    config = build(JOB).config
    for key, value in changes.items():
        OmegaConf.update(config, key, value, force_add=True)
    return checked_copy(config)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        (SIDE, "left", "the source that you mean"),
        (SIDE, "centre", "take for middle"),
        (FORMAT, "hermez", "only hermes"),
    ],
)
def test_what_would_differ_or_fail_later_is_refused(key, value, message):
    with pytest.raises(ConfigError, match=message):
        settle({key: value})
    settle({key: value, f"{ROLLOUT}.agent.default_agent_loop": "single_turn_agent"})


def test_a_side_is_taken_when_its_meaning_is_known():
    settle({SIDE: "left", "verl_compat.like": "installed"})
    checked_copy(build({**JOB, SIDE: "left"}, source="0.7.1", pin_defaults=False).config)


def test_a_tools_module_may_register_the_format(tmp_path, monkeypatch):
    from verl.experimental.agent_loop.tool_parser import ToolParser

    monkeypatch.setattr(ToolParser, "_registry", dict(ToolParser._registry))
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_format.py").write_text(f"from {ToolParser.__module__} import *\nToolParser.register('own')(str)")
    (tmp_path / "tools.yaml").write_text("tools: [{class_name: own_format.Tool}]")
    settle({FORMAT: "own", f"{ROLLOUT}.multi_turn.tool_config_path": str(tmp_path / "tools.yaml")})
    settle({FORMAT: "other", f"{ROLLOUT}.multi_turn.tool_config_path": "/only/on/the/workers.yaml"})
