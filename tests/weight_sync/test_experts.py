"""What an FSDP engine sends of a mixture of experts, given to the server that is as strict as vLLM."""

from functools import partial

import pytest
from one_engine import one_engine

from verl_compat.installed import traits
from verl_compat.weight_sync import experts

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.9.1")]


@pytest.mark.parametrize("merged", [False, True])
def test_every_expert_is_sent_as_the_checkpoint_has_it(tmp_path, merged):
    import torch
    from safetensors.torch import load_file

    from verl_compat.testing.model import write_moe_model

    if merged and not traits.SENDS_MERGED_LORA:
        pytest.skip("this release leaves the merge to us")
    lora = {"lora_rank": 4, "target_modules": ["q_proj"], "lora": {"merge": True}} if merged else {}
    with one_engine(write_moe_model(tmp_path), partial(experts.prepare, engine=True), **lora) as engine:
        sent = {name: weight.bfloat16() for name, weight in engine.get_per_tensor_param()[0]}
    del sent["lm_head.weight"]
    stored = {name: weight.bfloat16() for name, weight in load_file(tmp_path / "model.safetensors").items()}
    torch.testing.assert_close(sent, stored, rtol=0, atol=0)
