"""What `run` refuses before it starts Ray, and how it reads datasets and filters groups."""

import itertools

import pytest
from omegaconf import OmegaConf

import verl_compat
from verl_compat import AlgorithmError, ConfigError, Trainer
from verl_compat.config import build
from verl_compat.trainer.algorithm import GroupFilter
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
    from verl_compat.trainer.data import _as_verl

    rows = [ROW, {**ROW, "prompt": [{"role": "user", "content": "long " * 99}]}, *[ROW] * 3]
    given = {"list": list, "Hugging Face": datasets.Dataset.from_list}.get(
        kind, lambda r: torch.utils.data.Subset(r, range(5))
    )
    config = tiny_job("data.filter_overlong_prompts=true")
    data = Data(config, "colocated", train_dataset=given(rows), sampler=range(5))

    dataset = _as_verl(data.rows_for(config.data.train_files), config.data, *choices.tokenizer_and_processor(config))

    read = [dataset[place] for place in [*range(len(dataset)), 0]]
    assert [row["extra_info"]["index"] for row in read] == [0, 2, 3, 4, 0]
    assert all(list(row["raw_prompt"]) == ROW["prompt"] and row["data_source"] == "mine" for row in read)
    with pytest.raises(ConfigError, match="sampler's numbers would name other rows"):
        data.sampler_for(dataset)


def rounds_of(scores):
    """Each round has a group of two responses for each pair of scores."""
    import numpy as np
    import torch

    for number in itertools.count():
        pairs = scores[min(number, len(scores) - 1)]
        uids = np.array([f"{number}.{group}" for group in range(len(pairs))]).repeat(2)
        yield verl_compat.DataProto.from_dict({"rm_scores": torch.tensor(pairs).float().view(-1, 1)}, {"uid": uids})


def group_filter(**settings):
    return GroupFilter(OmegaConf.create({"data": {"train_batch_size": 2}, "algorithm": {"filter_groups": settings}}))


@pytest.mark.parametrize("metric", ["acc", "score", "seq_reward", "reward"])
def test_groups_with_equal_scores_are_replaced(metric):
    rounds = rounds_of([[(1, 1), (0, 1)], [(0, 0), (0, 0)], [(1, 0), (0, 1)]])

    kept, metrics = group_filter(enable=True, metric=metric).fill(rounds.__next__, lambda group: True, 5)

    assert kept == {"0.1", "2.0"}
    assert metrics == {"train/num_gen_batches": 3, "train/kept_groups_ratio": 3 / 6}


@pytest.mark.parametrize(("cap", "epoch", "rounds"), [(3, 50, 3), (0, 50, 51), (0, 2, 11)])
def test_sampling_ends_with_an_error(cap, epoch, rounds):
    sample = rounds_of([[(0, 1), (1, 1)], [(1, 1), (1, 1)]]).__next__

    with pytest.raises(AlgorithmError, match=f"After {rounds} rounds.*kept 1 of {2 * rounds}.*max_num_gen_batches"):
        group_filter(enable=True, metric="acc", max_num_gen_batches=cap).fill(sample, lambda group: True, epoch)


def test_a_metric_that_the_reward_does_not_give():
    with pytest.raises(ConfigError, match="'pass', and the reward's dict has no such entry"):
        group_filter(enable=True, metric="pass").fill(rounds_of([[(0, 1)]]).__next__, lambda group: True, 5)
