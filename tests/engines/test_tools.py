"""A tool conversation on real vLLM. The expected tokens come from the chat template, so each release has the same."""

import pytest

import verl_compat
from verl_compat.agent_loop import tool_calls, tool_loop

pytestmark = [pytest.mark.cluster, pytest.mark.engines, pytest.mark.full]

TURNS = [
    ("assistant", tool_calls.write("div", {"a": 6, "b": 0})),
    ("tool", "Error: div raised ZeroDivisionError: division by zero"),
    ("assistant", tool_calls.write("div", {"a": 1, "b": 7})),
    ("tool", "0.14285714285714285 0.14285714...(truncated)...4285714285 0.14285714285714285"),
    ("assistant", "Done."),
]


@verl_compat.tool
def div(a: int, b: int):
    """Divides."""
    return " ".join([str(a / b)] * 9)


def learn_by_heart(path, tokens, mask):
    """vLLM takes no script, so the model is trained until its likeliest tokens are the conversation's."""
    import torch
    from transformers import AutoModelForCausalLM

    model, tokens = AutoModelForCausalLM.from_pretrained(path).float(), torch.tensor([tokens])
    labels = tokens.masked_fill(torch.tensor([mask]) == 0, -100)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(2000):
        if (loss := model(tokens, labels=labels).loss) < 0.003:
            return model.save_pretrained(path)
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    pytest.fail(f"The loss stayed at {loss}.")


def test_a_conversation_has_the_templates_tokens(cpu_cluster, tiny_job, tiny_prompts, tmp_path):
    import shutil

    from transformers import AutoTokenizer

    sizes = "data.max_prompt_length=384", "data.max_response_length=384"
    config = tiny_job(*sizes, "actor_rollout_ref.rollout.multi_turn.max_tool_response_length=60", rollout="vllm")
    model = config.actor_rollout_ref.model
    model.path = str(shutil.copytree(model.path, tmp_path / "by_heart"))
    tokenizer, prompts = AutoTokenizer.from_pretrained(model.path), tiny_prompts(config, 1)
    prompts.meta_info["validate"] = True
    messages, _ = tool_calls.offer(
        tokenizer, prompts.non_tensor_batch["raw_prompt"][0], tool_loop.choose(config, [div])
    )

    def encode(is_open):
        text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=is_open)
        return tokenizer.encode(text if is_open else text.rstrip())

    start = len(tokens := encode(True))
    mask = [0] * start
    for role, content in TURNS:
        messages.append({"role": role, "content": content})
        tokens = encode(role == "tool")
        mask += [int(role == "assistant")] * (len(tokens) - len(mask))
    learn_by_heart(model.path, tokens, mask)

    with verl_compat.init_agent_loop_manager(config, tools=[div]) as rollout:
        batch = rollout.generate_sequences(prompts).batch[0]
    served = batch["input_ids"][batch["attention_mask"] == 1].tolist()
    assert tokenizer.decode(served) == tokenizer.decode(tokens)
    assert (served, batch["response_mask"].tolist()) == (tokens, mask[start:] + [0] * (384 + start - len(mask)))
