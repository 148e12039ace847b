"""A multi-turn agent with a tool, on any verl release. The model learns to ask for the tool and to use its answer."""

import sys
from tempfile import TemporaryDirectory

import verl_compat
from verl_compat.testing import cpu_cluster, tiny_job

SETTINGS = ["data.max_response_length=160"]
MAX_TURNS, TOKENS_PER_TURN = 3, 6
ROWS = [
    {
        "prompt": [{"role": "user", "content": f"Look up word {number}."}],
        "agent_name": "lookup",
        "data_source": "words",
        "reward_model": {"ground_truth": word},
    }
    for number, word in enumerate(["apple", "brick", "cloud", "dance", "eagle", "flute", "grape", "house"])
]


def asks_for_tool(text):
    """A real agent would parse a tool call here. The tiny model can only just write a letter."""
    return any(symbol.isascii() and symbol.isalpha() for symbol in text[:2])


@verl_compat.register_agent_loop("lookup")
class Lookup(verl_compat.AgentLoop):
    async def run(self, sampling_params, **row):
        prompt = await self.apply_chat_template(row["raw_prompt"])
        tokens, mask, log_probs, calls = [], [], [], 0
        while True:
            response = await self.generate(prompt + tokens, {**sampling_params, "max_tokens": TOKENS_PER_TURN})
            tokens += response.token_ids
            mask += [1] * len(response.token_ids)
            log_probs += response.log_probs or []
            if calls + 1 == MAX_TURNS or not asks_for_tool(self.tokenizer.decode(response.token_ids)):
                break
            answer = [{"role": "tool", "content": row["reward_model"]["ground_truth"]}]
            from_tool = await self.apply_chat_template(answer, remove_system_prompt=True)
            calls += 1
            tokens += from_tool
            # The model is not trained on the tool's tokens.
            mask += [0] * len(from_tool)
            log_probs += [0.0] * len(from_tool)
        return verl_compat.AgentOutput(
            prompt_ids=prompt,
            response_ids=tokens,
            response_mask=mask,
            response_logprobs=log_probs if sampling_params.get("logprobs") else None,
            num_turns=2 + 2 * calls,
            extra_fields={"tool_calls": calls},
        )


def score(data_source, solution_str, ground_truth, extra_info=None):
    """The loop's extra fields and its number of turns are in `extra_info`."""
    return {"score": float(ground_truth in solution_str), "calls": extra_info["tool_calls"]}


class Reporting(verl_compat.Trainer):
    def on_batch(self, step, batch):
        self.log({"agent/tool_calls": batch.non_tensor_batch["calls"].mean()})

    def on_step_end(self, step, metrics):
        print(f"step {step}: score {metrics['critic/score/mean']:.2f}, {metrics['agent/tool_calls']:.2f} tool calls")


def train(config):
    return verl_compat.run(config, Reporting, reward=score, train_dataset=ROWS)


if __name__ == "__main__":
    with cpu_cluster(gpus=1), TemporaryDirectory() as folder:
        train(tiny_job(folder, *SETTINGS, *sys.argv[1:]))
