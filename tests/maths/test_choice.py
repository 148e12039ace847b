"""Whose maths a job gets, what that changes in its workers, and what it refuses."""

import json
import random
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

from verl_compat import ConfigError
from verl_compat.catalog import RELEASES
from verl_compat.catalog.maths import KEY, SOURCE_KEY, SOURCE_VARIABLE, maths_of
from verl_compat.checkpoints import record
from verl_compat.job_config import like as job_config_like
from verl_compat.maths import choice, correction, order
from verl_compat.maths.changes import Changes, changes_for
from verl_compat.maths.plan import NORM_MODE, gspo_mode

ACTOR, CORRECTION = "actor_rollout_ref.actor", "algorithm.rollout_correction"
LOSS = f"{ACTOR}.policy_loss.loss_mode"


@pytest.fixture
def settled(catalogued_job, tmp_path):
    def settle(release, given=()):
        config = catalogued_job(release, {"trainer.default_local_dir": str(tmp_path / "saved"), **dict(given)})
        job_config_like.prepare(config, resumes=True)
        return config

    return settle


@pytest.fixture
def saved(tmp_path):
    (folder := tmp_path / "saved/global_step_2").mkdir(parents=True)
    (folder.parent / "latest_checkpointed_iteration.txt").write_text("2")
    return folder


def changes(config, role="actor"):
    return changes_for(config, choice.chosen(config), role)


def test_stable_is_frozen():
    assert sorted(rule.name for rule in maths_of("stable").rules) == [
        "BALANCES_WORKLOADS",
        "FIXED_MINI_BATCHES",
        "GSPO_READS_OTHER_MODES",
        "NORM_IS_MEAN_OF_RESPONSES",
        "PICKS_BY_MINI_BATCH",
        "RETURNS_CROSS_TOOL_TOKENS",
        "STATEFUL_SAMPLER",
        "WEIGHS_OWN_MEANS",
        "WHOLE_BATCH_POLICY_LOSS",
        "WHOLE_BATCH_VALUE_LOSS",
    ]


@pytest.mark.parametrize(
    ("given", "variable", "like"),
    [
        ({}, "", "stable"),
        ({SOURCE_KEY: "0.6.1"}, "", "0.6.1"),
        ({SOURCE_KEY: "0.4.1"}, "", "0.6.0"),
        ({}, "0.7.1", "0.7.1"),
        ({}, "installed", "installed"),
        ({SOURCE_KEY: "0.6.1"}, "installed", "0.6.1"),
        ({SOURCE_KEY: "0.6.1", KEY: "stable"}, "", "stable"),
        ({SOURCE_KEY: "0.9.1", "trainer.use_v1": False}, "", "installed"),
    ],
)
def test_a_new_job(settled, monkeypatch, given, variable, like):
    monkeypatch.setenv(SOURCE_VARIABLE, variable)

    assert OmegaConf.select(settled("0.9.1", given), KEY) == like


@pytest.mark.parametrize(
    ("first", "given", "second", "like"),
    [
        ("0.9.1", {}, "0.6.1", "stable"),
        ("0.9.1", {KEY: "0.6.1"}, "0.9.1", "0.6.1"),
        ("0.6.1", {KEY: "installed"}, "0.6.1", "installed"),
        ("0.6.1", {KEY: "installed"}, "0.9.1", "0.6.1"),
        ("0.7.1", {KEY: "installed", "trainer.use_legacy_worker_impl": "disable"}, "0.9.1", "0.8.0"),
    ],
)
def test_a_checkpoints_record_comes_before_the_source(settled, saved, first, given, second, like):
    record.write(saved, settled(first, {**given, "trainer.resume_mode": "disable"}))

    assert OmegaConf.select(settled(second, {SOURCE_KEY: "0.7.0"}), KEY) == like
    assert OmegaConf.select(settled(second, {KEY: "0.8.0"}), KEY) == "0.8.0"


def test_a_checkpoint_that_appears_after_the_choice_does_not_change_its_maths_in_silence(settled, saved):
    late = saved.parent.rename(saved.parent.with_name("late"))
    new, chosen = settled("0.9.1"), settled("0.9.1", {KEY: "0.8.0"})
    job_config_like.refuse_late_checkpoint(new)
    record.write(late / saved.name, settled("0.9.1", {KEY: "0.6.1"}))
    late.rename(saved.parent)

    with pytest.raises(ConfigError, match=rf"joined the cluster.*\+{KEY}=0\.6\.1"):
        job_config_like.refuse_late_checkpoint(new)
    job_config_like.refuse_late_checkpoint(chosen)
    job_config_like.refuse_late_checkpoint(settled("0.9.1"))


def test_a_checkpoint_with_no_record(settled, saved):
    assert [settled("0.9.1", given).verl_compat.like for given in ({}, {SOURCE_KEY: "0.6.1"})] == ["installed", "0.6.1"]

    (saved / "data.pt").write_bytes(b"a pickle with the entry verl_compat")

    assert [settled("0.9.1", given).verl_compat.like for given in ({}, {SOURCE_KEY: "0.9.1"})] == ["installed", "0.9.1"]
    with pytest.raises(ConfigError, match=rf"does not record its maths.*Set {KEY}"):
        settled("0.9.1", {SOURCE_KEY: "0.6.1"})


