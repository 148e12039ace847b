import pytest

from verl_compat.catalog import config_keys
from verl_compat.config import decisions, removals
from verl_compat.config.history import history, keys_without_decision, known_keys


def test_every_key_that_went_away_has_a_decision():
    assert keys_without_decision() == []


def test_a_missing_decision_is_found(monkeypatch):
    monkeypatch.delitem(removals._GONE, "data.sampler")
    assert keys_without_decision() == ["data.sampler.class_name", "data.sampler.class_path"]


def test_decisions_about_values_name_real_keys():
    keys = {row.key for row in (*decisions.UNREAD, *decisions.VALUES, *decisions.MEANINGS)}
    assert keys - config_keys.all_keys().keys() == {"checkpoint_engine.backend"}


def test_no_name_belongs_to_two_settings():
    keys = [name.key for row in decisions.SPELLINGS for name in row]
    assert len(keys) == len(set(keys))


@pytest.mark.parametrize(
    ("key", "line"),
    [
        ("actor_rollout_ref.rollout.max_num_seqs", "Default 1024 in 0.4.1 to 0.8.0."),
        ("critic.model.fsdp_config", "verl reads it as critic.model.fsdp_config in 0.4.1 to 0.7.1."),
        ("actor_rollout_ref.actor.freeze_vision_tower", "It has no effect with the engine workers."),
        ("data.sampler.class_path", "Where it is missing: Curriculum samplers are gone."),
    ],
)
def test_history(key, line):
    assert any(told.startswith(line) for told in history(key))


def test_every_known_key_has_a_history_and_others_have_none():
    assert all(history(key) for key in known_keys())
    assert history("no.such.key") == []
