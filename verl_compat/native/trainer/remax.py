"""ReMax before 0.8.0, where verl asks agent loops for a greedy baseline in a way that they do not read."""

from typing import Any

import numpy as np

from verl_compat.native import (
    agent_loops,
)


def mend_baseline(trainer: Any) -> None:
    manager = trainer.async_rollout_manager
    agent_loops.allow_greedy_rows(manager.agent_loop_workers)
    generate = manager.generate_sequences
    baseline_is_next, sampled_rows = False, 0

    def generate_sequences(prompts: Any) -> Any:
        nonlocal baseline_is_next, sampled_rows
        if prompts.meta_info.get("validate"):
            return generate(prompts)
        baseline_is_next = prompts.meta_info.get("do_sample", True)
        if baseline_is_next:
            sampled_rows = len(prompts)
            return generate(prompts)
        if len(prompts) == sampled_rows:
            # 0.6.0 repeats the baseline's prompts too, and then fails to join them with the batch.
            prompts = prompts[:: trainer.config.actor_rollout_ref.rollout.n]
        columns = set(prompts.non_tensor_batch)
        prompts.non_tensor_batch[agent_loops.SAMPLE_COLUMN] = np.zeros(len(prompts), dtype=bool)
        baseline = generate(prompts)
        # verl joins the baseline with the batch, where these would clash with the sampled replies' own.
        baseline.non_tensor_batch = {key: rows for key, rows in baseline.non_tensor_batch.items() if key in columns}
        baseline.meta_info = {}
        return baseline

    manager.generate_sequences = generate_sequences
    if not trainer.rollout_on_own_gpus and (syncer := getattr(trainer, "checkpoint_manager", None)) is not None:
        # 0.7.1 puts the servers to sleep before the baseline, as well as after it.
        sleep = syncer.sleep_replicas
        syncer.sleep_replicas = lambda: None if baseline_is_next else sleep()
