import pytest

from verl_compat.agent_loop.registry import LOOPS


@pytest.fixture(autouse=True)
def forget_loops():
    before = dict(LOOPS)
    yield
    LOOPS.clear()
    LOOPS.update(before)
