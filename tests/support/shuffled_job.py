"""One half of an epoch of shuffled data: `shuffled_job.py FOLDER [CHECKPOINT]`. It writes down what it saw."""

import hashlib
import json
import sys
from pathlib import Path

import verl_compat
from verl_compat.testing import cpu_cluster, tiny_job

ROWS, STEPS, PEAK_RATE = 64, 4, 0.01
SETTINGS = [
    "data.shuffle=true",
    f"data.train_batch_size={ROWS // STEPS}",
    f"actor_rollout_ref.actor.ppo_mini_batch_size={ROWS // STEPS}",
    "actor_rollout_ref.rollout.n=2",
    "actor_rollout_ref.actor.optim.lr_warmup_steps=8",
    f"trainer.total_training_steps={STEPS}",
    f"trainer.save_freq={STEPS // 2}",
]


class HalfWay(Exception):
    pass


class Inspecting(verl_compat.Trainer):
    def note(self, name):
        import ray

        (state,) = ray.get([w.__ray_call__.remote(training_state) for w in self.native.actor_rollout_wg.workers])
        Path(self.config.trainer.default_local_dir).with_name(f"{name}.json").write_text(json.dumps(state))

    def on_train_begin(self):
        self.note("first")

    def on_step_end(self, step, metrics):
        self.note("last")
        if step == STEPS // 2:
            raise HalfWay


def training_state(process):
    (worker,) = process.worker_dict.values()
    held = (worker if hasattr(worker, "checkpoint_manager") else worker.actor.engine).checkpoint_manager
    weights = dict(sorted(held.model.named_parameters()))
    moments = [held.optimizer.state.get(weight, {}) for weight in weights.values()]

    def digest(tensors):
        whole = (tensor.full_tensor().detach().float().numpy().tobytes() for tensor in tensors)
        return hashlib.sha256(b"".join(whole)).hexdigest()

    return {
        "weights": digest(weights.values()),
        "moments": digest(state[key] for state in moments if state for key in ("exp_avg", "exp_avg_sq")),
        "updates": int(moments[0].get("step", 0)),
        "rate": held.optimizer.param_groups[0]["lr"],
    }


def train(folder, checkpoint=None):
    """The first half, or the second from `checkpoint`."""

    def reward(solution_str, extra_info, **_):
        with (folder / "rows").open("a") as rows:
            print(extra_info["index"], file=rows)
        return sum(map(ord, solution_str)) % 10 / 10

    resuming = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={checkpoint}"] if checkpoint else []
    try:
        verl_compat.run(tiny_job(folder, *SETTINGS, *resuming), Inspecting, reward=reward)
    except HalfWay:
        (folder / "saved").touch()


if __name__ == "__main__":
    with cpu_cluster():
        train(*map(Path, sys.argv[1:]))
