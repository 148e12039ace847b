"""What Rollout and Workers add to a training step, beside the same calls made on verl's own objects.

    python benchmarks/rollout.py [STEPS]

The tiny job is the worst case: a real step is far longer, and the adapters' work does not grow with the model.
"""

import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from unittest import mock

import torch

import verl_compat
from verl_compat.testing import cpu_cluster, tiny_job, tiny_prompts


class Stopwatch:
    """Adds up the time spent in the functions that it wraps."""

    def __init__(self):
        self.seconds = 0.0

    def __call__(self, function):
        def timed(*args, **kwargs):
            start = time.perf_counter()
            try:
                return function(*args, **kwargs)
            finally:
                self.seconds += time.perf_counter() - start

        return timed


def adapted_step(rollout, prompts):
    batch = rollout.generate_sequences(prompts)
    rollout.sleep()
    batch.union(rollout.workers.log_probs(batch))
    batch.batch["advantages"] = torch.ones_like(batch.batch["old_log_probs"])
    rollout.workers.update_actor(batch)
    rollout.sync_weights(1)


def native_calls(rollout):
    """The (object, method) pairs of verl's that a step comes down to on this release."""
    calls, parts = rollout.workers._calls, vars(rollout._parts)
    if trainer := getattr(calls, "trainer", None):
        training = [
            (vars(trainer), name, getattr(trainer, name)) for name in ("_compute_old_log_prob", "_update_actor")
        ]
    else:
        training = [
            (vars(calls.actor), name, getattr(calls.actor, name)) for name in ("compute_log_prob", "update_actor")
        ]
    generating = (vars(rollout.native), "generate_sequences", rollout.native.generate_sequences)
    return [generating, *training, *((parts, name, parts[name]) for name in ("sleep", "load_weights"))]


def main(steps):
    with cpu_cluster(), tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        config = tiny_job(folder, "actor_rollout_ref.actor.optim.lr=1e-6")
        prompts = tiny_prompts(config, 4).repeat(4)
        rollout = stack.enter_context(verl_compat.init_agent_loop_manager(config))
        adapted_step(rollout, prompts)

        # Two separate runs differ by more than the overhead, so verl's share is timed inside each step.
        native = Stopwatch()
        for namespace, name, function in native_calls(rollout):
            stack.enter_context(mock.patch.dict(namespace, {name: native(function)}))
        inside, added = [], []
        for _ in range(steps):
            whole, native.seconds = Stopwatch(), 0.0
            whole(adapted_step)(rollout, prompts)
            inside.append(native.seconds)
            added.append(whole.seconds - native.seconds)
    inside, added = statistics.median(inside), statistics.median(added)
    print(
        f"verl {verl_compat.detect().version}: native calls {inside * 1000:.0f} ms a step, "
        f"adapters {added * 1000:.1f} ms ({added / inside:.2%}); medians of {steps} steps"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 10)
