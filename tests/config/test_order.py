"""The order of keys changes neither the result nor the report."""

import random

import pytest

from verl_compat import ConfigError
from verl_compat.catalog import KNOWN_RELEASES, RELEASES, config_keys
from verl_compat.config import translate
from verl_compat.config.decisions import CONVERTED, OVERLONG, PENALTY, SPELLINGS
from verl_compat.config.tree import nest

pytestmark = pytest.mark.filterwarnings("ignore::verl_compat.VerlCompatWarning")
OLD_PENALTY = "reward_model.reward_kwargs.overlong_buffer_cfg"
FAMILIES = [
    *([name.key for name in row] for row in SPELLINGS),
    *[[*CONVERTED, "algorithm.rollout_is_threshold", "critic.checkpoint.save_contents"]] * 10,
    *[[f"{OVERLONG}.enable", f"{OVERLONG}.len", OLD_PENALTY, f"{PENALTY}.len", "reward_model.reward_manager"]] * 10,
]


def outcome(items, source, target):
    try:
        result = translate(nest(dict(items)), source=source, target=target, strict=False)
    except ConfigError:
        return None
    return result.config, {(change.key, change.kind, change.lost) for change in result.changes}


def test_any_order_gives_the_same(seeds=range(400)):
    for draw in map(random.Random, seeds):
        keys = [key for family in draw.sample(FAMILIES, 2) for key in draw.sample(family, min(len(family), 4))]
        keys = [f"{key}.own" if key in config_keys.sections() else key for key in keys if draw.random() < 0.8]
        values = [None, 2, "dapo", "token", True, f"${{{OVERLONG}}}"]
        items = [(key, draw.choice([*values, *config_keys.all_defaults(key) * 2])) for key in dict.fromkeys(keys)]
        items = [item for item in items if not any(key.startswith(f"{item[0]}.") for key in keys)]
        releases = draw.choice([None, *KNOWN_RELEASES]), draw.choice(RELEASES)
        assert outcome(items, *releases) == outcome(items[::-1], *releases), (items, releases)


@pytest.mark.parametrize("step", [1, -1])
def test_the_penalty_takes_the_place_of_a_reference_to_it(step):
    items = [(OLD_PENALTY, f"${{{OVERLONG}}}"), (f"{OVERLONG}.len", 16), ("mine", f"${{{OVERLONG}.len}}")]
    config, _ = outcome(items[::step], None, "0.9.1")
    assert config == nest({f"{PENALTY}.len": 16, "mine": f"${{{PENALTY}.len}}"})


@pytest.mark.parametrize("step", [1, -1])
def test_a_key_whose_new_section_holds_a_value_is_dropped_aloud(step):
    config, changes = outcome([(OLD_PENALTY, "unset"), (f"{OVERLONG}.len", 16)][::step], None, "0.9.1")
    assert config == nest({PENALTY: "unset"})
    assert (f"{OVERLONG}.len", "invalid", True) in changes


@pytest.mark.parametrize("step", [1, -1])
def test_a_key_that_is_a_value_and_a_section_is_refused(step):
    with pytest.raises(ConfigError, match="set twice"):
        translate(dict([("trainer.mine", 1), ("trainer", {"mine": {"a": 2}})][::step]), target="0.9.1")
