import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.cluster
EXAMPLE = Path(__file__).parents[2] / "examples" / "custom_loop.py"


@pytest.mark.sampled("0.7.1")
def test_the_example_trains(cpu_cluster, tiny_job):
    from verl_compat.agent_loop.registry import LOOPS

    example = runpy.run_path(str(EXAMPLE))
    try:
        steps = list(example["train"](tiny_job(*example["SETTINGS"], "trainer.total_training_steps=2")))
    finally:
        del LOOPS["speller"]
    assert len(steps) == 2
    assert all(step["gap"] < 1e-3 and step["actor/grad_norm"] > 0 for step in steps)


@pytest.mark.full
def test_the_example_runs_as_a_script_and_its_reward_rises():
    run = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=280)
    assert run.returncode == 0, run.stderr[-3000:]
    rewards = [float(reward) for reward in re.findall(r"step \d: reward ([\d.]+)", run.stdout)]
    assert len(rewards) == 6
    assert rewards[-1] > rewards[0] + 0.1
