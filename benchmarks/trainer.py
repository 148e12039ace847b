"""Step time and peak memory of `run` beside verl's own entry point, on the CPU backend.

Steps vary by more than the hooks cost, so this also times the hooks' machinery alone.
"""

import argparse
import os
import re
import statistics
import tempfile
import timeit

import cluster_memory

import verl_compat
from verl_compat.testing import cpu_cluster, tiny_job
from verl_compat.trainer.session import Session

WARM_UP_STEPS = 2


class Hooked(verl_compat.Trainer):
    def on_step_begin(self, step):
        pass

    async def on_step_end(self, step, metrics):
        pass


def step_seconds(train, config, cluster):
    """As verl's console logger printed them."""
    earlier = set(cluster.logs.glob("worker*.out"))
    train(config)
    cluster.reset()
    text = "".join(log.read_text() for log in set(cluster.logs.glob("worker*.out")) - earlier)
    return [float(value) for value in re.findall(r" - timing_s/step:([-+.e\d]+)", text)][WARM_UP_STEPS:]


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
    parser.add_argument("--rollout", choices=["cpu", "vllm"], default="cpu")
    args = parser.parse_args()
    os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")

    with tempfile.TemporaryDirectory() as folder, cpu_cluster() as cluster:
        from verl.trainer import main_ppo

        metrics = {}
        sides = {"stock": main_ppo.main, "hooked": lambda config: metrics.update(verl_compat.run(config, Hooked))}
        steps = {name: [] for name in sides}
        for turn in range(args.rounds):
            # Alternate who goes first, so that a machine that drifts favours neither.
            for name in sorted(sides, reverse=turn % 2 == 0):
                config = tiny_job(folder, f"trainer.total_training_steps={args.steps}", rollout=args.rollout)
                steps[name] += step_seconds(sides[name], config, cluster)
        # In runs of their own, since measuring memory takes time from the steps.
        peaks = {}
        for name, train in sides.items():
            with cluster_memory.sampled(0.3) as samples:
                step_seconds(train, tiny_job(folder, rollout=args.rollout), cluster)
            peaks[name] = max(samples)

    median = {name: statistics.median(steps[name]) for name in sides}
    print(f"verl {verl_compat.detect().version}, {args.rollout}, median of {len(steps['stock'])} steps")
    for name, seconds in median.items():
        print(f"{name:12} {seconds * 1e3:8.1f} ms  {seconds / median['stock'] - 1:+.1%}  peak {peaks[name]:.2f} GiB")
    alone = hook_seconds(metrics)
    print(f"{'hooks alone':12} {alone * 1e3:8.2f} ms  {alone / median['stock']:.2%} of a stock step")


if __name__ == "__main__":
    main()
