"""Step time and peak memory of a copy of an older trainer under `run --from`, beside the installed verl's own."""

import argparse
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cluster_memory

import verl_compat
from verl_compat.testing import cpu_cluster, tiny_overrides

sys.path.insert(0, str(Path(__file__).parents[1] / "matrix"))

from older_jobs import copy_trainer, in_older_spelling

WARM_UP_STEPS = 2


def step_seconds(command, steps, folder):
    words = [sys.executable, *command, f"trainer.total_training_steps={steps}", f"hydra.run.dir={folder}"]
    result = subprocess.run(words, cwd=folder, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return [float(value) for value in re.findall(r" - timing_s/step:([-+.e\d]+)", result.stdout)][WARM_UP_STEPS:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--source", default="0.6.1")
    parser.add_argument("--steps", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=2, help="with 0, only memory is measured")
    parser.add_argument("--model", help="in place of the tiny model, whose weights are too small to show")
    parser.add_argument("overrides", nargs="*", help="for both sides")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        job = [*tiny_overrides(folder, rollout="vllm", model=args.model), "actor_rollout_ref.actor.use_kl_loss=True"]
        job += args.overrides
        copy_trainer(args.source, Path(folder, "mine"))
        older = in_older_spelling(job, args.source)
        # The v1 trainer of 0.9 looks for responses every 2 s, which would flatter the copy.
        own = ["-m", "verl.trainer.main_ppo", *job, "++trainer.use_v1=False"]
        sides = {"own": own, "copy": ["-m", "verl_compat", "run", "--from", args.source, "-m", "mine.main_ppo", *older]}
        steps, peaks = {name: [] for name in sides}, {}
        with cpu_cluster() as cluster:
            for turn in range(args.rounds):
                # Alternate who goes first, so that a machine that drifts favours neither.
                for name in sorted(sides, reverse=turn % 2 == 0):
                    steps[name] += step_seconds(sides[name], args.steps, folder)
            # In runs of their own, since measuring memory takes time from the steps.
            for name, command in sides.items():
                cluster.reset()
                time.sleep(5)  # for the last job's processes to end
                with cluster_memory.sampled(0.3) as samples:
                    step_seconds(command, 2, folder)
                peaks[name] = max(samples)

    print(f"a trainer of {args.source} on verl {verl_compat.detect().version}, median of {len(steps['own'])} steps")
    for name, seconds in steps.items():
        line = f"{name:5} peak {peaks[name]:.2f} GiB"
        if seconds:
            step = statistics.median(seconds)
            line += f"  {step * 1e3:8.1f} ms  {step / statistics.median(steps['own']) - 1:+.1%}"
        print(line)


if __name__ == "__main__":
    main()
