"""DAPO on any verl release: dynamic sampling, clip-higher, a token-level loss and the overlong penalty."""

import sys
from tempfile import TemporaryDirectory

import torch

import verl_compat
from verl_compat.testing import cpu_cluster, tiny_job

SETTINGS = [
    "actor_rollout_ref.actor.policy_loss.loss_mode=clip_higher",
    "actor_rollout_ref.actor.loss_agg_mode=token-mean",
    "actor_rollout_ref.actor.clip_ratio_low=0.2",
    "actor_rollout_ref.actor.clip_ratio_high=0.28",
    "actor_rollout_ref.actor.ppo_mini_batch_size=2",
    "++algorithm.filter_groups.max_num_gen_batches=10",
]
OVERLONG_BUFFER, OVERLONG_PENALTY = 4, 0.5


@verl_compat.register_policy_loss("clip_higher")
def clip_higher(old_log_prob, log_prob, advantages, response_mask, config):
    ratio = (log_prob - old_log_prob).exp()
    clipped = ratio.clamp(1 - config.clip_ratio_low, 1 + config.clip_ratio_high)
    losses = -torch.minimum(ratio * advantages, clipped * advantages)
    return losses, {"dapo/clipped": (ratio != clipped)[response_mask].float().mean()}


def is_right(data_source, solution_str, ground_truth, extra_info=None):
    """The toy task: write at least three ASCII letters."""
    right = sum(symbol.isascii() and symbol.isalpha() for symbol in solution_str) >= 3
    return {"score": 1.0 if right else -1.0, "right": right}


def with_overlong_penalty(batch):
    """The penalty grows with each token that a response has near its length limit."""
    room = batch.batch["responses"].shape[1]
    lengths = batch.batch["attention_mask"][:, -room:].sum(-1)
    excess = (lengths - (room - OVERLONG_BUFFER)).clamp(min=0) / OVERLONG_BUFFER
    return batch.batch["rm_scores"].sum(-1) - OVERLONG_PENALTY * excess


class Dapo(verl_compat.Trainer):
    def keep_group(self, group):
        """If all responses are right, or all are wrong, the prompt teaches nothing."""
        return len(set(group.non_tensor_batch["right"])) > 1

    def on_batch(self, step, batch):
        self.log({"dapo/right": batch.non_tensor_batch["right"].mean()})

    def on_step_end(self, step, metrics):
        print(f"step {step}: {metrics['dapo/right']:.0%} right, from {metrics['train/num_gen_batches']} rounds")


def train(config):
    return verl_compat.run(config, Dapo, reward=is_right, batch_reward=with_overlong_penalty)


if __name__ == "__main__":
    with cpu_cluster(gpus=1), TemporaryDirectory() as folder:
        train(tiny_job(folder, *SETTINGS, *sys.argv[1:]))
