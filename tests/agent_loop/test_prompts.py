"""Broken and overlong prompts, in verl's own dataset and before any worker starts."""

import math

import pytest

from verl_compat import ConfigError
from verl_compat.agent_loop import prompts
from verl_compat.installed import choices, lookup
from verl_compat.trainer.data import Data

ROW = {"prompt": [{"role": "user", "content": "Hi"}], "data_source": "mine", "reward_model": {"ground_truth": "1"}}
LONG = {"prompt": [{"role": "user", "content": "long " * 99}]}


@pytest.mark.parametrize(("truncation", "kept"), [("left", [3, 4, 5]), ("right", [0, 1, 2]), ("middle", [0, 4, 5])])
def test_a_prompt_is_cut_where_truncation_says(truncation, kept):
    assert prompts.fit(list(range(6)), 3, truncation) == kept
    assert prompts.fit(list(range(6)), 6, truncation) == list(range(6))


@pytest.mark.parametrize(
    "message",
    [
        {"from": "human", "value": "Hi"},
        {"role": None, "content": "Hi"},
        {"role": "user", "content": math.nan},
        {"role": "user", "content": None, "tool_calls": None},
        {"role": "assistant", "tool_calls": []},
    ],
)
def test_a_message_needs_a_role_and_content(message):
    with pytest.raises(ConfigError, match=r"Row 5 has the message.*'role'.*'content'"):
        prompts.check_row([message], None, "Row 5")


def test_parts_tool_calls_and_empty_texts_are_content():
    messages = [
        {"role": "system", "content": ""},
        {"role": "user", "content": [{"type": "image"}]},
        {"role": "assistant", "tool_calls": [{"type": "function"}]},
    ]
    assert prompts.check_row(messages, {}, "Row 5") is None


@pytest.mark.parametrize(("extra_info", "advice"), [(math.nan, "empty cell"), ('{"index": 1}', "json.loads")])
def test_extra_info_is_a_dict(extra_info, advice):
    with pytest.raises(ConfigError, match=f"Row 5 .*extra_info.*{advice}"):
        prompts.check_row(ROW["prompt"], extra_info, "Row 5")


def test_pictures_must_be_in_the_messages():
    prompts.check_media([{"role": "user", "content": [{"type": "image"}]}], {"image": ["a.png"]}, "Row 5")
    prompts.check_media(ROW["prompt"], {"image": [], "video": None}, "Row 5")
    with pytest.raises(ConfigError, match="Row 5 has its pictures only in multi_modal_data"):
        prompts.check_media(ROW["prompt"], {"image": ["a.png"]}, "Row 5")


@pytest.fixture
def check_file(tiny_job, tmp_path):
    """Checks eight rows, of which row 5 is changed."""
    import pyarrow.parquet

    def check(change, *overrides, columns=(), split="train"):
        rows = [{**ROW, **dict(columns), **(change if number == 5 else {})} for number in range(8)]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file := tmp_path / "mine.parquet")
        config = tiny_job(f"data.{split}_files={file}", *overrides)
        dataset = lookup.load_stable("create_rl_dataset")(
            str(file), config.data, *choices.tokenizer_and_processor(config)
        )
        dataset.dataframe = dataset.dataframe.select([6, 5, 0])
        prompts.check_dataset(dataset, config)
        return len(dataset)

    return check


@pytest.mark.verl
@pytest.mark.parametrize(
    ("change", "message"),
    [(LONG, r"has \d+ tokens, and data.max_prompt_length is 64"), ({"prompt": [{"role": "user"}]}, "has the message")],
)
def test_a_bad_row_of_a_file_is_named(check_file, change, message):
    with pytest.raises(ConfigError, match=rf"Row 5 of \S+mine.parquet {message}"):
        check_file(change)


@pytest.mark.verl
def test_a_long_prompt_passes_where_it_is_cut_or_never_encoded(check_file):
    assert check_file(LONG, "data.truncation=left") == 3
    assert check_file(LONG, columns={"agent_name": "mine"}) == 3
    assert check_file(LONG, split="val") == 3


@pytest.mark.verl
def test_every_row_of_a_hugging_face_dataset_is_checked(tiny_job):
    import datasets

    rows = datasets.Dataset.from_list([*[ROW] * 5, {**ROW, "prompt": [{"role": "user", "content": None}]}])
    with pytest.raises(ConfigError, match="Row 5 of train_dataset"):
        Data(tiny_job(), "colocated", train_dataset=rows)
