"""An agent loop whose response is the row's harmless code, and two ways to score it."""

from pathlib import Path

from verl.experimental.agent_loop.single_turn_agent_loop import SingleTurnAgentLoop
from verl.utils.reward_score import default_compute_score

import verl_compat


class Loop(SingleTurnAgentLoop):
    async def run(self, sampling_params, **row):
        output = await super().run(sampling_params, **row)
        code = self.tokenizer.encode(row["extra_info"]["code"], add_special_tokens=False)
        output.response_ids, output.response_mask, output.response_logprobs = code, [1] * len(code), [0.0] * len(code)
        return output


def score(data_source, solution_str, ground_truth, **_):
    return default_compute_score(data_source, solution_str, ground_truth)


if verl_compat.has("llm_server"):
    from verl.experimental.reward_loop.reward_manager.naive import NaiveRewardManager

    class Manager(NaiveRewardManager):
        async def run_single(self, data):
            split = data.non_tensor_batch["extra_info"][0]["split"]
            Path(self.config.data.train_files).with_name(f"{split}.{data.meta_info.get('validate')}.seen").touch()
            return await super().run_single(data)
