"""Trainers that were written for an older verl, unedited, on the installed one."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trained
from trained import GAP, logged

from verl_compat.aliases.source import Source
from verl_compat.testing import engines

PROJECT = Path(__file__).with_name("older")
#: A clone of verl's repository, with its tags. The recipes are in no wheel.
CLONE = "VERL_COMPAT_VERL_CLONE"

pytestmark = pytest.mark.cluster


@pytest.fixture
def train(cpu_cluster, tmp_path):
    from verl_compat.testing import tiny_overrides

    if not Source("0.6.1").can_be_carried:
        pytest.skip("this verl still has the legacy workers")

    def train(source, *command, folder=PROJECT, options=()):
        words = tiny_overrides(tmp_path, rollout="vllm" if engines.is_installed("vllm") else "cpu")
        # What is left has one spelling on all these releases. The rollout's mode stays the older default.
        new = r"transfer_queue|critic\.fsdp\.|reward\.num_workers|.*(\.mode|fsdp_config\.strategy|remove_padding)="
        words = [word for word in words if not re.match(new, word)]
        words = [word.removeprefix("reward.") for word in words] if Source(source).scores_in_trainer else words
        words += [] if Source(source).scores_in_trainer else ["reward.num_workers=1"]
        words += ["actor_rollout_ref.actor.use_kl_loss=True", f"hydra.run.dir={tmp_path}"]
        program, more = (command[:2], command[2:]) if command[0] == "-m" else (command[:1], command[1:])
        run = [sys.executable, "-m", "verl_compat", "run", "--from", source, *options, *program, *words, *more]
        result = subprocess.run(run, cwd=folder, capture_output=True, text=True, timeout=280)
        assert result.returncode == 0, result.stderr[-6000:]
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
    assert "Add --like 0.6.1 to keep the numbers" in result.stderr


@pytest.mark.full
@pytest.mark.parametrize("source", ["0.6.1", "0.7.0", "0.7.1"])
def test_verls_loop_trains_a_subclass_of_the_worker_with_the_older_maths(train, source):
    warm_up = "actor_rollout_ref.actor.optim.lr_warmup_steps=1"
    result = train(source, "own_runner.py", warm_up, "trainer.test_freq=3", options=["--like", source])
    assert_trained(result)
    assert "BUILT actor_rollout" in result.stdout
    # The legacy workers log the rate of this step, and the engine workers that of the next.
    assert logged(result.stdout, "actor/lr") == [0, 0.01, 0.01]
    assert re.search(r"val-\w+/letters/reward/mean@1", result.stdout)
    assert "--like" not in result.stderr


@pytest.mark.full
@pytest.mark.wheels
@pytest.mark.parametrize("source", ["0.6.0", "0.6.1", "0.7.0", "0.7.1"])
def test_a_copy_of_verls_trainer_trains(train, tmp_path, source):
    from wheels import unpacked

    theirs, mine = unpacked(source) / "verl" / "trainer", tmp_path / "project" / "mine"
    shutil.copytree(theirs / "config", mine / "config", ignore=shutil.ignore_patterns("*.py"))
    for file in (theirs / "main_ppo.py", theirs / "ppo" / "ray_trainer.py"):
        text = re.sub(
            r"from verl\.trainer\.(?:ppo\.)?(ray_trainer|main_ppo) ", r"from mine.\1 ", file.read_text("utf-8")
        )
        (mine / file.name).write_text(text, "utf-8")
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
    # The recipe logs the gap only between log-probabilities.
    assert_trained(
        train(source, "-m", "recipe.dapo.main_dapo", *groups, folder=tmp_path), "rollout_corr/log_ppl_diff_max", 0.03
    )
