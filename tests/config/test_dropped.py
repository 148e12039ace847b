"""A dropped setting is an error, and nothing else is."""

import pytest
from omegaconf import OmegaConf

from verl_compat import ConfigError, detect
from verl_compat.catalog import KNOWN_RELEASES, config_keys
from verl_compat.catalog.maths import SOURCE_VARIABLE
from verl_compat.config import build, refuse_losses, translate, translate_overrides
from verl_compat.config.building import rebuild
from verl_compat.config.tree import flatten, nest

A = "actor_rollout_ref"
ACTOR, ROLLOUT = f"{A}.actor", f"{A}.rollout"
MODE = f"{ACTOR}.loss_agg_mode=seq-mean-token-sum-norm"
SIDE = f"{ROLLOUT}.multi_turn.tool_response_truncate_side"
NO_TOOLS = [f"{ROLLOUT}.multi_turn.{name}_path=null" for name in ("tool_config", "function_tool", "interaction_config")]
each_generation = pytest.mark.sampled("0.6.1", "0.7.1", "0.9.1")


@pytest.mark.parametrize("ours", ["+verl_compat.like=0.6.1", "+verl_compat.like=stable", "+verl_compat.source=0.6.1"])
def test_what_the_maths_match_is_not_dropped(ours):
    result = translate_overrides([MODE, ours], source="0.6.1", target="0.9.1")
    assert [change for change in result.changes if change.kind != "default"] == []


def test_the_maths_match_under_the_run_command_unless_they_are_the_installed_ones(monkeypatch):
    monkeypatch.setenv(SOURCE_VARIABLE, "0.6.1")
    assert translate_overrides([MODE], source="0.6.1", target="0.9.1").overrides == [MODE]
    with pytest.raises(ConfigError, match="loss_agg_mode"):
        translate_overrides([MODE, "+verl_compat.like=installed"], source="0.6.1", target="0.9.1")


@pytest.mark.parametrize(
    ("setting", "target", "switch", "off", "on", "others"),
    [
        ("critic.model.tiled_mlp.enabled=true", "0.8.0", "algorithm.adv_estimator", "grpo", "gae", []),
        ("critic.model.tiled_mlp.enabled=true", "0.8.0", "critic.enable", "false", "true", []),
        ("reward_model.max_length=9", "0.9.1", "reward_model.enable", "false", "true", []),
        (f"+{A}.ref.model.path=a", "0.9.1", f"{ACTOR}.use_kl_loss", "false", "true", ["algorithm.use_kl_in_reward=0"]),
        (f"{A}.profiler.discrete=true", "0.9.1", "global_profiler.steps", "null", "[1]", []),
        ("distillation.nnodes=3", "0.7.1", "distillation.enabled", "false", "${oc.env:TEACHER}", []),
        (
            f"{ROLLOUT}.multi_turn.num_repeat_rollouts=2",
            "0.9.1",
            f"{ROLLOUT}.multi_turn.enable",
            "false",
            "true",
            NO_TOOLS,
        ),
    ],
)
def test_nothing_is_reported_about_a_section_that_is_off(setting, target, switch, off, on, others):
    key = setting.lstrip("+").partition("=")[0]
    others = [*others, f"{ROLLOUT}.agent.default_agent_loop=single_turn_agent"]
    changes = translate_overrides([setting, f"{switch}={off}", *others], target=target).changes
    assert key not in [change.key for change in changes]
    # A switch that overrides leave out may be on in the project's YAML.
    for switched in ([f"{switch}={on}"], []):
        with pytest.raises(ConfigError, match=key):
            translate_overrides([setting, *switched, *others], target=target)


def test_reward_functions_count_without_a_reward_model():
    given = [
        "reward_model.enable=false",
        "reward_model.reward_manager=naive",
        "+reward_model.overlong_buffer.enable=true",
    ]
    with pytest.raises(ConfigError, match="overlong_buffer"):
        translate_overrides(given, target="0.9.1")


@pytest.mark.verl
@each_generation
def test_build_knows_the_switches_that_are_left_at_their_default():
    unread = f"{ROLLOUT}.multi_turn.num_repeat_rollouts=2"
    result = build(None, [unread, f"{ACTOR}.strategy=fsdp", f"{ACTOR}.megatron.seed=3", MODE, f"{A}.nccl_timeout=9"])
    assert {change.key for change in result.changes} <= {f"{A}.nccl_timeout"}
    refuse_losses(result.config)
    with pytest.raises(ConfigError, match="num_repeat_rollouts"):
        build(None, [unread, f"{ROLLOUT}.multi_turn.enable=true"])
    result.config.actor_rollout_ref.rollout.multi_turn.enable = True
    with pytest.raises(ConfigError, match="num_repeat_rollouts"):
        refuse_losses(result.config)


