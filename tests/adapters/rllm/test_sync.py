import copy
import pickle

import pytest
from omegaconf import OmegaConf

from verl_compat import ConfigError, VerlCompatWarning
from verl_compat.catalog import RELEASES, config_keys
from verl_compat.config import build, refuse_losses
from verl_compat.config.tree import nest
from verl_compat_adapters.rllm import sync_config
from verl_compat_adapters.rllm.shared_keys import ACTOR, ROLLOUT, SHARED

N, OUR_N = f"{ROLLOUT}.n", "rllm.rollout.n"
RLLM = {f"rllm.{shared.rllm}": shared.default for shared in SHARED} | {f"{ROLLOUT}.val_kwargs.do_sample": True}


def composed(*overrides, release="0.9.1", variant="fsdp"):
    """verl's config with rllm's beside it, and the overrides applied."""
    tree = nest({**config_keys.defaults(release, variant), **RLLM})
    used = {name: tree[name] for name in ("actor_rollout_ref", "algorithm", "data", "trainer", "rllm")}
    config = OmegaConf.create(used)
    config.merge_with_dotlist(list(overrides))
    OmegaConf.set_struct(config, True)
    return config


def synced(*overrides, **options):
    return sync_config(composed(*overrides, **options), overrides, strict=True).config


def values(config, *keys):
    return tuple(OmegaConf.select(config, key) for key in keys)


@pytest.mark.parametrize("release", RELEASES)
def test_every_shared_key_agrees_and_a_second_call_changes_nothing(release):
    config = composed(release=release, variant="megatron" if release.endswith("0") else "fsdp")
    before = copy.deepcopy(config)
    once = sync_config(config, strict=True).config
    assert config == before
    for shared in SHARED:
        ours = OmegaConf.select(once, f"rllm.{shared.rllm}")
        if ours is not None and shared.rllm != "trainer.total_batches":
            assert all(OmegaConf.select(once, key, default=ours) == ours for key in shared.verl), shared.rllm
    twice = sync_config(once, strict=True)
    assert (twice.config, twice.changes) == (once, [])


@pytest.mark.parametrize(("overrides", "expected"), [([], 8), ([f"{N}=1"], 1), ([f"{OUR_N}=4"], 4)])
def test_precedence(overrides, expected):
    assert values(synced(*overrides), N, OUR_N) == (expected, expected)


def test_rllms_override_beats_verl_and_says_so():
    overrides = [f"{OUR_N}=4", f"{N}=2"]
    with pytest.warns(VerlCompatWarning, match=N):
        assert values(sync_config(composed(*overrides), overrides, strict=False).config, N, OUR_N) == (4, 4)
    with pytest.raises(ConfigError, match=f"(?s){N}.*strict=False"):
        sync_config(composed(*overrides), overrides)


def test_a_null_of_rllms_leaves_verl_default():
    assert values(synced(), f"{ACTOR}.loss_agg_mode", "trainer.total_training_steps") == ("token-mean", None)


@pytest.mark.parametrize("key", [N, OUR_N])
def test_a_value_set_in_python_is_kept(key):
    assert values(sync_config(composed(f"{key}=3"), strict=True).config, N, OUR_N) == (3, 3)


@pytest.mark.parametrize(("key", "value"), [(N, 1), (OUR_N, 8)])
def test_after_a_sync_even_a_default_set_in_python_is_kept(key, value):
    overrides = [f"{OUR_N}=4"]
    config = pickle.loads(pickle.dumps(synced(*overrides)))
    OmegaConf.update(config, key, value)
    for _ in range(2):
        config = sync_config(config, overrides).config
        assert values(config, N, OUR_N) == (value, value)


def test_two_values_set_in_python_both_stay():
    with pytest.warns(VerlCompatWarning, match=f"{OUR_N}=4 and {N}=3"):
        assert values(sync_config(composed(f"{N}=3", f"{OUR_N}=4"), strict=False).config, N, OUR_N) == (3, 4)


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("rllm.algorithm.kl_beta=0.1", {f"{ACTOR}.use_kl_loss": True, f"{ACTOR}.kl_loss_coef": 0.1}),
        ("rllm.algorithm.eps_clip=0.3", {f"{ACTOR}.clip_ratio{end}": 0.3 for end in ("", "_low", "_high")}),
        (f"{ACTOR}.clip_ratio_high=0.28", {"rllm.algorithm.eps_clip_high": 0.28, f"{ACTOR}.clip_ratio": 0.2}),
        (f"{ACTOR}.clip_ratio=0.1", {"rllm.algorithm.eps_clip": 0.1, f"{ACTOR}.clip_ratio_low": 0.1}),
        ("rllm.trainer.total_batches=9", {"trainer.total_training_steps": 9}),
        ("trainer.total_training_steps=9", {"rllm.trainer.total_batches": 9}),
        ("data.max_response_length=9", {"rllm.rollout.train.max_tokens": 9, f"{ROLLOUT}.response_length": 9}),
        (f"{ROLLOUT}.do_sample=false", {f"{ROLLOUT}.temperature": 0.0, "rllm.rollout.train.temperature": 0.0}),
        (
            "rllm.async_training={enable: true, mini_batch_size: 4}",
            {"actor_rollout_ref.hybrid_engine": False, f"{ROLLOUT}.checkpoint_engine.backend": "nccl"},
        ),
    ],
)
def test_derived_settings(override, expected):
    assert values(synced(override), *expected) == tuple(expected.values())


@pytest.mark.parametrize("release", ["0.7.1", "0.9.1"])
def test_router_replay_reaches_the_megatron_engine(release):
    config = synced("rllm.algorithm.router_replay=R3", release=release, variant="megatron")
    keys = f"{ACTOR}.megatron.router_replay.mode", f"{ROLLOUT}.enable_rollout_routing_replay"
    assert values(config, *keys) == ("R3", True)


def test_importance_sampling_on_060():
    config = synced("rllm.algorithm.rollout_correction.tis_mode=sequence", release="0.6.0")
    keys = (f"algorithm.rollout_is{end}" for end in ("", "_level", "_threshold"))
    assert values(config, *keys) == (True, "sequence", 2.0)


@pytest.mark.parametrize(
    ("override", "release"),
    [("rllm.algorithm.router_replay=R3", "0.9.1"), ("rllm.algorithm.rollout_correction.bypass_mode=true", "0.6.0")],
)
def test_a_setting_that_this_verl_lacks_is_a_loss(override, release):
    with pytest.raises(ConfigError, match=override.partition("=")[0]):
        synced(override, release=release)


@pytest.mark.verl
def test_the_installed_verl_takes_the_result():
    from verl.utils.config import omega_conf_to_dataclass

    overrides = ["rllm.algorithm.kl_beta=0.1", "rllm.algorithm.lr_schedule=cosine", f"{ACTOR}.use_dynamic_bsz=true"]
    config = sync_config(build(nest(RLLM), overrides).config, overrides, strict=True).config
    refuse_losses(config)
    actor = omega_conf_to_dataclass(config.actor_rollout_ref.actor)
    assert (actor.use_kl_loss, actor.kl_loss_coef, actor.optim.lr_scheduler_type) == (True, 0.1, "cosine")
