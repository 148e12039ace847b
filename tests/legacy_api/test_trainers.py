"""Trainers that were written for an older verl, unedited, on the installed one."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import trained
from trained import GAP, logged

from older_jobs import copy_trainer, in_older_spelling
from verl_compat.installed.source import Source
from verl_compat.testing import engines

PROJECT = Path(__file__).with_name("older")
#: A clone of verl's repository, with its tags. The recipes are in no wheel.
CLONE = "VERL_COMPAT_VERL_CLONE"
OVERRIDE = re.compile(r"[^-].*=")
MAIN, ASYNC = "verl.trainer.main_ppo", "actor_rollout_ref.rollout.mode=async"

pytestmark = pytest.mark.cluster


@pytest.fixture
def train(cpu_cluster, tmp_path):
    from verl_compat.testing import tiny_overrides

    if not Source("0.6.1").can_be_adapted:
        pytest.skip("this verl still has the legacy workers")

    def train(source, *command, folder=PROJECT):
        words = tiny_overrides(tmp_path, rollout="vllm" if engines.is_installed("vllm") else "cpu")
        words = in_older_spelling(words, source)
        words += ["actor_rollout_ref.actor.use_kl_loss=True", f"hydra.run.dir={tmp_path}"]
        program, more = [word for word in command if not OVERRIDE.match(word)], list(filter(OVERRIDE.match, command))
        run = [sys.executable, "-m", "verl_compat", "run", "--from", source, *program, *words, *more]
        result = trained.run_job(run, cpu_cluster, folder)
        assert f"the trainer, workers and config of verl {source}" in result.stderr
        return result

    return train


def assert_trained(result, gap="training/rollout_probs_diff_max", most=GAP):
    trained.assert_trained(*(logged(result.stdout, name) for name in ("actor/grad_norm", "actor/kl_loss", gap)), most)


@pytest.mark.sampled("0.9.1")
def test_a_loop_of_its_own_trains_on_fresh_weights(train, tmp_path):
    result = train("0.6.1", "own_loop.py", "algorithm.adv_estimator=gae", "trainer.n_gpus_per_node=1")
    steps = [json.loads(line) for line in re.findall(r"^STEP (.*)", result.stdout, re.MULTILINE)]
    print(steps)
    assert len(steps) == 3
    assert min(step[f"{role}/grad_norm"] for step in steps for role in ("actor", "critic")) > 0
    assert steps[0]["actor/kl_loss"] < 1e-4 < steps[-1]["actor/kl_loss"]
    assert max(step["gap"] for step in steps) < GAP
    assert steps[0]["actor/lr"] == 0.02
    assert min(step["least_score"] for step in steps) >= 2
    validation = json.loads(re.findall(r"^VALIDATION (.*)", result.stdout, re.MULTILINE)[0])
    assert validation["val-core/letters/reward/mean@1"] >= 2
    assert {"actor", "critic", "data.pt"} <= set(os.listdir(tmp_path / "checkpoints" / "global_step_3"))


@pytest.mark.full
@pytest.mark.parametrize("source", ["0.6.1", "0.7.0", "0.7.1"])
def test_verl_loop_trains_a_subclass_of_the_worker_with_the_older_maths(train, source):
    warm_up = "actor_rollout_ref.actor.optim.lr_warmup_steps=1"
    result = train(source, "own_runner.py", warm_up, "trainer.test_freq=3")
    assert_trained(result)
    assert "BUILT actor_rollout" in result.stdout
    # The legacy workers log the rate of this step, and the engine workers that of the next.
    assert logged(result.stdout, "actor/lr") == [0, 0.01, 0.01]
    assert re.search(r"val-\w+/letters/reward/mean@1", result.stdout)


@pytest.mark.sampled("0.8.0")
def test_verl_entry_point_keeps_its_batch_reward(train):
    reward = [f"custom_reward_function.path={PROJECT}/plug_ins.py", "custom_reward_function.name=score_batch"]
    result = train("0.6.1", "-m", MAIN, "--config-path=config", *reward, "reward_model.reward_manager=batch")
    assert_trained(result)
    # Each score tells the size of the batch that the function got.
    assert {int(score) for score in logged(result.stdout, "critic/score/min")} == {16}


@pytest.mark.full
def test_verl_entry_point_keeps_its_agent_loop(train):
    agent = "actor_rollout_ref.rollout.agent"
    loop = [f"{agent}.agent_loop_config_path={PROJECT}/conf/loops.yaml", f"{agent}.default_agent_loop=one_turn"]
    result = train("0.6.1", "-m", MAIN, ASYNC, *loop)
    assert_trained(result)
    assert logged(result.stdout, "num_turns/mean") == [7, 7, 7]


@pytest.mark.full
def test_a_job_resumes_at_its_place_in_shuffled_data(train, tmp_path):
    job = ["own_runner.py", "data.shuffle=True", "data.seed=3", "data.train_batch_size=16", "trainer.save_freq=2"]
    job += ["actor_rollout_ref.rollout.n=2", f"trainer.rollout_data_dir={tmp_path}/seen"]
    train("0.6.1", *job, "trainer.total_training_steps=2")
    steps = logged(train("0.6.1", *job, "trainer.total_training_steps=4").stdout, "training/global_step")
    assert steps == [3, 4]
    lines = [line for file in (tmp_path / "seen").iterdir() for line in file.read_text().splitlines()]
    assert len({json.loads(line)["input"] for line in lines}) == 64

    # By itself, verl repeats the first order after a checkpoint at the end of an epoch.
    train("0.6.1", *job, "trainer.total_training_steps=5", "trainer.total_epochs=2")
    first, fifth = (
        {json.loads(line)["input"] for line in (tmp_path / f"seen/{step}.jsonl").read_text().splitlines()}
        for step in (1, 5)
    )
    assert len(fifth) == 16 and fifth != first
    with pytest.raises(AssertionError, match="the data was shuffled then, and is not now"):
        train("0.6.1", *job, "trainer.total_training_steps=6", "trainer.total_epochs=2", "data.shuffle=False")


@pytest.mark.full
def test_waking_the_replicas_brings_the_new_weights(train):
    result = train("0.6.1", "own_client.py", ASYNC, "trainer.n_gpus_per_node=2")
    before, unchanged, after = map(float, re.findall(r"^SERVED (.*)", result.stdout, re.MULTILINE)[0].split())
    assert before == pytest.approx(unchanged, abs=1e-4)
    assert abs(after - before) > 0.01


@pytest.mark.full
@pytest.mark.wheels
@pytest.mark.parametrize("source", ["0.6.0", "0.6.1", "0.7.0", "0.7.1"])
def test_a_copy_of_verl_trainer_trains(train, tmp_path, source):
    copy_trainer(source, mine := tmp_path / "project" / "mine")
    assert_trained(
        train(source, "-m", "mine.main_ppo", "trainer.test_freq=3", "trainer.save_freq=3", folder=mine.parent)
    )


@pytest.mark.full
@pytest.mark.skipif(CLONE not in os.environ, reason=f"set {CLONE} to a clone of verl")
@pytest.mark.parametrize("source", ["0.6.1", "0.7.0"])
def test_the_dapo_recipe_trains(train, tmp_path, source):
    archive = subprocess.check_output(["git", "-C", os.environ[CLONE], "archive", f"v{source}", "recipe/dapo"])
    subprocess.run(["tar", "-x", "-C", tmp_path], input=archive, check=True)
    groups = ["algorithm.filter_groups.enable=True", "algorithm.filter_groups.metric=acc"]
    result = train(source, "-m", "recipe.dapo.main_dapo", *groups, "trainer.test_freq=3", folder=tmp_path)
    # The recipe logs the gap only between log-probabilities.
    assert_trained(result, "rollout_corr/log_ppl_diff_max", 0.03)
    assert "Final validation metrics" in result.stdout