@pytest.mark.verl
@pytest.mark.sampled("0.7.1")
@pytest.mark.parametrize("key", ["trainer.save_frequency", f"{ROLLOUT}.multi_turn.enabel", "global_profiler.step"])
def test_a_misspelt_key_is_an_error_even_in_a_section_that_it_leaves_off(key):
    with pytest.raises(ConfigError, match="Did you mean"):
        build(None, [f"{key}=1"])


@pytest.mark.parametrize(("limit", "is_dropped"), [(1535, True), (1536, False)])
def test_max_model_len_matters_only_if_it_cuts_responses_short(limit, is_dropped):
    given = ["data.max_prompt_length=512", "data.max_response_length=1024", f"{ROLLOUT}.max_model_len={limit}"]
    changes = translate_overrides(
        given, source="0.6.1", target="0.9.1", strict=False, config_name="ppo_trainer"
    ).changes
    assert any(change.lost for change in changes) is is_dropped


@pytest.mark.parametrize(
    ("source", "target", "side"), [("0.7.1", "0.8.0", "right"), ("0.9.1", "0.6.0", "right"), ("0.6.0", "0.7.1", "left")]
)
def test_the_side_of_a_tool_response_is_converted(source, target, side):
    assert flatten(translate({SIDE: "left"}, source=source, target=target).config) == {SIDE: side}
    with pytest.raises(ConfigError, match="source"):
        translate({SIDE: "left"}, target=target)


@pytest.mark.verl
@pytest.mark.sampled("0.7.1", "0.8.0")
def test_verl_tool_loop_keeps_the_same_end_of_a_tool_response():
    import asyncio
    from types import SimpleNamespace

    from verl.experimental.agent_loop.tool_agent_loop import ToolAgentLoop
    from verl.tools.schemas import ToolResponse

    class Tool:
        async def create(self, **options):
            return "id", None

        async def execute(self, *arguments, **options):
            return ToolResponse(text="start-end"), 0, {}

        async def release(self, instance):
            pass

    side = flatten(build({SIDE: "left"}, source="0.6.1").config)[SIDE]
    loop = SimpleNamespace(tools={"t": Tool()}, max_tool_response_length=5, tool_response_truncate_side=side)
    call = SimpleNamespace(name="t", arguments="{}")
    row = [SimpleNamespace()] * (detect().release >= "0.7.0")
    result = asyncio.run(ToolAgentLoop._call_tool(loop, call, {}, *row))
    assert result[0].text == "start...(truncated)"


@pytest.mark.parametrize("is_on", [False, True])
@pytest.mark.parametrize("is_copy", [False, True])
def test_the_veto_of_060_moves_only_with_importance_sampling(is_on, is_copy):
    given = dict(config_keys.defaults("0.6.0", "fsdp")) if is_copy else {}
    given |= {"algorithm.rollout_is": True, "algorithm.rollout_is_threshold": 2.0} if is_on else {}
    values = flatten(translate(nest(given), source="0.6.0", target="0.6.1", pin_defaults=True).config)
    assert values.get("algorithm.rollout_correction.rollout_token_veto_threshold") == (1e-4 if is_on else None)


@pytest.mark.verl
@each_generation
@pytest.mark.parametrize("name", ["ppo_trainer", "ppo_megatron_trainer"])
@pytest.mark.parametrize(
    "source", [pytest.param(r, marks=() if r in ("0.5.0", "0.9.1") else pytest.mark.full) for r in KNOWN_RELEASES]
)
def test_pinned_defaults_stop_no_job(source, name, instantiate_sections):
    needed = [f"{ROLLOUT}.name=vllm", *(f"{role}.ppo_micro_batch_size_per_gpu=1" for role in (ACTOR, "critic"))]
    config = build(None, needed, source=source, config_name=name).config
    refuse_losses(config)
    instantiate_sections(config)
    for key in (f"{ACTOR}.megatron.use_mbridge", f"{ROLLOUT}.mode", f"{ROLLOUT}.enable_chunked_prefill"):
        assert OmegaConf.select(config, key) == OmegaConf.select(build(config_name=name).config, key)
    if detect().release.startswith("0.7"):
        refuse_losses(rebuild(config, ["trainer.use_legacy_worker_impl=disable"]))
