"""Settings that a release accepts and ignores."""

import json
from importlib import metadata

import pytest

import verl_compat
from verl_compat import ConfigError, has
from verl_compat.config import build, refuse_losses, translate_overrides

pytestmark = pytest.mark.usefixtures("quiet")
ROLLOUT = "actor_rollout_ref.rollout"
TOOLS = [f"{ROLLOUT}.name=sglang", f"{ROLLOUT}.multi_turn.enable=True", f"{ROLLOUT}.multi_turn.tool_config_path=t.yml"]
LOOP = f"{ROLLOUT}.agent.default_agent_loop"
PENALTY = "+reward_model.overlong_buffer={enable:True,len:4,penalty_factor:1.0}"


def losses(overrides, **options):
    return [change.key for change in translate_overrides(overrides, strict=False, **options).changes if change.lost]


def test_tools_of_the_synchronous_rollout_get_the_tool_agent():
    chosen = f"{ROLLOUT}.agent.default_agent_loop=tool_agent"
    assert set(translate_overrides(TOOLS, source="0.6.1", target="0.8.0").overrides) == {*TOOLS, chosen}
    assert translate_overrides(TOOLS, source="0.6.0", target="0.6.1").overrides == TOOLS
    assert set(translate_overrides(TOOLS, target="0.8.0").overrides) == {*TOOLS, chosen}
    assert translate_overrides([*TOOLS, chosen], target="0.8.0").changes == []
    mine = [*TOOLS, f"{ROLLOUT}.agent.default_agent_loop=mine"]
    assert translate_overrides(mine, target="0.8.0").overrides == mine


def test_tools_with_vllm_need_its_servers():
    given = [f"{ROLLOUT}.name=vllm", *TOOLS[1:]]
    added = set(translate_overrides(given, target="0.6.1").overrides) - set(given)
    assert added == {f"{ROLLOUT}.mode=async", "data.return_raw_chat=True", f"{LOOP}=tool_agent"}
    assert losses([*given, f"{ROLLOUT}.mode=sync"], target="0.6.1") == [f"{ROLLOUT}.multi_turn.enable"]


@pytest.mark.verl
def test_a_config_whose_tools_no_row_would_call_is_refused(tmp_path):
    from pyarrow import parquet, table

    config = build(None, [*TOOLS, f"{ROLLOUT}.mode=async", f"data.train_files={tmp_path}/rows.parquet"]).config
    refuse_losses(config)
    config.actor_rollout_ref.rollout.agent.default_agent_loop = "single_turn_agent"
    with pytest.raises(ConfigError, match="calls no tools"):  # The file cannot be read yet.
        refuse_losses(config)
    parquet.write_table(table({"prompt": ["a"]}), tmp_path / "rows.parquet")
    with pytest.raises(ConfigError, match="default_agent_loop=tool_agent"):
        refuse_losses(config)
    parquet.write_table(table({"agent_name": ["tool_agent"]}), tmp_path / "rows.parquet")
    refuse_losses(config)


@pytest.mark.verl
@pytest.mark.sampled("0.6.0", "0.7.0", "0.9.1")
def test_verl_dapo_manager_gets_the_overlong_penalty():
    config = build(
        None, ["reward_model.reward_manager=dapo", PENALTY, "data.max_response_length=9"], strict=True
    ).config
    refuse_losses(config)
    options = config.get("reward", config.reward_model).reward_kwargs
    if has("reward_loop"):
        manager = verl_compat.get_reward_manager_cls("dapo")(config, tokenizer=None, compute_score=None)
    else:
        from verl.trainer.ppo.reward import load_reward_manager

        manager = load_reward_manager(config, None, 0, **options)
    assert manager.max_resp_len == 9
    assert manager.overlong_buffer_cfg == {"enable": True, "len": 4, "penalty_factor": 1.0, "log": False}


@pytest.mark.parametrize("target", ["0.6.1", "0.9.1"])
def test_the_overlong_penalty_is_lost_with_another_manager(target):
    assert losses(["reward_model.reward_manager=naive", PENALTY], target=target) == [
        "reward_model.overlong_buffer.enable"
    ]
    assert losses(["reward_model.reward_manager=mine", PENALTY], target=target) == []


@pytest.mark.verl
def test_fsdp_gets_the_lora_that_megatrons_keys_ask_for():
    lora = "actor_rollout_ref.model.lora"
    config = build(None, [f"{lora}.rank=8", f"{lora}.target_modules=[linear_proj]"], strict=True).config
    model = config.actor_rollout_ref.model
    assert (model.lora_rank, model.lora_alpha, model.target_modules) == (8, 32, ["o_proj"])
    refuse_losses(config)
    with pytest.raises(ConfigError, match="Only Megatron reads"):
        build(None, [f"{lora}.rank=8", f"{lora}.dropout=0.1"], strict=True)


@pytest.mark.parametrize(
    ("mode", "target", "is_reported"), [("sync", "0.6.1", False), ("async", "0.9.0", True), ("async", "0.9.1", False)]
)
def test_chunked_prefill_that_stays_on_is_reported(mode, target, is_reported):
    given = [f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.mode={mode}", f"{ROLLOUT}.enable_chunked_prefill=False"]
    assert [change.kind for change in translate_overrides(given, target=target).changes] == ["inert"] * is_reported


def test_keys_that_nothing_reads_are_lost():
    for override in (f"{ROLLOUT}.multi_turn.num_repeat_rollouts=2", "actor_rollout_ref.actor.load_weight=False"):
        assert losses([override], target="0.8.0", config_name="ppo_megatron_trainer") == [override.partition("=")[0]]


@pytest.mark.verl
def test_truncation_is_not_dropped_in_a_job_of_ours():
    result = build(None, [f"{ROLLOUT}.mode=async", "data.truncation=middle"])
    assert (result.config.data.truncation, result.changes) == ("middle", [])
    refuse_losses(result.config)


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
