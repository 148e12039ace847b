"""`build` on the installed verl, judged by what verl's own code makes of the result."""

import pytest
from omegaconf import OmegaConf

import verl_compat
from verl_compat import ConfigError, VerlCompatWarning
from verl_compat.catalog import KNOWN_RELEASES, config_keys
from verl_compat.config import build, refuse_losses, translate_overrides
from verl_compat.config.decisions import VALUES
from verl_compat.config.schema import Schema
from verl_compat.config.tree import flatten, lineage, nest
from verl_compat.installed import lookup

pytestmark = [pytest.mark.verl, pytest.mark.usefixtures("quiet")]

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
ENDS = (("0.4.1", "fsdp"), ("0.9.1", "megatron"))
once = pytest.mark.sampled("0.7.1")
each_generation = pytest.mark.sampled("0.6.1", "0.7.1", "0.9.1")
NEEDED = [f"{ROLLOUT}.name=vllm", f"{ACTOR}.ppo_micro_batch_size_per_gpu=1", "critic.ppo_micro_batch_size_per_gpu=1"]


def hydra_compose(overrides=(), name="ppo_trainer"):
    from hydra import compose, initialize_config_dir

    with initialize_config_dir(str(verl_compat.detect().path / "trainer/config"), version_base=None):
        return compose(name, list(overrides))


def has_engine_workers_only():
    return not lookup.exists("verl.workers.fsdp_workers")


def test_with_no_settings_it_is_verl_own_config():
    result = build()
    assert OmegaConf.to_container(result.config) == OmegaConf.to_container(hydra_compose())
    assert result.changes == [] and OmegaConf.is_struct(result.config)
    refuse_losses(result.config)


@pytest.mark.parametrize("name", ["ppo_trainer", "ppo_megatron_trainer"])
@each_generation
def test_a_resolved_config_has_no_losses_either(name):
    config = hydra_compose([*NEEDED, "critic.ppo_max_token_len_per_gpu=99"], name)
    OmegaConf.resolve(config)
    refuse_losses(config)


@once
def test_it_works_inside_a_program_that_uses_hydra(tmp_path):
    from hydra import compose, initialize_config_dir

    (tmp_path / "mine.yaml").write_text("trainer: {nnodes: 3}")
    with initialize_config_dir(str(tmp_path), version_base=None):
        assert build(compose("mine"), config_name="fully_async_ppo_trainer").config.trainer.nnodes == 3
        assert compose("mine").trainer.nnodes == 3


@pytest.mark.parametrize("section", ["custom_reward_function", "reward.custom_reward_function"])
def test_verl_loader_returns_the_users_reward_function(tmp_path, section):
    from verl.trainer.ppo.reward import get_custom_reward_fn

    (tmp_path / "reward.py").write_text("def compute_score(bonus):\n    return 40 + bonus\n")
    overrides = [f"{section}.path={tmp_path}/reward.py", f"+{section}.reward_kwargs.bonus=2"]
    assert get_custom_reward_fn(build(overrides=overrides, strict=True).config)() == 42
    assert get_custom_reward_fn(hydra_compose(translate_overrides(overrides, strict=True).overrides))() == 42


@pytest.mark.parametrize(
    ("source", "variant"),
    [
        pytest.param(source, variant, marks=() if (source, variant) in ENDS else pytest.mark.full)
        for source in KNOWN_RELEASES
        for variant in ("fsdp", "megatron")
    ],
)
def test_a_whole_copy_of_another_releases_config_instantiates(source, variant, instantiate_sections):
    config = build(nest(config_keys.defaults(source, variant)), NEEDED, source=source).config
    declared = config_keys.defaults(verl_compat.detect().release, variant)
    if verl_compat.detect().version.is_devrelease:  # a checkout has its own keys, not the nearest release's
        declared = flatten(build(config_name="ppo_trainer" if variant == "fsdp" else "ppo_megatron_trainer").config)
    filled = flatten(config).keys()
    assert [key for key in declared.keys() - config_keys.sections() if filled.isdisjoint(lineage(key))] == []
    assert instantiate_sections(config)["actor"].strategy == variant
    refuse_losses(config)


@each_generation
def test_a_stale_copy_gets_the_keys_that_verl_optimizer_builder_reads():
    stale = nest(config_keys.defaults("0.6.0", "fsdp"))
    assert "optimizer" not in stale["actor_rollout_ref"]["actor"]["optim"]
    optim = build(stale).config.actor_rollout_ref.actor.optim
    if not lookup.exists("verl.workers.config.optimizer:build_optimizer"):
        pytest.skip("this release has no optimizer setting")
    import torch
    from verl.workers.config.optimizer import build_optimizer

    assert isinstance(build_optimizer(torch.nn.Linear(1, 1).parameters(), optim), torch.optim.AdamW)


def test_the_decisions_on_algorithms_match_verl_registries():
    from verl.trainer.ppo import core_algos

    registries = {"loss_mode": core_algos.POLICY_LOSS_REGISTRY, "adv_estimator": core_algos.ADV_ESTIMATOR_REGISTRY}
    schema = Schema(verl_compat.detect().release)
    for decision in VALUES:
        if registry := registries.get(decision.key.rpartition(".")[2]):
            assert {value in registry for value in decision.values} == {schema.meets(decision.works)}, decision


