"""Which groups a step keeps, how many prompts it samples, and where a resumed job goes on."""

import itertools
import random
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

import verl_compat
from verl_compat import AlgorithmError, ConfigError
from verl_compat.trainer.group_filter import GroupFilter

pytestmark = pytest.mark.verl
VARIED, EQUAL = (0, 1), (1, 1)


def sampling(pairs, rounds=None):
    """Each prompt has two responses, with the next pair of scores."""
    import numpy as np
    import torch

    numbered = enumerate(pairs)

    def sample(prompts):
        if rounds is not None:
            rounds.append(prompts)
        uids, scores = zip(*itertools.islice(numbered, prompts), strict=True)
        tensors = {"rm_scores": torch.tensor(scores).float().view(-1, 1)}
        return verl_compat.DataProto.from_dict(tensors, {"uid": np.array(uids).astype(str).repeat(2)})

    return sample


def fill(sample, size=2, epoch=5, metric="acc", cap=0):
    config = {
        "data": {"train_batch_size": size},
        "algorithm": {"filter_groups": {"enable": True, "metric": metric, "max_num_gen_batches": cap}},
        "actor_rollout_ref": {"rollout": {"n": 2, "agent": {"num_workers": min(2 * size, 8)}}},
    }
    return GroupFilter(OmegaConf.create(config)).fill(sample, lambda group: True, epoch)


@pytest.mark.parametrize("metric", ["acc", "score", "seq_reward", "reward"])
def test_groups_with_equal_scores_are_replaced(metric):
    kept, metrics = fill(sampling([EQUAL, VARIED, (0, 0), (0, 0), (1, 0), VARIED]), metric=metric)

    assert kept == {"1", "4"}
    assert metrics == {"train/num_gen_batches": 3, "train/kept_groups_ratio": 3 / 6}


@pytest.mark.parametrize("share", [0.95, 0.7, 0.3])
def test_a_step_samples_little_more_than_it_needs(share):
    chance, rounds = random.Random(0), []
    pairs = (VARIED if chance.random() < share else EQUAL for _ in itertools.count())

    kept, _ = fill(sampling(pairs, rounds), size=512)

    assert len(kept) == 512 == max(rounds) and sum(rounds) <= 1.15 * 512 / share
    assert all(2 * prompts % 8 == 0 for prompts in rounds), "each agent loop worker gets as many responses"


@pytest.mark.parametrize(("cap", "epoch", "rounds"), [(3, 50, 3), (0, 50, 51), (0, 2, 11)])
def test_sampling_ends_with_an_error(cap, epoch, rounds):
    with pytest.raises(AlgorithmError, match=f"After {rounds} rounds.*kept 1 of {2 * rounds}.*max_num_gen_batches"):
        fill(sampling(itertools.chain([VARIED], itertools.repeat(EQUAL))), epoch=epoch, cap=cap)


def test_small_rounds_do_not_use_up_the_cap():
    kept, metrics = fill(sampling([*[VARIED] * 63, *[EQUAL] * 20, *[VARIED] * 64]), size=64, cap=2)

    assert len(kept) == 64 and metrics["train/num_gen_batches"] > 2


def test_a_metric_that_the_reward_does_not_give():
    with pytest.raises(ConfigError, match="'pass', and the reward's dict has no such entry"):
        fill(sampling([VARIED] * 2), metric="pass")


@pytest.mark.parametrize(("workers", "shuffle"), [(0, False), (0, True), (2, True)])
def test_a_resumed_job_goes_on_after_the_last_prompt_that_was_sampled(tiny_job, workers, shuffle, request):
    import torch
    from torchdata.stateful_dataloader import StatefulDataLoader
    from verl.utils.dataset.rl_dataset import collate_fn

    from verl_compat.installed import lookup
    from verl_compat.trainer.loops import refilling

    config = tiny_job(f"data.shuffle={shuffle}", "++data.seed=3")
    rows = [{"number": torch.tensor(number), "prompt": [{}] * (number % 3)} for number in range(14)]

    def start(state=None):
        sampler = lookup.load_stable("create_rl_sampler")(config.data, rows)
        loader = StatefulDataLoader(
            rows, 4, sampler=sampler, num_workers=workers, collate_fn=collate_fn, drop_last=True
        )
        trainer = SimpleNamespace(config=config, train_dataloader=loader, global_steps=0)
        session = SimpleNamespace(algorithm=SimpleNamespace(group_filter=GroupFilter(config)))
        refilling.resume(
            trainer, session, lambda: state and trainer.train_dataloader.load_state_dict(state), counts_epochs=True
        )
        # Left to the garbage collector, a loader waits five seconds for each of its workers.
        request.addfinalizer(lambda: workers and trainer.train_dataloader._iterator._shutdown_workers())
        return trainer.train_dataloader

    unbroken, drawn, states = start(), [], {}
    for prompts in (None, 3, 7, 5, 30):
        drawn += unbroken.take(prompts)["number"].tolist()
        states[len(drawn)] = unbroken.state_dict()

    assert len(unbroken) == 3 and sorted(drawn[:14]) == sorted(drawn[14:28]) == list(range(14))
    for place in (7, 14, 19):
        assert start(states[place]).take(20)["number"].tolist() == drawn[place : place + 20]
