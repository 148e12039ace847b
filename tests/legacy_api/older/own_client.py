"""A trainer for verl 0.6.1 that wakes the replicas itself, and talks to them through a client of its own."""

import asyncio

import hydra
import ray
import torch
from verl import DataProto
from verl.experimental.agent_loop.agent_loop import AsyncLLMServerManager
from verl.trainer.main_ppo import TaskRunner
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.utils import hf_tokenizer


class OwnClient(RayPPOTrainer):
    async def likeliest(self):
        manager = self.async_rollout_manager
        client = AsyncLLMServerManager(self.config, server_handles=manager.server_handles)
        await asyncio.gather(*(replica.wake_up() for replica in manager.rollout_replicas))
        response = await client.generate(
            "one", prompt_ids=[40, 41], sampling_params={"temperature": 0, "logprobs": True}
        )
        await asyncio.gather(*(replica.sleep() for replica in manager.rollout_replicas))
        return response.log_probs[0]

    def fit(self):
        before = asyncio.run(self.likeliest())
        rows = DataProto.from_single_dict(next(iter(self.train_dataloader))).repeat(4)
        batch = self.async_rollout_manager.generate_sequences(rows)
        batch.union(self.actor_rollout_wg.compute_log_prob(batch))
        batch.batch["ref_log_prob"] = batch.batch["old_log_probs"]
        batch.batch["advantages"] = torch.ones_like(batch.batch["old_log_probs"])
        unchanged = asyncio.run(self.likeliest())
        self.actor_rollout_wg.update_actor(batch)
        print("SERVED", before, unchanged, asyncio.run(self.likeliest()), flush=True)


@hydra.main(config_path="conf", config_name="job", version_base=None)
def main(config):
    ray.init()
    runner = TaskRunner()
    runner.add_actor_rollout_worker(config)
    tokenizer = hf_tokenizer(config.actor_rollout_ref.model.path)
    trainer = OwnClient(config, tokenizer, runner.role_worker_mapping, runner.init_resource_pool_mgr(config))
    trainer.init_workers()
    trainer.fit()


if __name__ == "__main__":
    main()
