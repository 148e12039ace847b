"""The entries of a reward's dict reach `trainer.rollout_data_dir`. test_data.py shows it for `run`."""

import json
import subprocess
import sys

import pytest

from verl_compat.installed import traits
from verl_compat.testing import tiny_overrides

REWARD = """
def compute_score(solution_str, ground_truth, **_):
    return {"score": float(len(solution_str)), "said": solution_str}
"""


@pytest.mark.full
@pytest.mark.cluster
def test_under_verl_own_entry_point(cpu_cluster, tmp_path):
    if not traits.V1_TRAINER:
        pytest.skip("this release's trainer writes them by itself")
    (tmp_path / "mine.py").write_text(REWARD)
    words = [*tiny_overrides(tmp_path), f"reward.custom_reward_function.path={tmp_path}/mine.py"]
    words += ["trainer.total_training_steps=1", f"trainer.rollout_data_dir={tmp_path}/dump"]

    subprocess.run(
        [sys.executable, "-m", "verl_compat", "run", "-m", "verl.trainer.main_ppo", *words], cwd=tmp_path, check=True
    )

    with (tmp_path / "dump/1.jsonl").open() as lines:
        dumped = [json.loads(line) for line in lines]
    assert len(dumped) == 16 and [each["said"] for each in dumped] == [each["output"] for each in dumped]
