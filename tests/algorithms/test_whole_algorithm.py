"""One program with its own advantage, loss, filter, rewards, data, metric and early stop."""

import json
from pathlib import Path

import pytest

import verl_compat
from verl_compat import register_advantage, register_policy_loss
from verl_compat.testing import record_run

pytestmark = pytest.mark.cluster
ROWS = [
    {
        "prompt": [{"role": "user", "content": f"Say {number}."}],
        "data_source": "mine",
        "reward_model": {"ground_truth": str(number)},
        "topic": f"topic {number}",
    }
    for number in range(14)
]
OWN = ["algorithm.adv_estimator=mine", "actor_rollout_ref.actor.policy_loss.loss_mode=mine"]
#: verl's own GRPO and clipped loss on 0.9.1, for the groups that `Mine` keeps. A test below measures it again.
FIRST_STEP = {"actor/grad_norm": 0.7462, "actor/pg_loss": -0.2734, "critic/score/mean": 1.5}


def grpo(batch, config):
    scores, uids = batch.batch["token_level_rewards"].sum(-1), batch.non_tensor_batch["uid"]
    advantages = scores.clone()
    for uid in set(uids):
        group = scores[uids == uid]
        advantages[uids == uid] = (group - group.mean()) / (group.std() + 1e-6)
    assert config.gamma == config.algorithm.gamma == 1
    return advantages[:, None] * batch.batch["response_mask"], {"mine/spread": scores.std()}


def clipped(old_log_prob, log_prob, advantages, response_mask, config):
    ratio = (log_prob - old_log_prob).exp()
    losses = (-advantages * ratio).maximum(-advantages * ratio.clamp(1 - config.clip_ratio, 1 + config.clip_ratio))
    return losses, {"mine/tokens": response_mask.sum()}


def letters(data_source, solution_str, ground_truth, extra_info=None):
    assert int(ground_truth) == extra_info["index"]
    count = sum(map(str.isalpha, solution_str))
    return {"score": count / 10, "letters": count, "turns": extra_info["num_turns"]}


def doubled(batch):
    assert all(topic.startswith("topic") for topic in batch.non_tensor_batch["topic"])
    return batch.batch["rm_scores"].sum(-1) * 2


class Mine(verl_compat.Trainer):
    def keep_group(self, group):
        assert len(group) == 4 and len(set(group.non_tensor_batch["topic"])) == 1
        return group.non_tensor_batch["extra_info"][0]["index"] % 3 != 0

    def on_batch(self, step, batch):
        columns, tensors = batch.non_tensor_batch, batch.batch
        assert tensors["input_ids"].shape == (16, 64 + 24) and tensors["advantages"].shape == (16, 24)
        assert tensors["token_level_scores"].sum(-1).tolist() == pytest.approx(columns["letters"] / 5)
        assert set(columns["turns"]) == {2}
        self.log({"mine/rows": sum(1 << row for row in {info["index"] for info in columns["extra_info"]})})

    def on_step_end(self, step, metrics):
        if step == 2:
            self.log({"mine/late": 1})
            self.stop()


def rows_of(step):
    return [row for row in range(len(ROWS)) if step["mine/rows"] >> row & 1]


@pytest.fixture
def job(cpu_cluster, tiny_job):
    register_advantage("mine")(grpo)
    register_policy_loss("mine")(clipped)

    def job(*overrides, **options):
        common = ["data.max_response_length=24", "trainer.total_training_steps=4", "trainer.total_epochs=9"]
        return tiny_job(*common, "+verl_compat.like=0.9.1", *overrides, **options)

    return job


def record(config, folder, trainer=Mine, **options):
    data = {"train_dataset": ROWS, "val_dataset": ROWS[:2]}
    return record_run(config, folder, trainer, reward=letters, batch_reward=doubled, **data, **options)


