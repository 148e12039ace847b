"""An agent loop that gives the same responses on every release, whatever the model has learned."""

from __future__ import annotations

import math
import random
import string
from collections import Counter
from typing import Any

from verl_compat.agent_loop import AgentLoop, AgentOutput

_SYMBOLS = string.ascii_letters + string.digits * 4 + " .,"
# How many responses of each prompt have begun. One agent loop worker starts them in their order.
_begun: Counter[str] = Counter()


class FixedResponses(AgentLoop):
    """Random text of unequal lengths, seeded by the prompt and the response's number. Some hold a tool's tokens."""

    async def run(self, sampling_params: dict[str, Any], **row: Any) -> AgentOutput:
        rollout = self.config.actor_rollout_ref.rollout
        number = _begun[row["uid"]]
        _begun[row["uid"]] += 1
        prompt = await self.apply_chat_template(row["raw_prompt"])
        chance = random.Random(f"{prompt} {number}")
        # Short of the limit, so that "as long as the limit" and "the longest" are not the same.
        length = chance.randint(1, max(rollout.response_length - 1, 1))
        text = "".join(chance.choices(_SYMBOLS, k=length))
        response = [*self.tokenizer.encode(text, add_special_tokens=False)[: length - 1], self.tokenizer.eos_token_id]
        mask = [1] * len(response)
        if len(response) > 4 and chance.random() < 0.3:
            mask[1:3] = 0, 0
        # Near those of a model that has learned nothing, so that rollout correction has something to correct.
        log_probs = [chance.choice((-1.5, -0.3, 0.0, 0.3, 1.5)) - math.log(len(self.tokenizer)) for _ in response]
        return AgentOutput(
            prompt_ids=prompt,
            response_ids=response,
            response_mask=mask,
            response_logprobs=log_probs if rollout.calculate_log_probs else None,
            num_turns=2,
        )
