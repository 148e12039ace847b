"""Teaches a tiny model to answer in letters, on the CPU, with whichever verl is installed.

python examples/train.py [--mode separate] [--steps 20] [HYDRA_OVERRIDE ...]
"""

import argparse
import os
import tempfile
from threading import Thread

import verl_compat
from verl_compat.testing import cpu_cluster, tiny_job


def share_of_letters(solution_str, **_):
    return sum(symbol.isascii() and symbol.isalpha() for symbol in solution_str) / max(len(solution_str), 1)


class Progress(verl_compat.Trainer):
    """The hooks run in a Ray actor, so they hand their lines to this script through a queue."""

    def __init__(self, lines):
        self.lines = lines
        self.rewards = []

    def on_train_begin(self):
        self.lines.put(f"Training with {type(self.native).__name__}")

    def on_step_end(self, step, metrics):
        reward = metrics["critic/score/mean"]
        self.rewards.append(reward)
        bar = "#" * round(reward * 40)
        self.lines.put(f"step {step:3}/{self.config.trainer.total_training_steps}  reward {reward:.2f}  |{bar:40}|")

    def on_train_end(self):
        self.lines.put(f"The reward went from {self.rewards[0]:.2f} to {self.rewards[-1]:.2f}.")


def show(lines):
    for line in iter(lines.get, None):
        print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mode", choices=["colocated", "separate", "fully_async"], default="colocated")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("overrides", nargs="*", help="Hydra overrides, in any release's spelling")
    args = parser.parse_args()
    # Set RAY_LOG_TO_DRIVER=1 to see verl's own output. On import it also lists each GPU engine that it lacks.
    os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::UserWarning")

    print(f"Starting verl {verl_compat.detect().version} in {args.mode} mode", flush=True)
    with tempfile.TemporaryDirectory() as folder, cpu_cluster(gpus=2):
        from ray.util.queue import Queue

        config = tiny_job(folder, f"trainer.total_training_steps={args.steps}", *args.overrides)
        lines = Queue()
        display = Thread(target=show, args=[lines], daemon=True)
        display.start()
        try:
            verl_compat.run(config, Progress(lines), args.mode, reward=share_of_letters)
        finally:
            lines.put(None)
            display.join()


if __name__ == "__main__":
    try:
        main()
    except verl_compat.VerlCompatError as error:
        raise SystemExit(f"error: {error}") from None