def check(steps, folder):
    assert {key: steps[0][key] for key in FIRST_STEP} == pytest.approx(FIRST_STEP, rel=0.02)
    # Four prompts, then as many again for the two that are missing. The second step keeps three of its first four.
    assert [rows_of(step) for step in steps] == [[1, 2, 4, 5], [8, 10, 11, 13]]
    assert [step["train/num_gen_batches"] for step in steps] == [2, 2]
    assert steps[0]["mine/spread"] > 0 and steps[0]["mine/tokens"] > 4 and "actor/pg_clipfrac" not in steps[0]
    assert (folder / "files/checkpoints/latest_checkpointed_iteration.txt").read_text() == "2"


@pytest.mark.sampled("0.6.0", "0.7.1", "0.8.0", "0.9.1")
def test_it_takes_the_same_first_step_on_every_release(job, tmp_path):
    log = tmp_path / "log.jsonl"

    class Logged(Mine):
        def on_init_workers_begin(self):
            import os

            os.environ["VERL_FILE_LOGGER_PATH"] = str(log)

    steps = record(job(*OWN, "trainer.test_freq=100", "trainer.logger=[file]"), tmp_path / "run", Logged)

    check(steps, tmp_path / "run")
    lines = [json.loads(line) for line in Path(log).read_text().splitlines()]
    assert [(line["step"], "mine/rows" in line["data"]) for line in lines] == [(1, True), (2, True), (2, False)]
    late = lines[-1]["data"]
    assert late["mine/late"] == 1
    assert late["val-core/mine/acc/mean@1"] == pytest.approx(late["val-aux/mine/letters/mean@1"] / 5)


@pytest.mark.sampled("0.9.1")
def test_verl_own_grpo_gives_those_numbers(job, tmp_path):
    class OneStep(Mine):
        def on_batch(self, step, batch):
            self.stop()

    (step,) = record(job("verl_compat.like=null"), tmp_path / "run", OneStep)

    assert {key: step[key] for key in FIRST_STEP} == pytest.approx(FIRST_STEP, rel=0.02)
    assert (tmp_path / "run/files/checkpoints/global_step_1/actor").is_dir()


@pytest.mark.full
def test_in_separate_mode_and_then_resumed_in_colocated_mode(job, tmp_path):
    check(record(job(*OWN), tmp_path / "run", mode="separate"), tmp_path / "run")
    config = job(*OWN, f"trainer.default_local_dir={tmp_path}/run/files/checkpoints", "trainer.total_training_steps=3")

    third = verl_compat.run(config, Mine, reward=letters, batch_reward=doubled, train_dataset=ROWS)

    assert (third["training/global_step"], rows_of(third)) == (3, [1, 2, 4, 5])
    # Rows 1 to 7, since the second step has sampled row 0 of this epoch.
    assert third["train/kept_groups_ratio"] == 5 / 7


@pytest.mark.engines
@pytest.mark.full
def test_under_megatron(job, tmp_path):
    check(record(job(*OWN, strategy="megatron"), tmp_path / "run"), tmp_path / "run")


@pytest.mark.sampled("0.9.1")
def test_in_fully_async_mode(job, tmp_path):
    if not verl_compat.has("fully_async"):
        pytest.skip("this release has no fully async trainer")

    class Unfiltered(Mine):
        keep_group = verl_compat.Trainer.keep_group

    config = job(*OWN, "trainer.test_freq=100", "trainer.save_freq=100")
    data = {"train_dataset": ROWS, "val_dataset": ROWS[:2]}
    with pytest.raises(verl_compat.ConfigError, match=r"keep_group.*does not work in fully_async"):
        verl_compat.run(config, Mine, "fully_async")

    last = verl_compat.run(config, Unfiltered, "fully_async", reward=letters, batch_reward=doubled, **data)

    assert (last["training/global_step"], last["mine/late"], len(rows_of(last))) == (2, 1, 4)
    assert last["actor/grad_norm"] > 0 and last["mine/spread"] > 0 and last["mine/tokens"] > 4
    assert last["val-core/mine/acc/mean@1"] == pytest.approx(last["val-aux/mine/letters/mean@1"] / 5)
    assert (tmp_path / "checkpoints/global_step_2/training_step.txt").read_text() == "2"