@pytest.mark.parametrize("text", ["", "[]", '{"format": 3}', json.dumps({"format": 4, "maths": "stable"})])
def test_a_record_that_cannot_be_read_is_named(settled, saved, text):
    (saved / record.FILE).write_text(text)

    with pytest.raises(ConfigError, match=record.FILE):
        settled("0.9.1")


@pytest.mark.parametrize(
    ("release", "given", "is_patched"),
    [
        ("0.9.1", {}, False),
        ("0.8.0", {}, False),
        ("0.7.1", {}, True),
        ("0.9.1", {f"{ACTOR}.loss_agg_mode": NORM_MODE}, False),
        ("0.9.1", {LOSS: "geo_mean"}, True),
        ("0.9.1", {LOSS: "gspo"}, True),
        ("0.9.0", {LOSS: "gspo"}, False),
        ("0.9.1", {LOSS: "gspo", f"{ACTOR}.loss_agg_mode": "seq-mean-token-mean"}, False),
        *((release, {SOURCE_KEY: release, LOSS: "geo_mean"}, False) for release in RELEASES),
    ],
)
def test_workers_are_patched_only_where_a_rule_differs(settled, release, given, is_patched):
    assert (changes(settled(release, given)) != Changes()) == is_patched


@pytest.mark.parametrize("special", [{f"{ACTOR}.strategy": "veomni"}, {"distillation.enabled": True}])
def test_a_job_is_refused_only_where_a_rule_bears_on_it(settled, special):
    assert settled("0.9.1", special).verl_compat.like == "stable"
    with pytest.raises(ConfigError, match=r"takes its own mean.*like=installed"):
        settled("0.9.1", {**special, LOSS: "geo_mean"})


def test_stable_reads_the_settings_that_0_9_overrides(settled):
    given = {"critic.enable": True, "critic.ppo_micro_batch_size_per_gpu": 2, "trainer.balance_batch": False}
    config = settled("0.9.1", {**given, f"{ACTOR}.loss_agg_mode": NORM_MODE, "data.max_response_length": 77})

    assert not config.trainer.balance_batch
    assert changes(config, "critic").micro_batches.rows_per_rank == 2
    assert config.actor_rollout_ref.actor.loss_scale_factor == config.critic.loss_scale_factor == 77
    assert [gspo_mode(maths_of("stable"), mode) for mode in ("token-mean", NORM_MODE)] == [
        "seq-mean-token-mean",
        NORM_MODE,
    ]


@pytest.mark.parametrize(
    ("release", "given"),
    [
        ("0.6.0", {"algorithm.rollout_is": True, "algorithm.rollout_is_threshold": 2.0}),
        ("0.6.1", {f"{CORRECTION}.rollout_rs": "token"}),
        ("0.7.1", {f"{CORRECTION}.bypass_mode": True}),
        ("0.8.0", {f"{CORRECTION}.rollout_is": "token"}),
    ],
)
def test_a_correction_gets_the_rollouts_log_probs(settled, release, given):
    assert not settled(release).actor_rollout_ref.rollout.calculate_log_probs
    assert settled(release, given).actor_rollout_ref.rollout.calculate_log_probs


def test_bypass_mode_reaches_the_workers_or_is_refused(settled):
    bypass, reinforce = {f"{CORRECTION}.bypass_mode": True}, {f"{CORRECTION}.loss_type": "reinforce"}

    assert correction.for_workers(settled("0.9.1", {**bypass, LOSS: "gspo"})) is None
    assert changes(settled("0.9.1", bypass | reinforce)).correction["loss_type"] == "reinforce"
    assert changes(settled("0.7.1", {**bypass, KEY: "installed"})).reads_old_log_probs
    with pytest.raises(ConfigError, match="loss_mode=gspo"):
        settled("0.9.1", {**bypass, **reinforce, LOSS: "gspo"})


@pytest.mark.verl
@pytest.mark.parametrize("seed", range(8))
def test_the_mini_batches_do_not_depend_on_the_ranks(catalogued_job, seed):
    import verl.utils.seqlen_balancing  # noqa: F401 (before the fixture hides the installed verl)

    chance = random.Random(seed)
    lengths, sizes = chance.choices(range(1, 50), k=48), {"actor": chance.choice([2, 6]), "critic": 4}
    given = {f"{ACTOR}.ppo_mini_batch_size": sizes["actor"], "critic.ppo_mini_batch_size": 4}
    config = catalogued_job("0.9.1", {**given, "actor_rollout_ref.rollout.n": 4, f"{ACTOR}.shuffle": seed > 3})
    job_config_like.prepare(config)
    maths = choice.chosen(config)

    def mini_batches(ranks, role):
        group = SimpleNamespace(_dispatch_info={"actor": list(range(ranks))})
        rows, _ = order.deal(lengths, dict.fromkeys(sizes, group), config, maths, balanced=seed % 2)
        share, size = 48 // ranks, sizes[role] * 4 // ranks
        starts = range(0, share, size)
        return [{row for rank in range(ranks) for row in rows[rank * share + at :][:size]} for at in starts]

    for role in sizes:
        assert mini_batches(1, role) == mini_batches(2, role) == mini_batches(4, role)
    assert (mini_batches(2, "critic")[0] == set(range(16))) == (seed <= 3)
