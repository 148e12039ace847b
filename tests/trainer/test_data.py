"""What `run` is given reaches the job as data, and as it was."""

import json
import pickle
import random
import shutil
from pathlib import Path

import pytest

import verl_compat
from verl_compat import ConfigError
from verl_compat.agent_loop import prompts
from verl_compat.installed import choices, lookup
from verl_compat.trainer import data as trainer_data
from verl_compat.trainer.data import Data

pytestmark = pytest.mark.verl


def row(number, text="Hi"):
    return {
        "prompt": [{"role": "user", "content": text}],
        "data_source": "mine",
        "reward_model": {"ground_truth": str(number)},
    }


def mapped(folder, count=200):
    import datasets

    datasets.Dataset.from_list([row(number) for number in range(count)]).save_to_disk(folder, num_shards=2)
    return datasets.load_from_disk(folder)


def answers(rows):
    return [each["reward_model"]["ground_truth"] for each in rows]


def sent(config, **given):
    return pickle.dumps(Data(config, "colocated", **given))


def arrived(config, pickled):
    rows = pickle.loads(pickled).rows_for(config.data.train_files)
    return rows.read(list(range(len(rows))))


class Holding(list):
    """A sampler that keeps its dataset."""


@pytest.mark.parametrize("form", ["whole", "slice", "shuffled", "few", "in torch"])
def test_a_memory_mapped_dataset_needs_no_file_where_it_arrives(tiny_job, tmp_path, form):
    import torch

    whole, config = mapped(tmp_path / "mine"), tiny_job()
    given = {
        "whole": whole,
        "slice": whole.select(range(90, 110)),
        "shuffled": whole.shuffle(seed=0),
        "few": whole.shuffle(seed=0).select([9, 3, 3, 150, 7]),
        "in torch": torch.utils.data.Subset(whole.shuffle(seed=0), range(20)),
    }[form]
    expected, pickled = answers(given[number] for number in range(len(given))), sent(config, train_dataset=given)
    shutil.rmtree(tmp_path / "mine")

    assert answers(arrived(config, pickled)) == expected


def test_rows_that_were_not_selected_stay_behind(tiny_job, tmp_path):
    whole, config = mapped(tmp_path / "mine", 2000), tiny_job()
    assert len(sent(config, train_dataset=whole.select([7, 5, 1900, 1]))) < len(sent(config, train_dataset=whole)) / 10


@pytest.mark.parametrize("kind", ["list", "Hugging Face"])
def test_a_sampler_still_holds_the_dataset(tiny_job, tmp_path, kind):
    given, sampler, config = mapped(tmp_path / "mine"), Holding(range(4)), tiny_job()
    sampler.rows = given = list(given) if kind == "list" else given

    data = pickle.loads(sent(config, train_dataset=given, sampler=sampler))

    assert data.sampler_for(given).rows is data.rows_for(config.data.train_files).dataset


def test_the_rows_of_a_list_keep_their_types_and_keys(tiny_job):
    extras = [{"a": 1}, {"a": 1.5, "b": (1, 2)}, {"c": {3}}, {"a": Path("x")}] * 500
    rows, config = [{**row(number), "extra_info": extra} for number, extra in enumerate(extras)], tiny_job()

    read = arrived(config, sent(config, train_dataset=rows))

    assert answers(read) == answers(rows)
    assert repr([each["extra_info"] for each in read]) == repr([{"index": n, **e} for n, e in enumerate(extras)])


@pytest.mark.parametrize(("kind", "processes"), [("list", 2), ("shuffled", 1), ("selected", 1)])
def test_long_prompts_are_filtered_in_order(tiny_job, kind, processes):
    import datasets

    config = tiny_job("data.filter_overlong_prompts=true", f"data.filter_overlong_prompts_workers={processes}")
    given = [row(number, "long " * 99 if number % 3 else "Hi") for number in range(600)]
    if kind != "list":
        given = datasets.Dataset.from_list(given).shuffle(seed=0).select(range(600 if kind == "shuffled" else 400))
    rows = Data(config, "colocated", train_dataset=given).rows_for(config.data.train_files)

    dataset = trainer_data.as_verl(rows, config.data, *choices.tokenizer_and_processor(config))

    short = [number for number, answer in enumerate(answers(given)) if int(answer) % 3 == 0]
    assert [dataset[place]["index"] for place in range(len(dataset))] == short


def test_arrow_finds_the_rows_that_python_would(tiny_job):
    import datasets

    broken = [None, [None], [{"role": "", "content": "Hi"}], [{"role": None, "content": "Hi"}], [{"role": "user"}]]
    good, long = row(0)["prompt"], row(0, "é" * 30)["prompt"] * 2
    chance = random.Random(0)
    cells = [good, *(chance.choice([*broken, long, good, good * 2, []]) for _ in range(200))]
    features = datasets.Dataset.from_dict({"prompt": [good]}).features
    parts = [datasets.Dataset.from_dict({"prompt": part}, features) for part in (cells[:70], cells[70:])]
    order = chance.sample(range(150), 120)

    found = prompts.doubtful_rows(
        datasets.concatenate_datasets(parts).select(range(5, 155)).select(order), tiny_job(), 100
    )

    assert [number for number, _ in found] == [n for n, at in enumerate(order) if cells[at + 5] in (*broken, long)]


def test_a_missing_file_is_named_with_the_node(tiny_job):
    import socket

    config = tiny_job()
    with pytest.raises(ConfigError, match=rf"node {socket.gethostname()}, which lacks .*gone.parquet.*train_dataset"):
        trainer_data._from_files(
            "gone.parquet",
            lookup.load_stable("create_rl_dataset"),
            config.data,
            *choices.tokenizer_and_processor(config),
        )


@pytest.mark.full
@pytest.mark.cluster
@pytest.mark.parametrize("cpu_cluster", [{"nodes": [{"CPU": 0}, {"GPU": 1}], "own_disks": [1]}], indirect=True)
def test_a_job_trains_on_a_dataset_that_only_the_driver_has(cpu_cluster, tiny_job, tmp_path):
    given = mapped(cpu_cluster.disk / "mine").shuffle(seed=0).select(range(12))
    given.to_parquet(file := cpu_cluster.disk / "mine.parquet")
    with pytest.raises(ConfigError, match=r"which lacks a file of \S+mine.parquet"):
        verl_compat.run(tiny_job(f"data.train_files={file}"))
    config = tiny_job("trainer.total_training_steps=2", f"trainer.rollout_data_dir={tmp_path}/dump")

    def reward(ground_truth, solution_str, **_):
        return {"score": float(sum(map(ord, solution_str)) % 7), "twice": 2 * int(ground_truth)}

    assert verl_compat.run(config, reward=reward, train_dataset=given)["actor/grad_norm"] > 0

    dumped = [json.loads(line) for line in (tmp_path / "dump/2.jsonl").read_text().split("\n")[:-1]]
    assert {each["gts"] for each in dumped} == set(answers(given.select(range(4, 8))))
    assert [each["twice"] for each in dumped] == [2 * int(each["gts"]) for each in dumped]
