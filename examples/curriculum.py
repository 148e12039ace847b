"""A curriculum on any verl release: the prompts get harder as the model masters them, and the run stops at the top."""

import random
import sys
from tempfile import TemporaryDirectory

import verl_compat
from verl_compat.testing import cpu_cluster, tiny_job

SETTINGS = ["trainer.total_training_steps=12"]
LEVELS, ROWS_PER_LEVEL, PASS_MARK = 3, 16, 0.6
ROWS = [
    {
        "prompt": [{"role": "user", "content": f"Task {number}: write {level} letters."}],
        "data_source": "letters",
        "reward_model": {"ground_truth": level},
    }
    for level in range(1, LEVELS + 1)
    for number in range(ROWS_PER_LEVEL)
]


def score(data_source, solution_str, ground_truth, extra_info=None):
    return min(sum(symbol.isascii() and symbol.isalpha() for symbol in solution_str) / ground_truth, 1.0)


class Levels:
    """Draws rows of the current level. A checkpoint holds what `state_dict` returns."""

    level = 1

    def __len__(self):
        return len(ROWS)

    def __iter__(self):
        return ((self.level - 1) * ROWS_PER_LEVEL + random.randrange(ROWS_PER_LEVEL) for _ in ROWS)

    def update(self, batch):
        if batch.batch["token_level_scores"].sum(-1).mean() >= PASS_MARK:
            self.level = min(self.level + 1, LEVELS)

    def state_dict(self):
        return {"level": self.level}

    def load_state_dict(self, state):
        self.level = state["level"]


class StopAtTheTop(verl_compat.Trainer):
    def on_batch(self, step, batch):
        self.log({"curriculum/level": batch.non_tensor_batch["reward_model"][0]["ground_truth"]})

    def on_step_end(self, step, metrics):
        print(f"step {step}: level {metrics['curriculum/level']}, score {metrics['critic/score/mean']:.2f}")
        if metrics["curriculum/level"] == LEVELS and metrics["critic/score/mean"] >= PASS_MARK:
            self.stop()


def train(config):
    return verl_compat.run(config, StopAtTheTop, reward=score, train_dataset=ROWS, sampler=Levels())


if __name__ == "__main__":
    with cpu_cluster(gpus=1), TemporaryDirectory() as folder:
        train(tiny_job(folder, *SETTINGS, *sys.argv[1:]))