@pytest.mark.parametrize("key", ["grad_clip", "optim.clip_grad"])
@each_generation
def test_the_clip_reaches_both_generations_of_workers(key, instantiate_sections):
    config = build(overrides=[*NEEDED, f"{ACTOR}.{key}=0.3"], strict=True).config
    actor = instantiate_sections(config)["actor"]
    assert (actor.grad_clip, actor.optim.clip_grad) == (0.3, 0.3)


@pytest.mark.parametrize(
    "settings",
    [
        {"rollout_rs": "token", "rollout_rs_threshold": 2.8, "rollout_rs_threshold_lower": 0.5},
        {"rollout_rs": "token_k1", "rollout_rs_threshold": f"{1 / 2.8}_2.0"},
    ],
)
def test_verl_rejects_the_same_tokens(settings):
    if not lookup.exists("verl.trainer.ppo.rollout_corr_helper"):
        with pytest.raises(ConfigError, match="rollout_rs"):
            build({"algorithm": {"rollout_correction": settings}}, strict=True)
        return
    import torch
    from verl.trainer.ppo.rollout_corr_helper import compute_rollout_rejection_mask

    built = build({"algorithm": {"rollout_correction": settings}}, strict=True).config.algorithm.rollout_correction
    ratios = torch.tensor([[0.4, 0.6, 2.5, 3.0]])
    options = {name: value for name, value in built.items() if name.startswith("rollout_rs")}
    mask, _ = compute_rollout_rejection_mask(ratios.log(), torch.ones_like(ratios), **options)
    assert mask.tolist() == [[0, 1, 1, 0]]


def test_a_change_of_meaning_is_reported_exactly_where_verl_loss_differs():
    import torch
    from verl.trainer.ppo.core_algos import agg_loss

    mode = "seq-mean-token-sum-norm"
    as_in_060 = agg_loss(torch.ones(2, 4), torch.ones(2, 4), mode).item() == 2.0
    changes = build(
        overrides=[f"{ACTOR}.loss_agg_mode={mode}", "verl_compat.like=installed"], source="0.6.0", strict=False
    ).changes
    assert any(change.kind == "meaning" for change in changes) != as_in_060


@once
def test_overrides_beat_settings_in_any_spelling():
    config = build({"custom_reward_function": {"path": "a.py"}}, ["reward.custom_reward_function.path=b.py"]).config
    assert config.get("reward", config).custom_reward_function.path == "b.py"


def test_our_own_keys_survive(instantiate_sections):
    engine = {"backend": "mine", "engine_kwargs": {"mine": {"port": 1}}}
    settings = {
        "async_training": {"trainer_name": "mine"},
        "ray_pg_extra_resources": {"pool": {"example.com/lock": 1}},
        "actor_rollout_ref": {"rollout": {"checkpoint_engine": {**engine, "update_weights_bucket_megabytes": 7}}},
    }
    config = build(settings, NEEDED, strict=True).config
    rollout = instantiate_sections(config)["rollout"]
    kept = config.actor_rollout_ref.rollout.get("checkpoint_engine") or config.checkpoint_engine
    assert {name: kept[name] for name in engine} == engine
    assert getattr(rollout, "checkpoint_engine", rollout).update_weights_bucket_megabytes == 7
    assert config.async_training == settings["async_training"]
    assert config.ray_pg_extra_resources == settings["ray_pg_extra_resources"]
    assert OmegaConf.to_container(build(config, strict=True).config) == OmegaConf.to_container(config)


@once
def test_async_keys_bring_no_others_unless_the_fully_async_config_is_asked_for():
    settings = {"async_training": {"staleness_threshold": 0.5}}
    assert build(settings, strict=True).config == OmegaConf.merge(OmegaConf.to_container(build().config), settings)
    section = build(settings, strict=True, config_name="fully_async_ppo_trainer").config.async_training
    assert (section.staleness_threshold, section.require_batches) == (0.5, 1)


@once
def test_a_key_that_verl_dataclass_would_reject_is_a_loss(instantiate_sections):
    with pytest.warns(VerlCompatWarning, match=f"{ROLLOUT}.temprature is rejected"):
        config = build(overrides=[*NEEDED, f"{ROLLOUT}.temprature=0.5"], strict=False).config
    assert instantiate_sections(config)["rollout"].temperature == 1.0


@once
def test_a_section_with_the_projects_own_dataclass_takes_its_keys():
    settings = {"actor_rollout_ref": {"actor": {"_target_": "mine.ActorConfig", "my_key": 1}}}
    assert build(settings, strict=True).config.actor_rollout_ref.actor.my_key == 1


@once
def test_deletions_and_sweeps():
    assert "logger" not in build(overrides=["~trainer.logger"]).config.trainer
    with pytest.raises(ConfigError, match="sweep"):
        build(overrides=["trainer.nnodes=1,2"])


@pytest.mark.parametrize(
    ("override", "is_ignored"),
    [
        ("custom_reward_function.path=r.py", lambda config: "reward" in config),
        (f"{ACTOR}.grad_clip=0.3", lambda config: has_engine_workers_only()),
        (f"{ACTOR}.optim.clip_grad=0.3", lambda config: not has_engine_workers_only()),
    ],
)
@each_generation
def test_a_config_that_hydra_composed_is_refused_if_a_setting_would_be_ignored(override, is_ignored):
    config = hydra_compose([override])
    if is_ignored(config):
        with pytest.raises(ConfigError, match=override.partition("=")[0]):
            refuse_losses(config)
    else:
        refuse_losses(config)
    refuse_losses(build(config, strict=True).config)
