"""The promises of `translate`, on settings drawn from each release's real keys."""

import copy
from functools import cache

import pytest
from hypothesis import HealthCheck, assume, given, settings, strategies as st

from verl_compat import ConfigError
from verl_compat.catalog import KNOWN_RELEASES, RELEASES, config_keys
from verl_compat.config import translate, translate_overrides
from verl_compat.config.decisions import CONVERTED
from verl_compat.config.dropped import is_switched_off
from verl_compat.config.interpolation import resolve
from verl_compat.config.moves import home, spellings
from verl_compat.config.overrides import parse_overrides, spelled
from verl_compat.config.schema import Schema
from verl_compat.config.state import TranslationState
from verl_compat.config.translation import schema_for
from verl_compat.config.tree import flatten, nest

pytestmark = pytest.mark.filterwarnings("ignore::verl_compat.VerlCompatWarning")
seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)

OWN = {"mine": {"flag": True, "list": [1, {"a": "${mine.flag}"}]}, "trainer": {"my_key": "x"}}
WORDS = {
    "strategy": ["fsdp2"],
    "use_legacy_worker_impl": ["enable", "disable"],
    "loss_type": ["reinforce"],
    "rollout_is_level": ["sequence", "geometric"],
    "rollout_is_mode": ["mask"],
    "loss_agg_mode": ["seq-mean-token-sum-norm"],
}


def values_for(key, defaults):
    name, default = key.rpartition(".")[2], resolve(key, defaults)
    if default is None:
        default = next((row[2] for row in config_keys.rows(key) if isinstance(row[2], int | float)), None)
    if name in WORDS:
        return st.sampled_from(WORDS[name])
    if isinstance(default, bool):
        return st.booleans()
    if name == "rollout_rs":
        return st.just("token" if f"{key}_threshold_lower" in defaults else "token_k1")
    if name == "rollout_is":
        return st.just("sequence")
    if isinstance(default, int | float) or "threshold" in name:
        return st.sampled_from([3, 0.25, 2.8])
    return st.just([5] if isinstance(default, list) else "text")


@cache
def live_keys(source, backend):
    schema = Schema(source, backend)
    keys = [
        key
        for key, default in schema.defaults.items()
        if not key.endswith(("_target_", "model_engine", ".strategy", "override_optimizer_config", "loop_class_name"))
        and default != {}
        and key not in config_keys.sections()
        and home(key, schema) == key
    ]
    drifting = [key for key in keys if spellings(key) or key in CONVERTED]
    return st.sampled_from(keys) | st.sampled_from(drifting)


@st.composite
def jobs(draw):
    """Settings, their release and a target. Half the keys are ones that drift; each is a name that is read."""
    source, backend = draw(st.sampled_from(KNOWN_RELEASES)), draw(st.sampled_from(["fsdp", "megatron"]))
    schema, keys = Schema(source, backend), live_keys(source, backend)
    chosen = draw(st.lists(keys, max_size=12, unique=True))
    flat = {key: draw(values_for(key, schema.defaults)) for key in chosen}
    flat["actor_rollout_ref.actor.strategy"] = backend
    return flat, source, draw(st.sampled_from(RELEASES))


def translated(config, source, target):
    try:
        return translate(config, source=source, target=target, strict=False)
    except ConfigError as error:
        assert "Keep one of them" in str(error)
        assume(False)


@seeded
@given(jobs())
def test_the_input_is_untouched_and_own_keys_pass_through(job):
    flat, source, target = job
    config = nest(flat, copy.deepcopy(OWN))
    before = copy.deepcopy(config)
    result = translated(config, source, target).config
    assert (result["mine"], result["trainer"]["my_key"]) == (OWN["mine"], "x")
    result["mine"]["list"].clear()
    assert config == before


@seeded
@given(jobs())
def test_twice_equals_once(job):
    flat, source, target = job
    once = translated(nest(flat), source, target).config
    for second_source in (source, target, None):
        assert translate(once, source=second_source, target=target, strict=False).config == once


@seeded
@given(jobs())
def test_a_round_trip_restores_what_was_not_reported_gone(job):
    flat, source, target = job
    there = translated(nest(flat), source, target)
    back = translated(there.config, target, source)
    gone = {c.key for c in there.changes if c.lost or c.kind in ("removed", "invalid")}
    state = TranslationState(flat, None, schema_for(flat, target, None))
    gone |= {key for key in flat if is_switched_off(state, key, is_whole_job=False)}
    restored, schema = flatten(back.config), Schema(source, flat["actor_rollout_ref.actor.strategy"])
    for key, value in flat.items():
        # Some releases read a setting under two names, and either may come back.
        names = [name.key for name in spellings(key) if schema.meets(name.live)] or [key]
        if key not in gone:
            assert value in [restored.get(name, schema.defaults.get(name)) for name in names], key


@seeded
@given(jobs(), st.data())
def test_references_keep_their_value(job, data):
    flat, source, target = job
    key = data.draw(st.sampled_from(sorted(flat)))
    result = translated(nest({**flat, "mine": f"${{{key}}}"}), source, target)
    assume(not any(c.key == key and c.kind in ("invalid", "meaning") for c in result.changes))
    assume(not any(name.words for name in spellings(key)))
    assert resolve("mine", flatten(result.config)) == flat[key]


@seeded
@given(jobs())
def test_strict_raises_exactly_when_something_is_lost(job):
    flat, source, target = job
    if any(change.lost for change in translated(nest(flat), source, target).changes):
        with pytest.raises(ConfigError):
            translate(nest(flat), source=source, target=target, strict=True)
    else:
        translate(nest(flat), source=source, target=target, strict=True)


@seeded
@given(jobs())
def test_overrides_get_a_plus_exactly_where_the_target_lacks_the_key(job):
    flat, source, target = job
    try:
        lines = [f"{key}={spelled(value)}" for key, value in flat.items()]
        result = translate_overrides(lines, source=source, target=target, strict=False)
    except ConfigError:
        assume(False)
    declared = Schema(target, flat["actor_rollout_ref.actor.strategy"]).defaults
    for override in parse_overrides(result.overrides):
        assert (override.prefix == "+") == (override.key not in declared), override.text


@pytest.mark.parametrize("variant", config_keys.VARIANTS)
def test_a_whole_default_config_is_unchanged_on_its_own_release(variant):
    for release in RELEASES:
        config = nest(config_keys.defaults(release, variant))
        result = translate(config, source=release, target=release)
        assert (result.config, result.changes) == (config, [])


@pytest.mark.parametrize("variant", ["fsdp", "megatron"])
@pytest.mark.parametrize("source", KNOWN_RELEASES)
def test_a_whole_default_config_drops_nothing_on_any_release(variant, source):
    for target in RELEASES:
        config = translate(nest(config_keys.defaults(source, variant)), source=source, target=target).config
        assert translate(config, source=target, target=target).config == config
