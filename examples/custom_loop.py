"""GRPO by hand, with a tool-using agent loop. The same file runs on every verl from 0.6.0 to 0.9.1.

    python examples/custom_loop.py [OVERRIDE ...]

It trains a tiny model on the CPU. For a real job, give `train` a config from `verl_compat.config.build`.
"""

import sys
import tempfile

from verl.trainer.ppo.core_algos import compute_grpo_outcome_advantage

import verl_compat
from verl_compat.testing import cpu_cluster, tiny_job, tiny_prompts

SETTINGS = [
    "actor_rollout_ref.rollout.agent.default_agent_loop=speller",
    "data.max_response_length=48",
    "trainer.total_training_steps=6",
]


def count_letters(text):
    """The tool."""
    return sum(symbol.isascii() and symbol.isalpha() for symbol in text)


@verl_compat.register_agent_loop("speller")
class Speller(verl_compat.AgentLoop):
    """The model writes, hears from the tool how many letters that was, and writes again."""

    def setup(self):
        self.tokens, self.mask, self.log_probs = [], [], []

    def add(self, tokens, log_probs=None):
        self.tokens += tokens
        self.mask += [int(log_probs is not None)] * len(tokens)
        self.log_probs += log_probs or [0.0] * len(tokens)

    async def write(self, prompt, sampling_params):
        response = await self.generate(prompt + self.tokens, {**sampling_params, "max_tokens": 4})
        self.add(response.token_ids, response.log_probs)
        return count_letters(self.tokenizer.decode(response.token_ids, skip_special_tokens=True))

    async def run(self, sampling_params, **row):
        prompt = await self.apply_chat_template(row["raw_prompt"])
        first = await self.write(prompt, sampling_params)
        result = [{"role": "tool", "content": str(first)}]
        self.add(await self.apply_chat_template(result, remove_system_prompt=True))
        second = await self.write(prompt, sampling_params)
        return verl_compat.AgentOutput(
            prompt_ids=prompt,
            response_ids=self.tokens,
            response_mask=self.mask,
            response_logprobs=self.log_probs,
            reward_score=min(1.0, (first + second) / 8),
            num_turns=4,
        )


def train(config):
    """Yield each step's metrics."""
    prompts = tiny_prompts(config, config.data.train_batch_size).repeat(config.actor_rollout_ref.rollout.n)
    with verl_compat.init_agent_loop_manager(config) as rollout:
        workers = rollout.workers
        for step in range(1, config.trainer.total_training_steps + 1):
            batch = rollout.generate_sequences(prompts)
            rollout.sleep()

            batch = batch.union(workers.log_probs(batch))
            tensors = batch.batch
            tensors["advantages"], _ = compute_grpo_outcome_advantage(
                tensors["rm_scores"], tensors["response_mask"], batch.non_tensor_batch["uid"]
            )
            metrics = workers.update_actor(batch)
            rollout.sync_weights(step)

            gap = (tensors["rollout_log_probs"].exp() - tensors["old_log_probs"].exp()) * tensors["response_mask"]
            yield {**metrics, "reward": tensors["rm_scores"].sum(-1).mean().item(), "gap": gap.abs().max().item()}


if __name__ == "__main__":
    with cpu_cluster(gpus=2), tempfile.TemporaryDirectory() as folder:
        for step, metrics in enumerate(train(tiny_job(folder, *SETTINGS, *sys.argv[1:])), start=1):
            print(f"step {step}: reward {metrics['reward']:.2f}, probability gap {metrics['gap']:.1e}")
