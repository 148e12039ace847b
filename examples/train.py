"""Teaches a tiny model to answer in letters, on the CPU, with whichever verl is installed.

python examples/train.py [--mode separate] [--steps 20] [HYDRA_OVERRIDE ...]
"""

import argparse
import os
import tempfile

import verl_compat
from verl_compat.testing import cpu_cluster, following, read_curve, tiny_job


def share_of_letters(solution_str, **_):
    return sum(symbol.isascii() and symbol.isalpha() for symbol in solution_str) / max(len(solution_str), 1)


def show(metrics):
    reward = metrics["critic/score/mean"]
    print(f"step {metrics['step']:3}  reward {reward:.2f}  |{'#' * round(reward * 40):40}|", flush=True)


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
        config = tiny_job(folder, f"trainer.total_training_steps={args.steps}", *args.overrides)
        # The job writes each step's metrics into metrics.jsonl, in this folder.
        output = config.trainer.default_local_dir
        with following(output, show):
            verl_compat.run(config, mode=args.mode, reward=share_of_letters)
        rewards = [step["critic/score/mean"] for step in read_curve(output) if "critic/score/mean" in step]
        print(f"The reward went from {rewards[0]:.2f} to {rewards[-1]:.2f}.")


if __name__ == "__main__":
    try:
        main()
    except verl_compat.VerlCompatError as error:
        raise SystemExit(f"error: {error}") from None
