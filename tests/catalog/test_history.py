"""Following a path from one release to another."""

import pytest

from verl_compat.catalog import history


@pytest.mark.parametrize(
    ("dotted", "path"),
    [
        ("verl.protocol", "verl.protocol"),
        ("verl.protocol.DataProto.union", "verl.protocol:DataProto.union"),
        ("verl.no_such_module.Name", "verl:no_such_module.Name"),
        ("verl.protocol:DataProto", "verl.protocol:DataProto"),
    ],
)
def test_a_dotted_name_is_split_after_its_module(dotted, path):
    assert history.to_path(dotted) == path


def test_a_change_after_the_wanted_release_does_not_end_an_equivalence():
    old = "verl.experimental.reward.reward_loop.base:RewardLoopManagerBase"
    assert history.equivalent(old, "0.7.0") == "verl.experimental.reward_loop.reward_manager.base:RewardManagerBase"


def test_a_change_in_the_very_next_release_leaves_no_path_to_try():
    assert history.equivalents("verl.workers.rollout.vllm_rollout.vllm_rollout:vLLMAsyncRollout", "0.7.1") == []
