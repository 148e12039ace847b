"""Values and references at the edges of what translation accepts."""

from fractions import Fraction

import pytest

from verl_compat import ConfigError
from verl_compat.catalog import config_keys
from verl_compat.config import translate, translate_overrides
from verl_compat.config.interpolation import resolve
from verl_compat.config.overrides import apply_overrides
from verl_compat.config.tree import flatten, nest

pytestmark = pytest.mark.usefixtures("quiet")

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"


def run(flat, source, target):
    result = translate(nest(flat), source=source, target=target, strict=False)
    return flatten(result.config), {change.key: change for change in result.changes if change.kind != "default"}


def test_the_reward_managers_class_is_reported_as_moved():
    old, new = "reward_model.reward_loop_class_name", "reward.reward_manager.name"
    values, changes = run({old: "Mine"}, "0.7.0", "0.8.0")
    assert (values, changes[old].to) == ({new: "Mine"}, (new,))


def test_of_two_defaults_for_one_setting_the_one_that_the_source_reads_is_carried():
    values, _ = run(dict(config_keys.defaults("0.7.0", "fsdp")), "0.7.0", "0.9.1")
    assert values["reward.reward_manager.name"] == "naive"


def test_a_second_name_is_left_out_where_the_target_would_reject_it():
    values, changes = run({f"{ACTOR}.fsdp_config.strategy": "fsdp2"}, "0.7.1", "0.5.0")
    assert values == {f"{ACTOR}.strategy": "fsdp2"}
    assert not any(change.lost for change in changes.values())


@pytest.mark.parametrize(("given", "number"), [("3", 3), ("1e-3", 0.001), (Fraction(3, 2), 1.5)])
def test_a_number_keeps_its_value_and_a_whole_one_stays_whole(given, number):
    (value,) = run({f"{ACTOR}.optim.lr": given}, "0.8.0", "0.8.0")[0].values()
    assert (value, type(value)) == (number, type(number))


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_unread_micro_batch_size_is_a_loss_unless_batches_are_dynamic(dynamic):
    key = f"{ACTOR}.ppo_micro_batch_size"
    _, changes = run({key: 4, f"{ACTOR}.use_dynamic_bsz": dynamic}, "0.6.1", "0.8.0")
    assert changes[key].lost is not dynamic


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_only_the_meaning_of_max_model_len_depends_on_the_engine(engine):
    length = f"{ROLLOUT}.max_model_len"
    _, changes = run({f"{ROLLOUT}.name": engine, length: 4}, "0.6.1", "0.9.1")
    assert changes.keys() == ({length} if engine == "vllm" else set())


@pytest.mark.parametrize(("release", "refused"), [("0.6.1", False), ("0.8.0", True)])
def test_engine_workers_need_both_batches_dynamic_or_neither(release, refused):
    key = f"{ROLLOUT}.log_prob_use_dynamic_bsz"
    _, changes = run({f"{ACTOR}.use_dynamic_bsz": True, key: False}, release, release)
    assert (key in changes and changes[key].lost) is refused


@pytest.mark.parametrize(
    ("text", "value"),
    [("${gone}", "${gone}"), ("${oc.select:gone,7}", 7), ("${oc.select:gone,${b}}", 2), ("${oc.select:b,7}", 2)],
)
def test_a_reference_to_a_missing_key_takes_its_fallback(text, value):
    assert resolve("a", {"a": text, "b": 2}) == value


def test_an_override_replaces_the_setting_under_any_of_its_names():
    values = {"custom_reward_function.path": "old.py", "data.train_files": ["a", "b"], "trainer.nnodes": 2}
    overrides = ["reward.custom_reward_function.path=new.py", "data.train_files.1=c", "hydra.run.dir=."]

    explicit = apply_overrides(values, overrides)

    changed = {"reward.custom_reward_function.path": "new.py", "data.train_files": ["a", "c"]}
    assert (values, explicit) == ({**changed, "trainer.nnodes": 2}, set(changed))


@pytest.mark.parametrize("override", ["data=gsm8k", "trainer.nnodes=1,2"], ids=["a group", "a sweep"])
def test_an_override_that_is_not_one_value_cannot_be_applied(override):
    with pytest.raises(ConfigError, match=override):
        apply_overrides({}, [override])


def test_one_string_is_not_taken_for_a_list_of_overrides():
    with pytest.raises(ConfigError, match=r"trainer\.nnodes=1"):
        translate_overrides("trainer.nnodes=1", target="0.8.0")


def test_an_override_for_hydra_itself_passes_through():
    overrides = ["hydra.searchpath=[pkg://mine]", "hydra.run.dir=."]
    assert list(translate_overrides(overrides, source="0.6.1", target="0.8.0").overrides) == overrides
