"""What goes wrong in a user's function is an error that names it."""

import sys

import pytest

import verl_compat
from verl_compat import AlgorithmError, register_advantage, register_policy_loss
from verl_compat.algorithms.functions import Advantage, BatchReward, PolicyLoss
from verl_compat.config import build

on_verl = pytest.mark.verl
FAULTS = {
    "one for each response": (lambda values: values.sum(-1), r"shape \(2,\).*of shape \(2, 3\)"),
    "a mean": (lambda values: values.mean(), r"shape \(\)"),
    "nothing": (lambda values: None, "a NoneType"),
    "nan": (lambda values: values * float("nan"), "NaN or infinity for 2 of 2"),
    "exception": (lambda values: 1 / 0, "raised ZeroDivisionError"),
    "exit": (lambda values: sys.exit(3), "raised SystemExit"),
    "a long metric": (lambda values: (values, {"mine/x": values}), "not one number, among mine/x"),
}


@pytest.fixture
def batch():
    import numpy as np
    import torch

    mask = torch.tensor([[1, 1, 1], [1, 0, 0]])
    tensors = {"responses": mask, "response_mask": mask, "attention_mask": torch.cat([mask[:, :1], mask], 1)}
    columns = {"data_source": np.array(["sums"] * 2), "extra_info": np.array([{"index": 7}, {"index": 8}])}
    return verl_compat.DataProto.from_dict(tensors, columns)


@pytest.mark.parametrize("register", [register_advantage, register_policy_loss])
def test_a_forgotten_name_and_a_wrong_signature(register):
    with pytest.raises(TypeError, match="needs a name"):
        register(lambda batch, config: None)
    with pytest.raises(TypeError, match=r"must take \(.*config\)"):
        register("mine")(lambda token_level_rewards, response_mask, index: None)


@on_verl
@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_advantage_or_loss(batch, fault):
    change, message = FAULTS[fault]
    config, mask = build().config, batch.batch["response_mask"]

    def my_advantage(batch, config):
        return change(batch.batch["response_mask"].float())

    def my_loss(log_prob, **_):
        return change(log_prob)

    with pytest.raises(AlgorithmError, match=f"advantage 'a' .*my_advantage.*{message}"):
        Advantage("a", my_advantage, config)(batch)
    with pytest.raises(AlgorithmError, match=f"policy loss 'b' .*my_loss.*{message}"):
        PolicyLoss("b", my_loss, config)(mask, mask.float().requires_grad_(), mask, mask)


@on_verl
def test_a_loss_with_no_gradient(batch):
    mask = batch.batch["response_mask"]

    with pytest.raises(AlgorithmError, match="no gradient"):
        PolicyLoss("b", lambda advantages, **_: advantages, build().config)(
            mask, mask.float().requires_grad_(), mask, mask
        )


@on_verl
def test_padding_may_hold_anything_and_returns_follow_the_values(batch):
    batch.batch["values"] = batch.batch["response_mask"] * 0.5

    Advantage("a", lambda batch, config: 2 / batch.batch["response_mask"], build().config)(batch)

    assert batch.batch["advantages"].tolist() == [[2, 2, 2], [2, 0, 0]]
    assert batch.batch["returns"].tolist() == [[2.5, 2.5, 2.5], [2.5, 0, 0]]


@on_verl
def test_a_batch_reward_takes_the_place_of_the_earlier_score(batch):
    async def with_details(batch):
        return [{"score": 1, "why": "long"}, {"score": True, "why": "short"}]

    BatchReward(lambda batch: [0.25, 0.5])(batch)
    assert batch.batch["rm_scores"].tolist() == [[0, 0, 0.25], [0.5, 0, 0]]
    assert batch.non_tensor_batch["acc"].tolist() == [0.25, 0.5]

    BatchReward(with_details)(batch)
    assert batch.batch["rm_scores"].tolist() == [[0, 0, 1], [1, 0, 0]]
    assert batch.meta_info["reward_extra_keys"] == ["score", "why"] and "acc" not in batch.non_tensor_batch


@on_verl
@pytest.mark.parametrize(
    ("result", "message"),
    [
        ([1.0], "1 scores for 2 responses"),
        (1.0, "one score for each response"),
        ([1.0, None], "None for row 8 .* of sums"),
        ([float("inf"), 1], "inf for row 7"),
        ([{"acc": 1}, 1], "under 'score'"),
        (["1", "2"], "'1' for row 7"),
    ],
)
def test_a_faulty_batch_reward(batch, result, message):
    def my_reward(batch):
        return result

    with pytest.raises(AlgorithmError, match=f"batch reward .*my_reward.*{message}"):
        BatchReward(my_reward)(batch)
