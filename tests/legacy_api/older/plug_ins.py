"""What a job of verl 0.6.1's own entry point names in its settings."""

from verl.experimental.agent_loop.agent_loop import AgentLoopBase, AgentLoopOutput, AsyncLLMServerManager


def score_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [len(solution_strs) + sum(map(str.isalpha, response)) / 10 for response in solution_strs]


class OneTurn(AgentLoopBase):
    @classmethod
    def init_class(cls, config, tokenizer, turns, **_):
        if not cls._class_initialized:
            cls._class_initialized, cls.turns = True, turns

    async def run(self, sampling_params, raw_prompt, **_):
        assert isinstance(self.server_manager, AsyncLLMServerManager)
        text = self.tokenizer.apply_chat_template(list(raw_prompt), add_generation_prompt=True, tokenize=False)
        prompt = self.tokenizer.encode(text)
        response = await self.server_manager.generate(text, prompt_ids=prompt, sampling_params=sampling_params)
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=response.token_ids,
            response_mask=[1] * len(response.token_ids),
            response_logprobs=response.log_probs,
            num_turns=self.turns,
            metrics={},
        )
