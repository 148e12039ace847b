"""A trainer for verl 0.6.1, with a loop and a reward manager of its own. It prints one line of JSON for each step."""

import json

import hydra
import ray
import torch
from verl import DataProto
from verl.trainer.ppo.ray_trainer import RayPPOTrainer, ResourcePoolManager, Role, compute_advantage
from verl.trainer.ppo.reward import compute_reward, load_reward_manager
from verl.utils import hf_tokenizer
from verl.utils.metric import reduce_metrics
from verl.workers.fsdp_workers import ActorRolloutRefWorker, CriticWorker
from verl.workers.reward_manager import NaiveRewardManager, register


class BonusManager(NaiveRewardManager):
    def __init__(self, bonus, **options):
        super().__init__(**options)
        self.bonus = bonus

    def __call__(self, data):
        scores = super().__call__(data)
        scores[:, 0] += self.bonus
        return scores


class OwnLoop(RayPPOTrainer):
    def fit(self):
        actor = self.actor_rollout_wg
        for number, rows in zip((1, 2, 3), self.train_dataloader, strict=False):
            self.global_steps = number
            batch = DataProto.from_single_dict(rows).repeat(self.config.actor_rollout_ref.rollout.n)
            prompts = batch.pop(["input_ids", "attention_mask", "position_ids"], ["raw_prompt_ids"])
            batch.union(actor.generate_sequences(prompts))
            batch.batch["token_level_rewards"], _ = compute_reward(batch, self.reward_fn)
            for compute in (actor.compute_log_prob, self.ref_policy_wg.compute_ref_log_prob):
                batch.union(compute(batch))
            batch = compute_advantage(batch.union(self.critic_wg.compute_values(batch)), "gae", config={})
            step = {}
            for output in (self.critic_wg.update_critic(batch), actor.update_actor(batch)):
                step.update(reduce_metrics(output.meta_info["metrics"]))
            gaps = batch.batch["old_log_probs"].exp() - batch.batch["rollout_log_probs"].exp()
            step["gap"] = (gaps * batch.batch["response_mask"]).abs().max().item()
            step["least_score"] = batch.batch["token_level_rewards"].sum(-1).min().item()
            print("STEP", json.dumps(step), flush=True)
        prompts.meta_info["do_sample"] = False
        greedy = actor.generate_sequences(prompts).batch
        assert torch.equal(greedy["responses"][0], greedy["responses"][1])
        assert torch.equal(greedy["prompts"], prompts.batch["input_ids"])
        print("VALIDATION", json.dumps(self._validate(), default=float), flush=True)
        self._save_checkpoint()


@hydra.main(config_path="conf", config_name="job", version_base=None)
def main(config):
    ray.init()
    register("bonus")(BonusManager)
    config.reward_model.reward_manager = "bonus"
    config.actor_rollout_ref.actor.optim.lr = 0.02
    tokenizer = hf_tokenizer(config.actor_rollout_ref.model.path)
    policy = ray.remote(ActorRolloutRefWorker)
    roles = {Role.ActorRollout: policy, Role.RefPolicy: policy, Role.Critic: ray.remote(CriticWorker)}
    pools = ResourcePoolManager({"pool": [config.trainer.n_gpus_per_node]}, dict.fromkeys(roles, "pool"))
    reward = load_reward_manager(config, tokenizer, 0, bonus=config.mine.bonus)
    trainer = OwnLoop(config, tokenizer, roles, pools, reward_fn=reward, val_reward_fn=reward)
    trainer.init_workers()
    trainer.fit()


if __name__ == "__main__":
    main()
