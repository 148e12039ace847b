"""Features that a later release drops in silence, although it takes their keys."""

import json
from importlib import metadata

import pytest

from verl_compat import ConfigError
from verl_compat.config import build, refuse_losses, translate_overrides

pytestmark = pytest.mark.usefixtures("quiet")
ROLLOUT = "actor_rollout_ref.rollout"
TOOLS = [f"{ROLLOUT}.name=sglang", f"{ROLLOUT}.multi_turn.enable=True", f"{ROLLOUT}.multi_turn.tool_config_path=t.yml"]


def losses(overrides, **options):
    return [change.key for change in translate_overrides(overrides, **options).changes if change.lost]


def test_tools_of_the_synchronous_rollout_get_the_tool_agent():
    chosen = f"{ROLLOUT}.agent.default_agent_loop=tool_agent"
    assert set(translate_overrides(TOOLS, source="0.6.1", target="0.8.0").overrides) == {*TOOLS, chosen}
    assert translate_overrides(TOOLS, source="0.6.0", target="0.6.1").overrides == TOOLS
    assert losses(TOOLS, target="0.8.0") == [f"{ROLLOUT}.multi_turn.enable"]
    assert losses([*TOOLS, chosen], target="0.8.0") == []


def test_the_overlong_penalty_goes_where_the_reward_loop_reads_it():
    given = ["+reward_model.overlong_buffer.enable=True", "+reward_model.overlong_buffer.len=8"]
    assert set(translate_overrides(given, target="0.8.0").overrides) == {
        "+reward.reward_kwargs.overlong_buffer_cfg.enable=True",
        "+reward.reward_kwargs.overlong_buffer_cfg.len=8",
        "+reward.reward_kwargs.max_resp_len='${data.max_response_length}'",
    }


@pytest.mark.parametrize(
    ("side", "filters", "target", "is_lost"),
    [
        ("middle", False, "0.6.1", False),
        ("middle", False, "0.7.0", True),
        ("middle", True, "0.7.0", False),
        ("left", False, "0.7.1", True),
        ("left", False, "0.8.0", False),
        ("error", False, "0.8.0", True),
    ],
)
def test_truncation_is_lost_where_an_overlong_prompt_fares_otherwise(side, filters, target, is_lost):
    given = [f"data.truncation={side}", f"data.filter_overlong_prompts={filters}"]
    assert losses(given, target=target) == ["data.truncation"] * is_lost


@pytest.mark.verl
def test_a_model_that_transformers_4_would_misread_is_refused(tmp_path):
    saved = {"model_type": "llama", "rope_parameters": {"rope_theta": 5e5, "rope_type": "default"}}
    (tmp_path / "config.json").write_text(json.dumps(saved))
    config = build(None, [f"actor_rollout_ref.model.path={tmp_path}", "algorithm.adv_estimator=grpo"]).config
    config.actor_rollout_ref.model.use_remove_padding = True
    if metadata.version("transformers").startswith("4."):
        with pytest.raises(ConfigError, match="ignores its rope_parameters"):
            refuse_losses(config)
        (tmp_path / "config.json").write_text(json.dumps({**saved, "rope_theta": 5e5}))
    assert refuse_losses(config) is None
