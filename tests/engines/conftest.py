"""What the tests on real engines share: each compares the probabilities that were served with the trained ones."""

import copy
import json
from pathlib import Path

import pytest

import verl_compat
from verl_compat.testing import tiny_prompts

# With the tiny model, bfloat16 alone gives up to 5e-4, and one missed sync about 5e-3.
GAP = 1e-3


class KeepsMetrics(verl_compat.Trainer):
    def on_step_end(self, step, metrics):
        with Path(self.config.trainer.default_local_dir).with_name("metrics.jsonl").open("a") as notes:
            print(json.dumps(metrics), file=notes)


@pytest.fixture
def train(cpu_cluster):
    """Runs a job, checks that each step sampled from the trained weights, and returns each step's metrics."""

    def run(config, mode="colocated", trainer=KeepsMetrics, **options):
        if mode == "fully_async":
            if not verl_compat.has("fully_async"):
                pytest.skip("this wheel has no fully async trainer")
            config = verl_compat.config.build(config, ["++async_training.staleness_threshold=0"]).config
        verl_compat.run(config, trainer, mode, **options)
        notes = Path(config.trainer.default_local_dir).with_name("metrics.jsonl")
        steps = [json.loads(line) for line in notes.read_text().splitlines()]
        notes.unlink()
        assert max(step["training/rollout_probs_diff_max"] for step in steps) < GAP
        assert all(step["actor/grad_norm"] > 0 for step in steps)
        return steps

    return run


class Loop:
    """The steps of a user's own training loop."""

    def sample(self, rollout):
        return rollout.generate_sequences(tiny_prompts(rollout.config, 4).repeat(4))

    def gap(self, workers, batch):
        trained = workers.log_probs(batch).batch["old_log_probs"]
        return (
            ((trained.exp() - batch.batch["rollout_log_probs"].exp()) * batch.batch["response_mask"]).abs().max().item()
        )

    def matches(self, workers, batch):
        return self.gap(workers, batch) < GAP

    def ready_to_train(self, workers, batch):
        batch = copy.deepcopy(batch).union(workers.log_probs(batch))
        scores = batch.batch["rm_scores"].sum(-1, keepdim=True)
        batch.batch["advantages"] = (scores - scores.mean()) / scores.std() * batch.batch["response_mask"]
        return batch.union(workers.ref_log_probs(batch)) if workers.ref else batch

    def step(self, workers, rollout):
        """Sync, sample and train once. The update is large enough that a missed sync would show."""
        rollout.sync_weights()
        batch = self.sample(rollout)
        rollout.sleep()
        assert self.gap(workers, batch) < GAP
        metrics = workers.update_actor(self.ready_to_train(workers, batch))
        assert not self.matches(workers, batch)
        return metrics


@pytest.fixture
def loop(cpu_cluster):
    return Loop()


@pytest.fixture
def long_prompts(tmp_path):
    """Overrides for data whose rows all start with the same long system prompt, which stays in the prefix cache."""
    import pandas

    system = {"role": "system", "content": "You spell numbers for a child, in letters and without digits. " * 4}
    rows = [
        {
            "data_source": "letters",
            "prompt": [system, {"role": "user", "content": str(index)}],
            "reward_model": {"style": "rule", "ground_truth": ""},
            "extra_info": {"index": index},
        }
        for index in range(16)
    ]
    pandas.DataFrame(rows).to_parquet(tmp_path / "long.parquet")
    return f"data.train_files={tmp_path / 'long.parquet'}", "data.max_prompt_length=320"
