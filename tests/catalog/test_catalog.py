from pathlib import Path

import pytest

from verl_compat import ConfigError
from verl_compat.catalog import (
    KNOWN_RELEASES,
    RELEASES,
    decisions,
    history,
    parse_release,
    releases as catalog_releases,
    span,
)
from verl_compat.catalog.releases import DATA, pins_file, read_ranges, write_ranges
from verl_compat.catalog.stable_names import STABLE_NAMES
from verl_compat.catalog.stored import api
from verl_compat.installed import traits

# What twelve public projects import from verl, and the releases on which each import resolves.
IMPORTS = [line.split("\t") for line in (Path(__file__).parents[1] / "data/imports.tsv").read_text().splitlines()]


@pytest.mark.wheels
def test_the_data_is_what_the_wheels_give():
    from generate import generate

    stale = [name for name, text in generate().items() if (DATA / name).read_text("utf-8") != text]
    assert not stale, "run `nox -s catalog`"


def test_the_decisions_that_are_read_are_the_curated_ones():
    from generate import decisions_as_json

    assert (DATA / "decisions.json").read_text("utf-8") == decisions_as_json(), "run `nox -s catalog`"


def test_everything_that_went_away_has_a_decision():
    assert len(list(decisions.departures())) > 500
    assert decisions.without_decision() == []


def test_a_departure_with_no_row_is_noticed(monkeypatch):
    rows = {key: row for key, row in decisions.rows().items() if row.path != "verl.interactions"}
    monkeypatch.setattr(decisions, "rows", lambda: rows)
    assert ("0.8.0", "verl.interactions.base:BaseInteraction") in decisions.without_decision()


def test_decisions_speak_of_things_that_exist():
    for row in decisions.rows().values():
        assert api(KNOWN_RELEASES[KNOWN_RELEASES.index(row.release) - 1]).find(row.path), row
        assert row.successor is None or api(row.release).find(row.successor), row
        assert row.kind == "identical" or row.note, row


def test_the_catalog_agrees_with_what_real_projects_can_import():
    assert len(IMPORTS) == 478
    for module, name, releases in IMPORTS:
        path = f"{module}:{name}" if name else module
        assert [release for release in history.releases_with(path) if release in RELEASES] == releases.split(), path


def test_signatures_follow_re_exports_and_inheritance():
    trainer = "verl.trainer.ppo.ray_trainer:RayPPOTrainer"
    assert "reward_fn" in api("0.7.0").signature(trainer).parameters
    assert "reward_fn" not in api("0.7.1").signature(trainer).parameters
    inherited = api("0.9.1").find("verl.experimental.separation.ray_trainer:SeparateRayPPOTrainer._validate")
    assert inherited.path == f"{trainer}._validate"
    assert api("0.6.0").find("verl:DataProto").path == "verl.protocol:DataProto"


@pytest.mark.parametrize(
    ("path", "release", "expected"),
    [
        ("verl.trainer.main_ppo:create_rl_dataset", "0.9.1", "verl.trainer.ppo.utils:create_rl_dataset"),
        ("verl.trainer.ppo.utils:create_rl_dataset", "0.6.0", "verl.trainer.main_ppo:create_rl_dataset"),
        ("verl.utils.reward_score.math:remove_boxed", "0.9.1", "verl.utils.reward_score.math_reward:remove_boxed"),
        (
            "verl.workers.roles.utils.padding:no_padding_2_padding",
            "0.9.1",
            "verl.workers.utils.padding:no_padding_2_padding",
        ),
        ("verl.workers.rollout.utils:get_free_port", "0.7.1", None),
        ("verl.workers.fsdp_workers:ActorRolloutRefWorker", "0.8.0", None),
        ("verl.utils.profiler.profile:Profiler", "0.7.1", None),
        # Renamed in 0.7.0, and given another constructor in 0.7.1.
        ("verl.experimental.reward.reward_loop.base:RewardLoopManagerBase", "0.7.1", None),
    ],
)
def test_only_the_same_contract_is_equivalent(path, release, expected):
    assert history.equivalent(path, release) == expected


@pytest.mark.parametrize(
    ("ranges", "releases"),
    [("0.7.0", "0.7.0"), ("-0.5.0", "0.4.1 0.5.0"), ("0.6.0-0.6.1,0.8.0-0.8.0", "0.6.0 0.6.1 0.8.0")],
)
def test_ranges(ranges, releases):
    assert read_ranges(ranges) == set(releases.split()) == read_ranges(write_ranges(releases.split(), KNOWN_RELEASES))
    assert read_ranges("0.6.0-") == set(RELEASES)


@pytest.mark.parametrize(
    ("name", "trait"), [("LEGACY_WORKERS",) * 2, ("ENGINE_WORKERS",) * 2, ("REWARD_SECTION", "AWAITS_REWARD_FUNCTIONS")]
)
def test_a_generation_has_the_releases_that_have_its_probe(name, trait):
    probe = getattr(traits, trait).probe
    assert read_ranges(getattr(catalog_releases, name)) == set(history.releases_with(probe))


def test_aliases_lead_to_stable_names_or_paths():
    assert set(decisions.SAME_CONTRACT.values()) <= STABLE_NAMES.keys()
    assert all(":" in place for places in decisions.ALIASES.values() for place in places)


def test_releases_in_words():
    assert span(["0.9.1", "0.6.0", "0.6.1", "0.7.0"]) == "0.6.0 to 0.7.0, 0.9.1"
    assert [parse_release(text) for text in ("v0.7.1", " 0.8 ", 0.9)] == ["0.7.1", "0.8.0", "0.9.0"]
    with pytest.raises(ConfigError, match="Choose from"):
        parse_release("0.7.2")


def test_each_release_that_runs_has_exact_pins():
    for release in RELEASES:
        lines = pins_file(release).read_text().splitlines()
        assert "torch==2.13.0" in lines
        assert all("==" in line.partition(";")[0] for line in lines)
    with pytest.raises(ConfigError, match="migrate from"):
        pins_file("0.5.0")
