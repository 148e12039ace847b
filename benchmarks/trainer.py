"""Step time of `run` beside verl's own entry point, on the CPU backend.

Steps vary by more than the hooks cost, so this also times the hooks' machinery alone.
"""

import argparse
import json
import os
import statistics
import tempfile
import timeit
from pathlib import Path

import verl_compat
from verl_compat.testing import cpu_cluster, tiny_job
from verl_compat.trainer.session import Session

WARM_UP_STEPS = 2


class Hooked(verl_compat.Trainer):
    def on_step_begin(self, step):
        pass

    async def on_step_end(self, step, metrics):
        pass


def logged_steps(train, folder, name, steps):
    settings = [f"trainer.project_name='{folder}'", f"trainer.experiment_name={name}", "trainer.logger=[file]"]
    train(tiny_job(folder, f"trainer.total_training_steps={steps}", *settings))
    lines = Path(folder, f"{name}.jsonl").read_text().splitlines()
    return [json.loads(line)["data"] for line in lines][WARM_UP_STEPS:]


def hook_seconds(metrics):
    """All that a step adds, including the two hooks that fall outside verl's step timer."""
    trainer = Hooked()
    trainer.mode = "colocated"
    session = Session(trainer)

    def step():
        session.begin_step(1, 1)
        session.begin_sample(on_own_gpus=False)
        session.end_sample()
        with session.updating_weights():
            pass
        session.end_step(metrics)

    return timeit.timeit(step, number=1000) / 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=14)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")

    with tempfile.TemporaryDirectory() as folder, cpu_cluster() as cluster:
        from verl.trainer import main_ppo

        sides = {"stock": main_ppo.main, "hooked": lambda config: verl_compat.run(config, Hooked)}
        steps = {name: [] for name in sides}
        for turn in range(args.rounds):
            # Alternate who goes first, so that a machine that drifts favours neither.
            for name in sorted(sides, reverse=turn % 2 == 0):
                steps[name] += logged_steps(sides[name], folder, f"{name}{turn}", args.steps)
                cluster.reset()

    median = {name: statistics.median(step["timing_s/step"] for step in steps[name]) for name in sides}
    print(f"verl {verl_compat.detect().version}, median of {len(steps['stock'])} steps")
    for name, seconds in median.items():
        print(f"{name:12} {seconds * 1e3:8.1f} ms  {seconds / median['stock'] - 1:+.1%}")
    alone = hook_seconds(steps["hooked"][-1])
    print(f"{'hooks alone':12} {alone * 1e3:8.2f} ms  {alone / median['stock']:.2%} of a stock step")


if __name__ == "__main__":
    main()
