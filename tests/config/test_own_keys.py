"""The keys that `verl_compat.run` reads, and values and spellings that users get wrong."""

import warnings

import pytest

from verl_compat import ConfigError, VerlCompatWarning, detect
from verl_compat.config import build, refuse_losses, translate, translate_overrides

LIKE = "verl_compat.like"


@pytest.mark.parametrize(("given", "kept"), [(0.8, "0.8.0"), ("v0.6.1", "0.6.1"), ("${oc.env:A}", "${oc.env:A}")])
def test_like_is_kept_as_a_release(given, kept):
    result = translate({"verl_compat": {"like": given}}, source="0.6.1", target="0.9.1")
    assert result.config == {"verl_compat": {"like": kept}}
    assert [change for change in result.changes if change.kind != "default"] == []


@pytest.mark.parametrize("value", ["0.5.0", "0.7.2", "true"])
def test_like_takes_only_the_releases_that_run(value):
    with pytest.raises(ConfigError, match=r"0\.6\.0, 0\.6\.1, .*0\.9\.1"):
        translate_overrides([f"+{LIKE}={value}"], target="0.9.1")


def test_our_section_has_no_other_key():
    with pytest.raises(ConfigError, match=f"Did you mean {LIKE}"):
        translate_overrides(["+verl_compat.liek=0.6.1"], target="0.9.1", strict=True)
    with pytest.raises(ConfigError, match=f"Set {LIKE}"):
        translate_overrides(["+verl_compat=0.6.1"], target="0.9.1")


@pytest.mark.parametrize(("source", "count"), [("0.6.1", 1), ("0.4.0", 1), ("0.9.1", 0), (None, 0)])
def test_other_maths_is_one_change_and_no_loss(source, count):
    options = {"source": source, "target": "0.9.1", "strict": True}
    for result in (translate({}, **options), translate_overrides([], **options)):
        assert [(c.kind, c.lost) for c in result.changes if c.key == LIKE] == [("default", False)] * count


@pytest.mark.verl
def test_build_warns_once_of_other_maths():
    far = "0.6.0" if detect().release >= "0.8.0" else "0.9.1"
    with pytest.warns(VerlCompatWarning, match=LIKE) as caught:
        build(source=far)
    assert [warning.filename for warning in caught if LIKE in str(warning.message)] == [__file__]
    with warnings.catch_warnings():
        warnings.simplefilter("error", VerlCompatWarning)
        config = build(None, [f"{LIKE}={far}"], source=far).config
    assert config.verl_compat.like == far
    refuse_losses(config)


@pytest.mark.verl
@pytest.mark.usefixtures("quiet")
@pytest.mark.parametrize("source", [None, "0.6.1"])
def test_filter_groups_is_kept(source):
    groups = {"enable": True, "metric": "acc", "max_num_gen_batches": 3}
    config = build({"algorithm": {"filter_groups": groups}}, source=source, strict=True).config
    assert {name: config.algorithm.filter_groups[name] for name in groups} == groups
    refuse_losses(config)


@pytest.mark.verl
@pytest.mark.parametrize(
    ("wrong", "right"),
    [
        ("actor_rollout_ref.actor.ppo_epoch", "actor_rollout_ref.actor.ppo_epochs"),
        ("algorithm.filter_groups.enabel", "algorithm.filter_groups.enable"),
        ("verl_compt.like", LIKE),
    ],
)
def test_a_misspelt_key_gets_a_suggestion(wrong, right):
    with pytest.raises(ConfigError, match=f"Did you mean {right}"):
        build(None, [f"{wrong}=1"], strict=True)


@pytest.mark.verl
def test_numpy_values_become_pythons():
    import numpy as np

    given = {"actor_rollout_ref.actor.optim.lr": np.float64(0.5), "trainer.val_only": np.True_, "mine": np.arange(2)}
    for config in (build(given).config, translate(given).config):
        values = config["actor_rollout_ref"]["actor"]["optim"]["lr"], config["trainer"]["val_only"], config["mine"][1]
        assert [(type(value), value) for value in values] == [(float, 0.5), (bool, True), (int, 1)]
