"""The loop behind `tools=`, with a model whose responses are scripted."""

import asyncio

import pytest
from omegaconf import OmegaConf

import verl_compat
from verl_compat.agent_loop import prompts, tool_calls, tool_loop
from verl_compat.agent_loop.tools import describe
from verl_compat.config import build
from verl_compat.errors import ConfigError

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.6.0", "0.9.1")]

END, TURNS = "<|im_end|>", "actor_rollout_ref.rollout.multi_turn"
QUESTION = {"role": "user", "content": "Sum?"}
NOT_VALID = 'Error: The call is not valid. Write it as {"name": ..., "arguments": {...}}'
AS_JSON = "<tool_call>{{ call.function | tojson }}</tool_call>"
AS_XML = (
    "<tool_call>\n<function={{ call.function.name }}>\n{% for name, value in call.function.arguments.items() %}"
    "<parameter={{ name }}>\n{{ value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)


def template(call):
    """It lists the tools, and joins the results of one turn in one message."""
    return (
        "{% if tools %}<|im_start|>system {{ tools | tojson }}<|im_end|> {% endif %}{% for m in messages %}"
        "{% if m.role != 'tool' or loop.previtem.role != 'tool' %}<|im_start|>{{ m.role }} {% endif %}{{ m.content }}"
        "{% for call in m.tool_calls or [] %}" + call + "{% endfor %}"
        "{% if m.role == 'tool' and not loop.last and loop.nextitem.role == 'tool' %}, {% else %}<|im_end|> {% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant {% endif %}"
    )


@verl_compat.tool
def add(a: int, b: int) -> int:
    """Add ${two} numbers."""
    return a + b


@verl_compat.tool(timeout=0.2)
async def echo(text: str) -> str:
    """Repeat a text."""
    if text == "hang":
        await asyncio.Event().wait()
    return text or 1 / 0


def call(name, **arguments):
    return tool_calls.write(name, arguments)


@pytest.fixture
def talk(attach, config):
    def run(*responses, prompt=(QUESTION,)):
        OmegaConf.resolve(chosen := tool_loop.choose(config, [add, echo]))
        loop = attach(tool_loop.ToolLoop(describe([add, echo])), chosen, *(text + END for text in responses))
        tool_calls.check_template(loop.tokenizer, None, chosen)
        return asyncio.run(loop.run({"logprobs": True}, raw_prompt=list(prompt)))

    return run


@pytest.fixture
def result_of(talk, tokenizer):
    def run(response):
        output = talk(response, "Done")
        return tokenizer.decode(output.response_ids).partition("tool\n")[2].partition(END)[0], output.extra_fields

    return run


@pytest.mark.parametrize("form", [AS_JSON, AS_XML])
def test_a_conversation_has_the_templates_tokens_and_trains_on_the_models(talk, tokenizer, form):
    tokenizer.chat_template, schemas = template(form), [each.schema() for each in describe([add, echo]).values()]
    calls = [{"name": "add", "arguments": {"a": 1, "b": 2}}, {"name": "echo", "arguments": {"text": "7"}}]
    calling = {"role": "assistant", "content": "Hm.", "tool_calls": [{"function": each} for each in calls]}
    results = [{"role": "tool", "content": text} for text in "37"]
    conversation = [QUESTION, calling, *results, {"role": "assistant", "content": "Done"}]
    whole = tokenizer.apply_chat_template(conversation, tools=schemas, tokenize=False).rstrip()
    written = whole[whole.index("Hm.") :].partition(END)[0]

    output = talk(written, "Done")
    assert output.prompt_ids + output.response_ids == tokenizer.encode(whole)
    trained = [token for token, mask in zip(output.response_ids, output.response_mask, strict=True) if mask]
    assert tokenizer.decode(trained) == f"{written}{END}Done{END}"
    assert output.response_logprobs == [-mask for mask in output.response_mask]
    assert (output.num_turns, output.extra_fields) == (4, {"tool_calls": 2, "tool_errors": 0, "tool_timeouts": 0})


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]])
def test_a_template_with_no_place_for_tools_gets_them_in_the_system_message(talk, tokenizer, system):
    prompt = tokenizer.decode(talk("Done", prompt=[*system, QUESTION]).prompt_ids)
    start = "<|im_start|>system\n" + "Be brief.\n\n" * len(system)
    assert prompt.startswith(start + 'Tools:\n{"name": "add", "description": "Add ${two} numbers."')
    assert (prompt.count("system"), "write <tool_call>" in prompt) == (1, True)


