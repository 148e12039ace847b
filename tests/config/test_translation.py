"""Each kind of drift, on catalogued releases. No verl is needed."""

import dataclasses
import subprocess
import sys

import pytest
from omegaconf import DictConfig, OmegaConf

from verl_compat import ConfigError, VerlCompatWarning
from verl_compat.catalog import config_keys
from verl_compat.config import translate, translate_overrides
from verl_compat.config.tree import flatten, nest

pytestmark = pytest.mark.usefixtures("quiet")

ACTOR, REF = "actor_rollout_ref.actor", "actor_rollout_ref.ref"
ROLLOUT, MODEL = "actor_rollout_ref.rollout", "actor_rollout_ref.model"
CORRECTION = "algorithm.rollout_correction"
ENGINE = {"trainer.use_legacy_worker_impl": "disable"}


def run(flat, source, target, strict=False, **options):
    result = translate(nest(flat), source=source, target=target, strict=strict, **options)
    return flatten(result.config), [c for c in result.changes if c.kind != "default"]


@pytest.mark.parametrize(
    ("old", "old_release", "new", "new_release", "kind"),
    [
        (
            {"custom_reward_function.path": "r.py"},
            "0.6.1",
            {"reward.custom_reward_function.path": "r.py"},
            "0.9.1",
            "moved",
        ),
        (
            {"custom_reward_function.reward_kwargs.k": 1},
            "0.6.0",
            {"reward.custom_reward_function.reward_kwargs.k": 1},
            "0.7.1",
            "moved",
        ),
        ({"reward_model.reward_manager": "dapo"}, "0.4.1", {"reward.reward_manager.name": "dapo"}, "0.9.0", "moved"),
        ({"reward_model.model.path": "rm"}, "0.7.0", {"reward.reward_model.model_path": "rm"}, "0.8.0", "moved"),
        ({"reward_model.sandbox_fusion.url": "u"}, "0.6.0", {"reward.sandbox_fusion.url": "u"}, "0.7.1", "moved"),
        (
            {"critic.model.fsdp_config.param_offload": True},
            "0.7.1",
            {"critic.fsdp.param_offload": True},
            "0.8.0",
            "moved",
        ),
        ({"ray_init.num_cpus": 4}, "0.5.0", {"ray_kwargs.ray_init.num_cpus": 4}, "0.6.0", "moved"),
        ({f"{ROLLOUT}.skip_dump_dir": "d"}, "0.6.0", {"skip.rollout.dump_dir": "d"}, "0.9.1", "moved"),
        (
            {f"{CORRECTION}.use_policy_gradient": True},
            "0.6.1",
            {f"{CORRECTION}.loss_type": "reinforce"},
            "0.7.0",
            "moved",
        ),
        (
            {"checkpoint_engine.backend": "mine"},
            "0.6.0",
            {f"{ROLLOUT}.checkpoint_engine.backend": "mine"},
            "0.7.1",
            "moved",
        ),
        ({f"{ACTOR}.grad_clip": 0.3}, "0.6.1", {f"{ACTOR}.optim.clip_grad": 0.3}, "0.9.1", "inert"),
        ({"critic.grad_clip": 0.3}, "0.7.1", {"critic.optim.clip_grad": 0.3}, "0.8.0", "inert"),
        (
            {f"{ACTOR}.entropy_checkpointing": True},
            "0.6.0",
            {f"{ACTOR}.fsdp_config.entropy_checkpointing": True},
            "0.8.0",
            "inert",
        ),
        (
            {f"{REF}.use_torch_compile": False},
            "0.7.0",
            {f"{REF}.fsdp_config.use_torch_compile": False},
            "0.9.0",
            "inert",
        ),
        (
            {"critic.ulysses_sequence_parallel_size": 2},
            "0.6.1",
            {"critic.fsdp.ulysses_sequence_parallel_size": 2},
            "0.9.1",
            "inert",
        ),
        (
            {f"{CORRECTION}.rollout_rs": "geometric"},
            "0.7.0",
            {f"{CORRECTION}.rollout_rs": "seq_mean_k1"},
            "0.7.1",
            "meaning",
        ),
    ],
)
def test_carried_over_in_both_directions(old, old_release, new, new_release, kind):
    for source in (old_release, None):
        config, changes = run(old, source, new_release, strict=True)
        assert config == new
        assert [(change.key, change.kind) for change in changes] == [(*old, kind)]
    assert run(new, new_release, old_release, strict=True)[0] == old


