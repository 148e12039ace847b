"""A reward manager's function is checked, and the manager can still be sent to another process."""

import asyncio
import sys
from types import SimpleNamespace

import pytest

from verl_compat.errors import AlgorithmError
from verl_compat.reward import contract

ROW = {"data_source": "letters", "extra_info": {"index": 3}, "reward_router_address": None}


def plain(data_source, answer):
    return sys.exit(4) if answer == "exit" else answer


async def awaited(data_source, answer):
    return plain(data_source, answer)


@pytest.mark.verl
@pytest.mark.parametrize("function", [plain, awaited])
def test_a_held_manager_checks_its_scores_after_pickling(function):
    from ray import cloudpickle

    manager = SimpleNamespace(compute_score=function, is_async_reward_score=function is awaited)
    contract.hold_manager(manager)
    held = cloudpickle.loads(cloudpickle.dumps(manager)).compute_score

    def score(answer):
        result = held(**ROW, answer=answer)
        return asyncio.run(result) if function is awaited else result

    assert score(True) == 1.0
    for answer, fault in ((float("nan"), "returned nan"), ("exit", r"called sys.exit\(4\)")):
        with pytest.raises(AlgorithmError, match=rf"{function.__name__}\) {fault} for row 3"):
            score(answer)
