"""What a job's maths and a user's algorithm add to a step, on the CPU backend.

Steps vary by more than that, so this also times our own calls in the trainer, and counts the actor's forward passes.
"""

import argparse
import itertools
import os
import statistics
import tempfile
import time
from pathlib import Path

import verl_compat
from verl_compat.testing import cpu_cluster, record_run, tiny_job

WARM_UP_STEPS = 2


@verl_compat.register_advantage("centred")
def centred(batch, config):
    scores = batch.batch["token_level_rewards"].sum(-1, keepdim=True)
    return (scores - scores.mean()) * batch.batch["response_mask"]


@verl_compat.register_policy_loss("plain")
def plain(old_log_prob, log_prob, advantages, response_mask, config):
    return -(log_prob - old_log_prob).exp() * advantages, {"tokens": response_mask.sum()}


def count_forward_passes(process):
    import torch

    def count(module, *_):
        process.forward_passes += type(module).__name__.endswith("RotaryEmbedding")

    process.forward_passes = 0
    torch.nn.modules.module.register_module_forward_hook(count)


class Timed(verl_compat.Trainer):
    seconds, depth = 0.0, 0

    def on_init_workers_end(self):
        from verl_compat.cluster import shipping

        native, session = self.native, self.native.session
        shipping.run_in(native.actor_rollout_wg, count_forward_passes)
        self.time(native, "_complete_metrics", "_show", "_order")
        self.time(native._losses, "begin")
        self.time(session, "learn_from", "_keeps")
        self.time(session.algorithm, "batch_reward")
        if hasattr(native, "replay_buffer"):
            from verl_compat.trainer.loops import v1_batch

            self.time(v1_batch.Responses, "read", "rescore")

    def time(self, owner, *names):
        def timed(function):
            def call(*args, **options):
                started, self.depth = time.perf_counter(), self.depth + 1
                result = function(*args, **options)
                self.depth -= 1
                self.seconds += 0 if self.depth else time.perf_counter() - started
                return result

            return call

        for name in names:
            if getattr(owner, name, None):
                setattr(owner, name, timed(getattr(owner, name)))

    def on_step_begin(self, step):
        from verl_compat.cluster import shipping

        passes = shipping.run_in(self.native.actor_rollout_wg, lambda process: process.forward_passes)
        self.log({"ours": self.seconds, "passes": sum(passes), "clock": time.perf_counter()})


class AllHooks(Timed):
    def keep_group(self, group):
        return True

    def on_batch(self, step, batch):
        self.log({"rows": len(batch)})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=12)
    steps = parser.parse_args().steps
    os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")
    other = "0.9.1" if verl_compat.has("legacy_workers") else "0.6.1"
    own = ["algorithm.adv_estimator=centred", "actor_rollout_ref.actor.policy_loss.loss_mode=plain"]
    sides = {
        "like=installed": (["+verl_compat.like=installed"], Timed, {}),
        "default": ([], Timed, {}),
        f"like={other}": ([f"+verl_compat.like={other}"], Timed, {}),
        "all hooks": (own, AllHooks, {"batch_reward": lambda batch: batch.batch["rm_scores"].sum(-1) / 2}),
    }
    print(f"verl {verl_compat.detect().version}, median of {steps - WARM_UP_STEPS - 1} steps")
    with tempfile.TemporaryDirectory() as folder, cpu_cluster(gpus=1):
        for name, (overrides, trainer, options) in sides.items():
            config = tiny_job(
                folder, f"trainer.total_training_steps={steps}", "data.max_response_length=256", *overrides
            )
            logged = record_run(config, Path(folder, name), trainer, **options)[WARM_UP_STEPS:]
            step, ours, passes = (
                statistics.median(after[key] - before[key] for before, after in itertools.pairwise(logged))
                for key in ("clock", "ours", "passes")
            )
            print(
                f"{name:15} step {step * 1e3:6.0f} ms, ours {ours * 1e3:5.1f} ms ({ours / step:.2%}), {passes} passes"
            )


if __name__ == "__main__":
    main()
