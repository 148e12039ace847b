import pytest

from verl_compat import ConfigError
from verl_compat.config import translate_overrides
from verl_compat.config.overrides import parse_overrides, spelled

pytestmark = pytest.mark.usefixtures("quiet")

A = "actor_rollout_ref"


@pytest.mark.parametrize(
    ("given", "source", "target", "expected"),
    [
        ("custom_reward_function.path='a b.py'", "0.6.1", "0.9.1", "reward.custom_reward_function.path='a b.py'"),
        ("critic.model.fsdp_config.fsdp_size=2,4", "0.6.1", "0.9.1", "critic.fsdp.fsdp_size=2,4"),
        ("++critic.model.fsdp_config.fsdp_size=2", "0.6.1", "0.9.1", "++critic.fsdp.fsdp_size=2"),
        ("~critic.model.fsdp_config.fsdp_size", "0.6.1", "0.9.1", "~critic.fsdp.fsdp_size"),
        ("~critic.model.fsdp_config", "0.6.1", "0.9.1", "~critic.fsdp"),
        ("~critic.fsdp.fsdp_size=-1", "0.9.1", "0.6.1", "~critic.model.fsdp_config.fsdp_size=-1"),
        ("~data.sampler.class_path", "0.6.1", "0.9.1", None),
        ("critic.model.fsdp_config={fsdp_size:2}", "0.6.1", "0.9.1", "critic.fsdp.fsdp_size=2"),
        (f"+{A}.model.lora.rank=8", "0.7.1", "0.8.0", f"{A}.model.lora.rank=8"),
        (f"{A}.model.lora.rank=8", "0.8.0", "0.7.1", f"+{A}.model.lora.rank=8"),
        (f"{A}.model.lora.rank=8", None, "0.7.1", f"+{A}.model.lora.rank=8"),
        ("+reward_model.reward_kwargs.max_resp_len=9", "0.6.1", "0.9.1", "+reward.reward_kwargs.max_resp_len=9"),
        (
            f"{A}.rollout.engine_kwargs.vllm.swap_space=4",
            "0.5.0",
            "0.9.1",
            f"+{A}.rollout.engine_kwargs.vllm.swap_space=4",
        ),
        (
            "+mine='${custom_reward_function.path}/x'",
            "0.6.1",
            "0.9.1",
            "+mine='${reward.custom_reward_function.path}/x'",
        ),
        (f"{A}.rollout.checkpoint_engine.backend=mine", "0.9.1", "0.6.0", "+checkpoint_engine.backend=mine"),
        ("trainer.use_legacy_worker_impl=disable", "0.7.1", "0.8.0", None),
    ],
)
def test_rewritten(given, source, target, expected):
    result = translate_overrides([given], source=source, target=target, strict=True)
    assert result.overrides == ([expected] if expected else [])


@pytest.mark.parametrize(
    "overrides",
    [
        [f"{A}.actor.optim.lr=1e-6", "trainer.logger=['console', \"wandb\"]", "trainer.nnodes=${oc.env:N}"],
        [f"+{A}.model.override_config={{a:1,b:{{c:2}}}}", "+mine=1", "declared.by_my_yaml=2", "~mine2"],
        ["hydra.run.dir=.", f"actor@{A}.actor=dp_actor", "model_engine=megatron"],
        ["async_training.staleness_threshold=0.5", "rollout.nnodes=2"],
        ["+async_training.trainer_name=mine", "+rollout.nnodes=2"],
        ["model_engine=veomni", f"{A}.actor.veomni.param_offload=True"],
        ["~data", "+data.seed=1"],
    ],
)
def test_kept_to_the_letter(overrides):
    assert translate_overrides(overrides, source="0.8.0", target="0.9.1", strict=True).overrides == overrides


def test_the_last_of_a_repeated_key_counts():
    overrides = ["custom_reward_function.path=a.py", "custom_reward_function.path=b.py"]
    assert translate_overrides(overrides, target="0.9.1").overrides == ["reward.custom_reward_function.path=b.py"]


def test_two_spellings_that_differ_are_an_error_even_at_the_default():
    with pytest.raises(ConfigError, match=r"grad_clip=1.0 and .*clip_grad=0.5"):
        translate_overrides([f"{A}.actor.grad_clip=1.0", f"{A}.actor.optim.clip_grad=0.5"], target="0.9.1")


def test_each_value_of_a_sweep_is_judged():
    sweep = f"{A}.rollout.mode=async,'sync'"
    result = translate_overrides([sweep], target="0.9.1", strict=False)
    assert (result.overrides, [change.lost for change in result.changes]) == ([sweep], [True])


def test_pinned_defaults_come_last():
    result = translate_overrides(["trainer.nnodes=2"], source="0.8.0", target="0.9.1", pin_defaults=True)
    assert result.overrides[0] == "trainer.nnodes=2"
    assert f"{A}.rollout.max_num_seqs=1024" in result.overrides


def test_megatron_needs_its_own_config_before_080():
    with pytest.raises(ConfigError, match="ppo_megatron_trainer"):
        translate_overrides(["model_engine=megatron"], target="0.7.1", strict=True)


@pytest.mark.parametrize(
    "value", ["", "a b", "0.5_2", "1e3", "null", "True", "it's", "a,b", "~/x", "back\\", 1e-06, None, [1, "2", [True]]]
)
def test_hydra_reads_back_what_is_written(value):
    (override,) = parse_overrides([f"key={spelled(value)}"])
    assert repr(override.values) == repr({"key": value})


@pytest.mark.parametrize("overrides", [["no_value"], ["a=[1"], ["--flag"], [3], "a=1", ["a=" + "[" * 500]])
def test_bad_input(overrides):
    with pytest.raises(ConfigError, match="verride"):
        translate_overrides(overrides, target="0.9.1")
