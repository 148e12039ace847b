"""The batch that `rollout.mode=sync` of 0.6 makes of the servers' tokens."""

from types import SimpleNamespace

import pytest

import verl_compat
from verl_compat.installed.source import Source

pytestmark = pytest.mark.verl


def test_a_response_counts_up_to_its_first_end(tiny_job):
    if not Source("0.6.1").can_be_adapted:
        pytest.skip("this verl still has the legacy workers")
    import torch

    from verl_compat.legacy_api.servers import TokenRollout

    config, asked = tiny_job("data.max_response_length=4"), []

    async def generate(_, prompt_ids, sampling_params):
        asked.append(prompt_ids)
        tokens = {7: [5, end, 5, end], 8: [5, 6], 9: [5, 5, 5, 5]}[prompt_ids[-1]]
        return SimpleNamespace(token_ids=tokens, log_probs=[-0.5] * len(tokens))

    servers = SimpleNamespace(config=config, client=SimpleNamespace(generate=generate), sync_weights=id, sleep=int)
    rollout = TokenRollout(servers, config)
    end, pad = torch.tensor(rollout._ends).flatten()[0].item(), rollout._pad
    mask = torch.tensor([[1, 1], [0, 1], [1, 1]])
    ids = torch.tensor([[6, 7], [pad, 8], [6, 9]])

    batch = rollout.generate_sequences(
        verl_compat.DataProto.from_dict({"input_ids": ids, "attention_mask": mask, "position_ids": mask.cumsum(1) - 1})
    ).batch

    assert repr(asked) == "[[6, 7], [8], [6, 9]]"
    assert batch["input_ids"][1].tolist() == [pad, 8, 5, 6, pad, pad]
    assert batch["attention_mask"][:, 2:].tolist() == [[1, 1, 0, 0], [1, 1, 0, 0], [1, 1, 1, 1]]
    assert batch["rollout_log_probs"][1].tolist() == [-0.5, -0.5, -1, -1]
    assert (batch["attention_mask"].dtype, batch["rollout_log_probs"].dtype) == (torch.int64, torch.float32)
