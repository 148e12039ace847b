"""The examples, each loaded as the script that it is, so that its functions reach the workers by value."""

import runpy
from pathlib import Path

import pytest

from verl_compat.agent_loop.registry import LOOPS

pytestmark = pytest.mark.cluster
EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def train(cpu_cluster, tiny_job):
    def train(name, *overrides):
        script = runpy.run_path(str(EXAMPLES / name), run_name="a_script")
        return script["train"](tiny_job(*script["SETTINGS"], *overrides))

    yield train
    LOOPS.clear()


@pytest.mark.sampled("0.7.1")
def test_dapo(train):
    metrics = train("dapo.py", "trainer.total_training_steps=2")

    assert len((EXAMPLES / "dapo.py").read_text().splitlines()) < 80
    # Every group that was kept has a right response and a wrong one, so each has advantages.
    assert 0.25 <= metrics["dapo/right"] <= 0.75
    assert metrics["critic/score/min"] < -1 and metrics["actor/grad_norm"] > 0
    assert 0 <= metrics["dapo/clipped"] <= 1


@pytest.mark.sampled("0.7.0")
def test_tool_agent(train):
    metrics = train("tool_agent.py", "trainer.total_training_steps=2")

    assert metrics["agent/tool_calls"] > 0
    assert metrics["num_turns/mean"] == pytest.approx(2 + 2 * metrics["agent/tool_calls"])


@pytest.mark.full
def test_curriculum(train):
    metrics = train("curriculum.py")

    assert metrics["curriculum/level"] == 3
    assert 3 <= metrics["training/global_step"] < 12
