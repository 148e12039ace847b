"""A trait is right on each wheel, and tells "not yet" from "no longer" on any other verl."""

import pytest
from packaging.version import Version

from verl_compat import detect
from verl_compat.catalog.releases import read_ranges
from verl_compat.installed import traits
from verl_compat.installed.detection import Installation
from verl_compat.installed.traits import Change, Part, State

TRAITS = {name: trait for name, trait in vars(traits).items() if isinstance(trait, traits.Trait)}
LEFT_OUT_OF_WHEELS = {
    "0.7.0": {"REWARD_ROUTER"},
    "0.7.1": {"REWARD_ROUTER", "ASYNC_TRAINER", "ASYNC_TRAINER_TAKES_PROCESSOR", "ROLLOUTER_TAKES_ROLES"},
}


@pytest.mark.verl
def test_each_trait_is_present_on_the_releases_that_it_names():
    release = detect().release
    declared = {name for name, trait in TRAITS.items() if release in read_ranges(trait.releases)}

    present = {name for name, trait in TRAITS.items() if trait.state is State.PRESENT}

    assert present == declared - LEFT_OUT_OF_WHEELS.get(release, set())


@pytest.mark.parametrize(
    ("version", "most_like", "state"),
    [
        ("0.7.1", "0.7.1", State.NOT_YET),
        ("0.8.0.dev", "0.8.0", State.NOT_YET),
        ("0.8.0", "0.8.0", State.NO_LONGER),
        ("0.9.0.dev", "0.9.0", State.NO_LONGER),
        ("0.10.0", "0.9.1", State.NO_LONGER),
        ("3.0.0", "0.6.1", State.NOT_YET),  # a fork with its own numbers
    ],
)
def test_a_missing_probe_is_dated_by_the_nearest_release(monkeypatch, tmp_path, version, most_like, state):
    verl = Installation(tmp_path / "verl", Version(version))
    verl.release = most_like
    monkeypatch.setattr(traits, "detect", lambda: verl)
    monkeypatch.setattr(traits.lookup, "exists", lambda path: False)
    change, part = Change("verl.gone", "0.8.0-"), Part("verl.gone", "0.8.0-")

    assert (change.state, part.state) == (state, state)
    assert (bool(change), bool(part)) == (state is State.NO_LONGER, False)
