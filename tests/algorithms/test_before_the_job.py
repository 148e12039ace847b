"""What `run` refuses before it starts Ray, and how it reads datasets and filters groups."""

import pytest

import verl_compat
from verl_compat import ConfigError, Trainer
from verl_compat.config import build
from verl_compat.trainer.data import Data

pytestmark = pytest.mark.verl
ROW = {"prompt": [{"role": "user", "content": "Hi"}], "data_source": "mine", "reward_model": {"ground_truth": 1}}
FILTER = "++algorithm.filter_groups"


class Filtering(Trainer):
    def keep_group(self, group):
        return True


@pytest.fixture(autouse=True)
def _no_ray(monkeypatch):
    """A job that is not refused would start a Ray of its own, with none of the test cluster's limits."""
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("The job was not refused."))


def job(*overrides):
    return build(None, ["actor_rollout_ref.rollout.name=cpu", "data.train_batch_size=2", *overrides]).config


def without(column):
    return {name: value for name, value in ROW.items() if name != column}


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        *(
            ({"train_dataset": [ROW, without(c)]}, ConfigError, f"Row 1 of train_dataset has no column '{c}'")
            for c in ROW
        ),
        ({"val_dataset": [{**ROW, "prompt": "Hi"}]}, ConfigError, "Row 0 of val_dataset needs a list of messages"),
        ({"val_dataset": [{**ROW, "reward_model": {}}]}, ConfigError, "no 'ground_truth'"),
        ({"train_dataset": [ROW]}, ConfigError, "1 rows, fewer than data.train_batch_size"),
        ({"train_dataset": []}, ConfigError, "train_dataset is empty"),
        ({"train_dataset": ["Hi"]}, ConfigError, "is a str"),
        ({"train_dataset": "train.parquet"}, TypeError, "not a str"),
        ({"train_dataset": iter([ROW])}, TypeError, "with a length"),
        ({"sampler": 3}, TypeError, "sampler must have __iter__"),
        ({"batch_reward": "mine"}, TypeError, "batch_reward must be callable"),
    ],
)
def test_wrong_data_is_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        verl_compat.run(job(), **arguments)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithm.adv_estimator=remax"], "cannot be used with ReMax"),
        (["reward_model.enable=true"], "as soon as it is sampled|reward_loop.router"),
        (["++data.gen_batch_size=3"], "must be a multiple"),
        ([f"{FILTER}.enable=true", f"{FILTER}.metric=null"], "Set algorithm.filter_groups.metric"),
    ],
)
def test_a_filter_that_cannot_work_is_refused(overrides, message):
    with pytest.raises(verl_compat.VerlCompatError, match=message):
        verl_compat.run(job(*overrides), Filtering)


def test_a_reward_that_cannot_ask_the_reward_model_is_refused():
    with pytest.raises(verl_compat.VerlCompatError, match=r"cannot ask|reward_loop\.router"):
        verl_compat.run(job("reward_model.enable=true"), reward=lambda data_source, solution_str, ground_truth: 0)


def test_a_function_in_the_config_is_refused_where_only_the_reward_model_would_score():
    config = job("reward_model.enable=true", "custom_reward_function.path=mine.py")
    if "reward_model" in (config.get("reward") or ()):
        pytest.skip("this release's function can ask the model")
    with pytest.raises(verl_compat.VerlCompatError, match=r"model alone would score|reward_loop\.router"):
        verl_compat.run(config)


@pytest.mark.parametrize("kind", ["list", "Hugging Face", "torch"])
def test_each_kind_of_dataset_gives_verl_the_same_rows(kind, tiny_job):
    import datasets
    import torch

    from verl_compat.installed import choices
    from verl_compat.trainer.data import as_verl

    rows = [ROW, {**ROW, "prompt": [{"role": "user", "content": "long " * 99}]}, *[ROW] * 3]
    given = {"list": list, "Hugging Face": datasets.Dataset.from_list}.get(
        kind, lambda r: torch.utils.data.Subset(r, range(5))
    )
    config = tiny_job("data.filter_overlong_prompts=true")
    data = Data(config, "colocated", train_dataset=given(rows), sampler=range(5))

    dataset = as_verl(data.rows_for(config.data.train_files), config.data, *choices.tokenizer_and_processor(config))

    read = [dataset[place] for place in [*range(len(dataset)), 0]]
    assert [row["extra_info"]["index"] for row in read] == [0, 2, 3, 4, 0]
    assert all(list(row["raw_prompt"]) == ROW["prompt"] and row["data_source"] == "mine" for row in read)
    with pytest.raises(ConfigError, match="sampler's numbers would name other rows"):
        data.sampler_for(dataset)
