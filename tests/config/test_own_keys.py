"""The keys that `verl_compat.run` reads, and values and spellings that users get wrong."""

import pytest

from verl_compat import ConfigError, VerlCompatWarning, detect
from verl_compat.catalog.maths import SOURCE_KEY, SOURCE_VARIABLE
from verl_compat.config import build, refuse_losses, translate, translate_overrides
from verl_compat.config.building import rebuild
from verl_compat.config.typos import is_typo

LIKE = "verl_compat.like"


@pytest.mark.parametrize(
    ("given", "kept"), [(0.8, "0.8.0"), ("v0.6.1", "0.6.1"), ("stable", "stable"), ("${oc.env:A}", "${oc.env:A}")]
)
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
@pytest.mark.sampled("0.6.1", "0.9.1")
def test_build_records_the_source_once(recwarn):
    config = build(source="0.7.0").config
    assert config.verl_compat == {"source": "0.7.0"}
    assert build(config, source=detect().release).config.verl_compat == rebuild(config, []).verl_compat
    assert "verl_compat" not in rebuild(build().config, [])
    assert not [warning for warning in recwarn if LIKE in str(warning.message)]


def test_the_source_must_be_a_release_and_what_was_settled_passes():
    own = {"verl_compat": {"source": "0.5.0", "settled": {"any": {"thing": 1}}}}
    assert translate(own, target="0.9.1").config == own
    with pytest.raises(ConfigError, match=f"{SOURCE_KEY}.*not a known verl release"):
        translate({"verl_compat": {"source": "0.7.2"}}, target="0.9.1")


@pytest.mark.verl
@pytest.mark.sampled("0.6.1", "0.9.1")
def test_the_sources_defaults_are_pinned_however_it_is_named(monkeypatch):
    far, theirs, ours = ("0.6.1", 1024, 256) if detect().release >= "0.9.0" else ("0.9.1", 256, 1024)
    side = "actor_rollout_ref.rollout.multi_turn.tool_response_truncate_side=left"

    def rollout(*overrides, **options):
        return build(None, overrides, **options).config.actor_rollout_ref.rollout

    assert rollout(source=far).max_num_seqs == rollout(f"{SOURCE_KEY}={far}").max_num_seqs == theirs
    assert rollout().max_num_seqs == rollout(source=far, pin_defaults=False).max_num_seqs == ours
    monkeypatch.setenv(SOURCE_VARIABLE, far)
    under_run = rollout(side, "actor_rollout_ref.rollout.multi_turn.enable=true")
    assert (under_run.max_num_seqs, under_run.multi_turn.tool_response_truncate_side) == (theirs, "left")
    monkeypatch.setenv(SOURCE_VARIABLE, "installed")
    assert rollout().max_num_seqs == ours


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


def test_a_typo_is_known_without_its_message():
    overrides = ["+verl_compat.liek=0.6.1", "actor_rollout_ref.rollout.mode=sync"]
    with pytest.warns(VerlCompatWarning):
        changes = translate_overrides(overrides, target="0.9.1", strict=False).changes
    assert [(change.kind, is_typo(change)) for change in changes] == [("invalid", True), ("invalid", False)]


def test_the_time_for_a_save_is_kept_if_it_is_a_number():
    assert translate({"verl_compat": {"save_seconds": 90}}, target="0.9.1").config == {
        "verl_compat": {"save_seconds": 90}
    }
    with pytest.raises(ConfigError, match="number of seconds"):
        translate({"verl_compat": {"save_seconds": "long"}}, target="0.9.1")
