import json
from itertools import groupby

import pytest

import verl_compat
from verl_compat import ConfigError
from verl_compat.trainer.conversations import Conversations, Template

pytestmark = pytest.mark.verl

END = "<|im_end|>"


def template_of(message, prompt="<|im_start|>assistant:"):
    return "{% for m in messages %}" + message + "{% endfor %}{% if add_generation_prompt %}" + prompt + "{% endif %}"


KEEPS_LAST_THOUGHT = "<|im_start|>{{ m.role }}:{{ m.content if loop.last else m.content.split('</think>')[-1] }}" + END
ENDS_ONLY_ANSWERS = "{{ '[' ~ m.content ~ ']' if m.role == 'user' else m.content ~ '<|im_end|>' }}"


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    from transformers import AutoTokenizer

    from verl_compat.testing.model import write_model

    write_model(folder := tmp_path_factory.mktemp("model"))
    return AutoTokenizer.from_pretrained(folder)


def chat(*texts, **columns):
    messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    return {"messages": messages, **columns}


@pytest.fixture
def read(tokenizer):
    """For each row, its whole text and each stretch that is trained on."""

    def read(rows, template=None, limit=2000):
        template = template or template_of("<|im_start|>{{ m.role }}:{{ m.content }}<|im_end|>;")
        tensors = Conversations("data", rows, Template(tokenizer, {"chat_template": template}), limit)
        result = []
        for row in tensors.batch(range(len(rows))).batch:
            stretches = groupby(zip(row["responses"], row["response_mask"], strict=True), lambda pair: bool(pair[1]))
            trained = [tokenizer.decode([int(token) for token, _ in pairs]) for on, pairs in stretches if on]
            result.append((tokenizer.decode(row["input_ids"][row["attention_mask"].bool()]), trained))
        return result

    return read


def test_each_answer_is_trained_on_with_its_end_token_and_nothing_else(read):
    greeting = {"messages": chat("-", "Hello", "Hi", "yo")["messages"][1:]}
    assert read([chat("hi", "yo"), chat("yo", "yo", f"a{END}b", f"c{END}é", "unanswered"), greeting]) == [
        (f"<|im_start|>user:hi{END};<|im_start|>assistant:yo{END};", [f"yo{END}"]),
        (
            f"<|im_start|>user:yo{END};<|im_start|>assistant:yo{END};<|im_start|>user:a{END}b{END};"
            f"<|im_start|>assistant:c{END}é{END};<|im_start|>user:unanswered{END};",
            [f"yo{END}", f"c{END}é{END}"],
        ),
        (f"<|im_start|>assistant:Hello{END};<|im_start|>user:Hi{END};<|im_start|>assistant:yo{END};", [f"yo{END}"]),
    ]


@pytest.mark.parametrize(
    ("template", "trained"),
    [
        (template_of(KEEPS_LAST_THOUGHT), [f"one{END}", f"<think>b</think>two{END}"]),
        (template_of(KEEPS_LAST_THOUGHT, "<|im_start|>assistant:<think>"), [f"one{END}", f"b</think>two{END}"]),
        (template_of(ENDS_ONLY_ANSWERS, ""), [f"<think>a</think>one{END}", f"<think>b</think>two{END}"]),
    ],
)
def test_other_kinds_of_template(read, template, trained):
    assert read([chat("1?", "<think>a</think>one", "2?", "<think>b</think>two")], template)[0][1] == trained


def test_the_end_token_is_the_templates_and_not_the_tokenizers(read):
    template = template_of("<|im_start|>{{ m.role }}:{{ m.content }}<|endoftext|>;")
    assert read([chat("hi", "yo")], template)[0][1] == ["yo<|endoftext|>"]


@pytest.mark.parametrize(
    "message",
    [
        pytest.param(
            "<|im_start|>{{ m.role }}:{{ m.content ~ ('<|im_end|>' if loop.last and m.role != 'user' else ';') }}",
            id="only the last turn ends",
        ),
        pytest.param("{{ 'rules ' if m.role == 'user' and loop.revindex < 3 }}" + ENDS_ONLY_ANSWERS, id="text moves"),
    ],
)
def test_a_users_text_is_never_taken_for_an_answer(read, message):
    with pytest.raises(ConfigError, match=r"Row 0 of data .* message 1"):
        read([chat("1?", "one", "2?", "two")], template_of(message, "<|im_start|>assistant:" * ("im_start" in message)))


def test_a_template_without_an_end_token_is_refused(read):
    with pytest.raises(ConfigError, match="learn to stop"):
        read([chat("hi", "yo")], template_of("{{ m.role }}: {{ m.content }} "))


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (chat("only a question"), "no answer .* roles are: user"),
        ({"messages": [{"role": "human", "content": "a"}, {"role": "gpt", "content": "b"}]}, "human, gpt"),
        ({"messages": []}, "no answer"),
        (chat("a", "b" * 100), "has 122 tokens, .* is 50"),
        ({"prompt": "a", "response": "b"}, "column 'messages'"),
        ({"messages": "[]"}, "column 'messages'"),
        (chat("a", float("nan")), "Each message needs"),
        (chat([{"type": "image"}], "b"), "only on text"),
        (chat("a", "b", tools="{oops"), "JSONDecodeError"),
        (chat("a", "b", tools={"name": "add"}), "must hold a list"),
    ],
)
def test_a_bad_row_is_named(read, row, cause):
    with pytest.raises(ConfigError, match=f"Row 1 of data .*{cause}"):
        read([chat("a", "b"), row], limit=50)


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def calling(arguments):
    call = {"type": "function", "function": {"name": "add", "arguments": arguments}}
    question, answer = chat("1+2?", "3")["messages"]
    return [
        question,
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "3"},
        answer,
    ]


@pytest.mark.parametrize("arguments", [{"a": 1, "b": 2}, '{"a":1,"b":2}'])
def test_tools_and_calls_are_shown_by_a_template_that_knows_neither(read, arguments):
    ((text, trained),) = read([{"messages": calling(arguments), "tools": [verl_compat.tool(add)]}])
    assert "Add two numbers." in text
    assert trained == ['<tool_call>{"name": "add", "arguments": {"a": 1, "b": 2}}</tool_call>' + END, f"3{END}"]


def test_rows_are_the_same_from_a_list_arrow_and_pandas(read):
    import datasets
    import pandas

    calls = "{% if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}{% endif %}"
    template = "{{ tools | tojson if tools }}" + template_of("<|im_start|>{{ m.role }}:{{ m.content }}" + calls + END)
    tools = json.dumps([{"type": "function", "function": {"name": "add"}}])
    rows = [{"messages": calling({"a": 1}), "tools": tools}, {"messages": calling({"b": 2})}]
    expected = read(rows, template)
    assert [trained[0] for _, trained in expected] == [
        '{"name": "add", "arguments": {"a": 1}}' + END,
        '{"name": "add", "arguments": {"b": 2}}' + END,
    ]

    def sort_keys(rows):
        return read(rows, template.replace("tojson", "tojson(sort_keys=True)"))

    assert sort_keys(datasets.Dataset.from_list(rows)) == sort_keys(rows)
    assert read(pandas.DataFrame(rows).to_dict("records"), template) == expected
    assert read([chat([{"type": "text", "text": "hi"}], "yo")]) == read([chat("hi", "yo")])