@pytest.mark.parametrize(
    ("response", "text", "errors", "timeouts"),
    [
        (call("echo", text=""), "Error: echo raised ZeroDivisionError: division by zero", 1, 0),
        (call("echo", text="hang"), "Error: echo took more than 0.2 seconds.", 1, 1),
        (call("sub"), "Error: There is no tool sub. The tools are add, echo.", 1, 0),
        (call("add", a=1), "Error: Wrong arguments for add. b: Field required.", 1, 0),
        *(
            (f"<tool_call>{text}</tool_call>", NOT_VALID, 1, 0)
            for text in ("{", "[]", '{"name": ["add"]}', '{"name": "add", "arguments": [1]}', "3")
        ),
        ('<tool_call>{"name": "add", "arguments": "{\\"a\\": 1, \\"b\\": 2}"}</tool_call>', "3", 0, 0),
        (call("echo", text="a!").replace("!", "\\ud800"), "a?", 0, 0),
        (f"<think>{call('sub')}</think>{call('add', a=1, b='1')}", "2", 0, 0),
    ],
)
def test_what_the_model_reads_after_a_call(result_of, response, text, errors, timeouts):
    assert result_of(response) == (text, {"tool_calls": 1, "tool_errors": errors, "tool_timeouts": timeouts})


@pytest.mark.parametrize(
    ("source", "side", "text"),
    [
        ("0.6.1", "left", "star...(truncated)"),
        ("0.9.1", "left", "(truncated)...-end"),
        ("0.9.1", "right", "star...(truncated)"),
        ("0.9.1", "middle", "st...(truncated)...nd"),
    ],
)
def test_a_long_result_is_cut_as_the_jobs_source_would(result_of, config, source, side, text):
    settings = {f"{TURNS}.tool_response_truncate_side": side, f"{TURNS}.max_tool_response_length": 4}
    config.actor_rollout_ref.rollout.multi_turn = OmegaConf.select(build(settings, source=source).config, TURNS)
    assert result_of(call("echo", text="start-end"))[0] == text


@pytest.mark.parametrize(("limit", "calls"), [("max_assistant_turns", 1), ("max_user_turns", 2)])
def test_the_turns_are_limited(talk, config, limit, calls):
    OmegaConf.update(config, f"{TURNS}.{limit}", 2)
    output = talk(*[call("add", a=1, b=1)] * 5)
    assert (output.extra_fields["tool_calls"], output.num_turns) == (calls, 2 + 2 * calls)


def test_every_length_gives_a_start_of_the_conversation_that_ends_with_the_models_token(talk, config):
    responses = call("add", a=1, b=1), "Done"
    whole = talk(*responses)
    first, second = whole.response_mask.index(0), len(whole.response_ids) - 5
    for length in (1, first - 1, first, first + 1, second, second + 1, second + 5):
        config.data.max_response_length = length
        kept = first if first <= length <= second else length
        output = talk(*responses)
        assert (output.response_ids, output.response_mask) == (whole.response_ids[:kept], whole.response_mask[:kept])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (template("[CALL]{{ call.function | tojson }}"), "neither of the formats"),
        (template("<tool_call>{{ call.function.arguments.text }}</tool_call>"), "neither of the formats"),
        (template(""), "neither of the formats"),
        ("{% for m in messages if m.role != 'tool' %}{{ m.content }}{% endfor %}", "leaves out a tool's result"),
        ("{{ raise_exception('No system role') }}", "No system role"),
    ],
)
def test_a_template_that_cannot_serve_is_refused(talk, tokenizer, text, cause):
    tokenizer.chat_template = text
    with pytest.raises(ConfigError, match=cause):
        talk("Done")


@pytest.mark.parametrize(
    ("key", "value"),
    [
        (f"{TURNS}.tool_config_path", "tools.yaml"),
        (f"{TURNS}.format", "gpt-oss"),
        (f"{TURNS}.max_parallel_calls", 0),
        ("actor_rollout_ref.rollout.agent.default_agent_loop", "mine"),
    ],
)
def test_a_setting_that_the_loop_would_not_follow_is_refused(config, key, value):
    OmegaConf.update(config, key, value)
    assert tool_loop.choose(config, []) is config
    with pytest.raises(ConfigError, match=key):
        verl_compat.Rollout.create(config, tools=[add])


@pytest.mark.parametrize("filters", [False, True])
def test_the_tools_count_in_a_prompts_length_before_the_job(talk, config, tokenizer, tmp_path, filters):
    import pandas
    from verl.utils.dataset.rl_dataset import RLHFDataset

    config.data.max_prompt_length, config.data.filter_overlong_prompts = len(talk("Done").prompt_ids), filters
    config = tool_loop.choose(config, [add, echo])
    rows = [{"prompt": [{"role": "user", "content": text}]} for text in ("Sum?", "Sum??")]
    pandas.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    dataset = RLHFDataset(str(tmp_path / "rows.parquet"), tokenizer, config.data)
    if filters:
        prompts.check_dataset(dataset, config)
        assert list(dataset.dataframe["prompt"]) == [[QUESTION]]
    else:
        with pytest.raises(ConfigError, match="Row 1 of"):
            prompts.check_dataset(dataset, config)


def test_the_counts_become_means():
    columns = {"tool_calls": [3, None], "tool_errors": [2, None], "tool_timeouts": [0, None]}
    assert tool_loop.metrics(columns) == {"tools/calls": 1.5, "tools/errors": 1, "tools/timeouts": 0}
    assert tool_loop.metrics({"tool_calls": [1]}) == {}