@pytest.mark.parametrize(
    ("settings", "source", "target", "kind"),
    [
        ({f"{ROLLOUT}.multi_turn.interaction_config_path": "i.yaml"}, "0.7.1", "0.8.0", "removed"),
        ({"trainer.use_legacy_worker_impl": "enable"}, "0.7.1", "0.8.0", "removed"),
        ({"reward_model.micro_batch_size_per_gpu": 4}, "0.6.1", "0.7.1", "removed"),
        ({f"{REF}.model.path": "other"}, "0.7.1", "0.8.0", "removed"),
        ({"distillation.enabled": True}, "0.9.1", "0.7.1", "removed"),
        ({f"{CORRECTION}.bypass_mode": True}, "0.6.1", "0.6.0", "removed"),
        ({f"{CORRECTION}.bypass_mode": True}, None, "0.6.0", "removed"),
        ({f"{ACTOR}.tau_pos": 2.0}, None, "0.6.1", "removed"),
        ({"async_training.use_dynamic_resource_scheduling": True}, "0.9.1", "0.8.0", "removed"),
        ({"async_training.compute_prox_log_prob": True}, "0.7.0", "0.8.0", "removed"),
        ({f"{ROLLOUT}.chat_scheduler": "mine.Scheduler"}, "0.4.0", "0.6.0", "removed"),
        (
            {
                "algorithm.rollout_is_veto_threshold": 1e-4,
                "algorithm.rollout_is": True,
                "algorithm.rollout_is_threshold": 2,
            },
            "0.6.0",
            "0.7.1",
            "removed",
        ),
        ({"trainer.profile_steps": [1]}, "0.5.0", "0.6.0", "meaning"),
        ({f"{ROLLOUT}.mode": "sync"}, "0.6.1", "0.7.0", "invalid"),
        ({"reward_model.reward_manager": "batch"}, "0.6.1", "0.7.0", "invalid"),
        ({"reward_model.reward_manager": "batch"}, "0.6.1", "0.9.1", "invalid"),
        ({f"{ACTOR}.policy_loss.loss_mode": "cispo"}, "0.9.1", "0.6.0", "invalid"),
        ({f"{CORRECTION}.rollout_rs": "seq_max_k2"}, "0.8.0", "0.7.0", "invalid"),
        ({f"{CORRECTION}.rollout_is_threshold": "0.5_2.0"}, "0.8.0", "0.7.1", "invalid"),
        ({f"{MODEL}.use_remove_padding": False, **ENGINE}, "0.7.1", "0.7.1", "invalid"),
        ({f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum-norm"}, "0.7.0", "0.7.1", "meaning"),
        ({f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum-norm"}, "0.9.1", "0.6.1", "meaning"),
        ({f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum-norm"}, None, "0.9.1", "meaning"),
        ({f"{ACTOR}.loss_agg_mode": "${mode}", "mode": "seq-mean-token-sum-norm"}, None, "0.9.1", "meaning"),
        ({f"{CORRECTION}.rollout_rs": "${oc.env:LEVEL}"}, "0.7.0", "0.9.1", "meaning"),
        ({f"{ACTOR}.freeze_vision_tower": True}, "0.7.1", "0.8.0", "inert"),
        ({f"{ACTOR}.freeze_vision_tower": True, **ENGINE}, "0.7.1", "0.7.1", "inert"),
        ({f"{ROLLOUT}.top_k": 20}, "0.9.1", "0.7.0", "inert"),
    ],
)
def test_a_dropped_setting_raises_or_on_request_warns(settings, source, target, kind):
    key = next(iter(settings))
    with pytest.warns(VerlCompatWarning, match=key) as caught:
        _, changes = run(settings, source, target)
    assert [(change.key, change.kind) for change in changes if change.lost] == [(key, kind)]
    assert caught[0].filename == __file__
    with pytest.raises(ConfigError, match=f"(?s){key}.*strict=False"):
        translate(nest(settings), source=source, target=target)


@pytest.mark.parametrize(
    ("settings", "source", "target"),
    [
        ({f"{ACTOR}.loss_agg_mode": "seq-mean-token-sum-norm"}, "0.7.1", "0.9.1"),
        ({f"{ACTOR}.grad_clip": 0.3}, "0.6.0", "0.7.1"),
        ({f"{MODEL}.use_remove_padding": False}, "0.7.1", "0.7.1"),
        ({f"{REF}.model.path": "other"}, "0.6.1", "0.7.1"),
        ({"reward_model.reward_manager": "batch", "reward_model.use_reward_loop": False}, None, "0.7.0"),
        ({f"{ACTOR}.policy_loss.loss_mode": "cispo"}, "0.6.0", "0.6.1"),
        ({f"{ROLLOUT}.engine_kwargs.vllm.swap_space": 4}, "0.5.0", "0.9.1"),
        ({"async_training.trainer_name": "mine", "ray_pg_extra_resources.pool.TPU": 1}, None, "0.6.0"),
        ({"async_training.staleness_threshold": 0.5, "rollout.nnodes": 2}, "0.9.1", "0.6.0"),
        ({"trainer.my_key": 1, f"{ACTOR}.my_key": 2, "mine.a.b": [1]}, "0.6.0", "0.9.1"),
    ],
)
def test_left_alone(settings, source, target):
    assert run(settings, source, target, strict=True) == (settings, [])


@pytest.mark.parametrize(
    "settings",
    [
        {"trainer.use_legacy_worker_impl": "auto"},
        {"trainer.use_legacy_worker_impl": "disable"},
        {"data.sampler.class_path": None},
    ],
)
def test_a_removal_that_changes_nothing_is_no_loss(settings):
    config, changes = run(settings, "0.7.0", "0.9.1", strict=True)
    assert (changes[0].key, changes[0].kind) == (next(iter(settings)), "removed")
    assert changes[0].key not in config


def test_sync_mode_becomes_async():
    assert run({f"{ROLLOUT}.mode": "sync"}, "0.6.1", "0.9.1")[0] == {f"{ROLLOUT}.mode": "async"}


def test_the_names_of_040():
    old = {f"{ROLLOUT}.multi_turn.max_turns": 3, f"{ROLLOUT}.multi_turn.format": "chatml"}
    new = {f"{ROLLOUT}.multi_turn.max_assistant_turns": 3, f"{ROLLOUT}.multi_turn.format": "hermes"}
    assert run(old, "0.4.0", "0.9.1", strict=True)[0] == new


def test_checkpoint_contents_are_split():
    config, changes = run({"critic.checkpoint.contents": ["model"]}, None, "0.6.0", strict=True)
    assert config == {f"critic.checkpoint.{half}_contents": ["model"] for half in ("save", "load")}
    assert [change.kind for change in changes] == ["split"]


def test_rejection_bounds_become_reciprocal_and_come_back_exactly():
    old = {"rollout_rs": "token", "rollout_rs_threshold": 2.8, "rollout_rs_threshold_lower": 0.5}
    old = {f"{CORRECTION}.{name}": value for name, value in old.items()}
    new, _ = run(old, "0.7.0", "0.9.1", strict=True)
    lower, upper = map(float, new.pop(f"{CORRECTION}.rollout_rs_threshold").split("_"))
    assert (new, lower, upper) == ({f"{CORRECTION}.rollout_rs": "token_k1"}, pytest.approx(1 / 2.8), 2.0)
    assert run(run(old, "0.7.0", "0.9.1")[0], "0.9.1", "0.7.0", strict=True)[0] == old


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ({"": True, "_threshold": 3.0}, {"": "token", "_threshold": 3.0}),
        ({"": True, "_threshold": 3.0, "_level": "sequence"}, {"": "sequence", "_threshold": 3.0}),
        ({"": False, "_threshold": 3.0}, {"_threshold": 3.0}),
        ({"": True, "_threshold": None}, {}),
    ],
)
def test_importance_sampling_of_060_needs_both_its_switch_and_its_threshold(old, new):
    config, _ = run({f"algorithm.rollout_is{end}": value for end, value in old.items()}, "0.6.0", "0.9.1")
    assert config == {f"{CORRECTION}.rollout_is{end}": value for end, value in new.items()}


def test_importance_sampling_gets_a_threshold_on_060():
    config, _ = run({f"{CORRECTION}.rollout_is": "sequence"}, "0.9.1", "0.6.0", strict=True)
    expected = {"": True, "_level": "sequence", "_threshold": 2.0}
    assert config == {f"algorithm.rollout_is{end}": value for end, value in expected.items()}


def test_an_imported_reward_manager_reaches_both_loaders_of_070():
    new = {"source": "importlib", "name": "Mine", "module.path": "m.py"}
    new = {f"reward.reward_manager.{name}": value for name, value in new.items()}
    old, _ = run(new, "0.9.1", "0.7.0", strict=True)
    assert old == {
        "reward_manager.source": "importlib",
        "reward_manager.module.path": "m.py",
        "reward_model.reward_manager": "Mine",
        "reward_model.reward_loop_source": "importlib",
        "reward_model.reward_loop_module_path": "m.py",
        "reward_model.reward_loop_class_name": "Mine",
    }
    assert run(old, "0.7.0", "0.9.1", strict=True)[0] == new


def test_the_engines_of_07_get_the_strategy():
    config, _ = run({f"{ACTOR}.strategy": "fsdp2", **ENGINE}, "0.9.1", "0.7.1", strict=True)
    keys = (f"{ACTOR}.strategy", f"{ACTOR}.fsdp_config.strategy", f"{REF}.fsdp_config.strategy")
    assert config == dict.fromkeys(keys, "fsdp2") | ENGINE


def test_a_stale_default_does_not_cut_the_link_that_09_has():
    top, inner = f"{ACTOR}.entropy_checkpointing", f"{ACTOR}.fsdp_config.entropy_checkpointing"
    config, _ = run({**config_keys.defaults("0.6.1", "fsdp"), top: True}, "0.6.1", "0.9.1")
    assert (config[top], config[inner]) == (True, True)


def test_megatron_is_told_by_its_keys():
    old = {f"{ACTOR}.megatron.pipeline_model_parallel_size": 2, f"{ACTOR}.router_replay.mode": "R3"}
    config, _ = run(old, "0.7.0", "0.9.1", strict=True)
    assert config == {f"{ACTOR}.megatron.pipeline_model_parallel_size": 2, f"{ACTOR}.megatron.router_replay.mode": "R3"}


def test_fully_async_recipe_keys_move_to_the_trainer():
    assert run({"rollout.test_freq": 5}, "0.7.0", "0.8.0", strict=True)[0] == {"trainer.test_freq": 5}


@pytest.mark.parametrize(
    ("target", "key"),
    [
        ("0.6.0", "checkpoint_engine.custom_backend_module"),
        ("0.7.1", "ray_kwargs.ray_init.runtime_env.env_vars.VERL_USE_EXTERNAL_MODULES"),
        ("0.8.0", f"{ROLLOUT}.checkpoint_engine.custom_backend_module"),
    ],
)
@pytest.mark.parametrize("module", [{}, {f"{ROLLOUT}.checkpoint_engine.custom_backend_module": "wpi_verl_plugin"}])
def test_wpi_is_loaded_in_the_way_of_each_release(target, key, module):
    config, _ = run({f"{ROLLOUT}.checkpoint_engine.backend": "wpi", **module}, None, target, strict=True)
    assert config[key] == "verl_compat_adapters.wpi"
    assert run(config, None, target) == (config, [])


def test_changed_defaults_are_reported_and_can_be_pinned():
    seqs, mode = f"{ROLLOUT}.max_num_seqs", f"{ROLLOUT}.mode"
    plain = translate({}, source="0.6.1", target="0.9.1", strict=True)
    assert plain.config == {}
    assert {seqs, mode, f"{MODEL}.use_remove_padding"} <= {c.key for c in plain.changes if c.kind == "default"}
    pinned = flatten(translate({}, source="0.6.1", target="0.9.1", pin_defaults=True).config)
    assert pinned[seqs] == 1024 and mode not in pinned
    assert pinned[f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes"] == 512
    assert seqs not in {c.key for c in translate(nest({seqs: 7}), source="0.6.1", target="0.9.1").changes}


@pytest.mark.parametrize(
    "settings",
    [
        {"custom_reward_function.path": "a.py", "reward.custom_reward_function.path": "b.py"},
        {"critic.model.fsdp_config.param_offload": True, "critic.fsdp.param_offload": False},
        {"reward_model.reward_manager": "dapo", "reward.reward_manager.name": "naive"},
        {f"{ACTOR}.grad_clip": 0.3, f"{ACTOR}.optim.clip_grad": 0.5},
        {f"{ACTOR}.checkpoint.contents": ["model"], f"{ACTOR}.checkpoint.save_contents": ["extra"]},
    ],
)
@pytest.mark.parametrize("target", ["0.6.0", "0.9.1"])
def test_two_spellings_that_differ_are_an_error_that_names_both(settings, target):
    with pytest.raises(ConfigError) as caught:
        run(settings, None, target)
    assert all(key in str(caught.value) for key in settings)


def test_references_follow_moved_keys():
    config, _ = run(
        {
            "custom_reward_function.path": "${root}/r.py",
            "critic.model.fsdp_config.param_offload": "${..use_shm}",
            "critic.model.fsdp_config.optimizer_offload": "${.param_offload}",
            "mine.text": "at ${custom_reward_function.path}, not \\${custom_reward_function.path}",
            "mine.list": ["${oc.select:critic.model.fsdp_config,null}"],
            "mine.gone": "${trainer.use_legacy_worker_impl}",
            "root": "/r",
        },
        "0.6.1",
        "0.9.1",
    )
    resolved = OmegaConf.merge({"critic": {"model": {"use_shm": True}}}, nest(config))
    assert config["critic.fsdp.optimizer_offload"] == "${.param_offload}"
    assert OmegaConf.to_container(resolved.mine, resolve=True) == {
        "text": "at /r/r.py, not ${custom_reward_function.path}",
        "list": [{"param_offload": True, "optimizer_offload": True}],
        "gone": "auto",
    }


def test_each_kind_of_input():
    @dataclasses.dataclass
    class Function:
        path: str = "r.py"

    @dataclasses.dataclass
    class Settings:
        custom_reward_function: Function = dataclasses.field(default_factory=Function)

    expected = {"reward": {"custom_reward_function": {"path": "r.py"}}}
    assert translate(Settings(), target="0.9.1").config == expected
    assert translate({"custom_reward_function.path": "r.py"}, target="0.9.1").config == expected
    result = translate(OmegaConf.structured(Settings), target="0.9.1").config
    assert isinstance(result, DictConfig) and result == expected


def test_own_names_with_dots_or_numbers_stay_as_they_are():
    settings = {"mine": {"a.b": 1, "by_rank": {0: "x"}, "empty": {}}, "trainer": {"pass@1.0": 2}}
    assert translate(settings, target="0.9.1").config == settings


def test_a_number_that_another_loader_left_as_text():
    assert run({f"{ACTOR}.optim.lr": "1e-6"}, None, "0.9.1")[0] == {f"{ACTOR}.optim.lr": 1e-6}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ([1], "not list"),
        ({"trainer": 3}, "trainer is a section"),
        ({"trainer": {"nnodes": "two"}}, "trainer.nnodes must be a number"),
        ({"trainer": {"nnodes": {"a": 1}}}, "trainer.nnodes must be a single value"),
        ({"trainer": {"balance_batch": "maybe"}}, "must be true or false"),
        ({"trainer": {1: 2}}, "trainer.1"),
        ({"trainer": {"nnodes": 1}, "trainer.nnodes": 2}, "set twice"),
    ],
)
def test_bad_input(settings, message):
    with pytest.raises(ConfigError, match=message):
        translate(settings, target="0.9.1")


def test_cycles_and_shared_references_are_refused():
    cycle = {}
    cycle["again"] = cycle
    with pytest.raises(ConfigError, match="nested more than"):
        translate(cycle, target="0.9.1")
    bomb = [0]
    for _ in range(20):
        bomb = [bomb] * 9
    with pytest.raises(ConfigError, match="more than 100,000 values"):
        translate({"bomb": bomb}, target="0.9.1")


def test_translating_a_dict_imports_neither_verl_nor_hydra():
    program = (
        "import sys; from verl_compat.config import translate; translate({}, source='0.6.0', target='0.9.1');"
        "assert not {'verl', 'hydra', 'omegaconf'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("target", ["0.6.0", "0.7.1", "0.9.1"])
@pytest.mark.parametrize(
    "section",
    [
        f"{ACTOR}.megatron.override_transformer_config",
        "critic.megatron.override_transformer_config",
        "actor_rollout_ref.model.override_config",
        "actor_rollout_ref.rollout.engine_kwargs.vllm",
    ],
)
def test_a_free_form_section_takes_any_key_even_where_the_yaml_lists_some(section, target):
    result = translate_overrides([f"+{section}.anything=1"], target=target, config_name="ppo_megatron_trainer")
    assert (result.overrides, result.changes) == ([f"+{section}.anything=1"], [])
