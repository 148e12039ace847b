"""A conversation that a loop builds turn by turn has the tokens of the whole conversation."""

import asyncio

import pytest

from verl_compat import AgentLoop

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.6.0", "0.9.1")]

QUESTION, ANSWER = {"role": "user", "content": "Why?"}, {"role": "assistant", "content": "So."}
RESULT = {"role": "tool", "content": "é"}


def template(preamble="", close="<|im_end|>", separator="\n", content="m.content"):
    return (
        preamble + "{% for m in messages %}<|im_start|>{{ m.role }}:{{ " + content + " }}" + close
        + "{{ " + repr(separator) + " }}{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant:{% endif %}"
    )  # fmt: skip


class Loop(AgentLoop):
    async def run(self, sampling_params, later=RESULT, **options):
        prompt = await self.apply_chat_template([QUESTION])
        tokens = prompt + (await self.generate(prompt, {})).token_ids
        return tokens + await self.apply_chat_template([later], remove_system_prompt=True, **options)


@pytest.mark.parametrize("is_cut_short", [False, True])
@pytest.mark.parametrize(
    "shape",
    [{}, {"preamble": "System, {{ mood }}."}, {"separator": ""}, {"separator": "\n\n"}, {"close": " <|im_end|>"}],
)
def test_turns_add_up_to_the_whole_conversation(attach, config, tokenizer, shape, is_cut_short):
    tokenizer.chat_template, config.data.apply_chat_template_kwargs = template(**shape), {"mood": "calm"}
    loop = attach(Loop(), config, "So." if is_cut_short else "So." + shape.get("close", "<|im_end|>"))
    whole = tokenizer.apply_chat_template(
        [QUESTION, ANSWER, RESULT], mood="calm", tokenize=False, add_generation_prompt=True
    )
    assert asyncio.run(loop.run({})) == tokenizer.encode(whole)


def test_a_turn_can_follow_another_response_than_the_latest(attach, config, tokenizer):
    loop = attach(Loop(), config, "Cut sh")
    after_end = "\n<|im_start|>tool\né<|im_end|>\n<|im_start|>assistant\n"
    assert tokenizer.decode(asyncio.run(loop.apply_chat_template([RESULT], remove_system_prompt=True))) == after_end
    assert tokenizer.decode(asyncio.run(loop.run({}, after=[tokenizer.eos_token_id]))).endswith("Cut sh" + after_end)


def test_a_template_that_reads_only_parts(attach, config, tokenizer):
    tokenizer.chat_template = template(content="m.content[0].text")
    later = {"role": "tool", "content": [{"type": "text", "text": "é"}]}
    tokens = asyncio.run(attach(Loop(), config, "So.<|im_end|>").run({}, later))
    assert tokenizer.decode(tokens).endswith("So.<|im_end|>\n<|im_start|>tool:é<|im_end|>\n<|im_start|>assistant:")


def test_what_cannot_be_rendered_is_refused(attach, config, tokenizer):
    loop = attach(Loop(), config)
    with pytest.raises(ValueError, match="text only"):
        asyncio.run(loop.apply_chat_template([{"role": "user", "content": [{"type": "image"}]}]))
    with pytest.raises(TypeError, match="list of messages"):
        asyncio.run(loop.apply_chat_template("Hello"))
    tokenizer.chat_template = "{{ messages | length }}"
    with pytest.raises(ValueError, match="rewrites earlier turns"):
        asyncio.run(loop.apply_chat_template([RESULT], remove_system_prompt=True))
