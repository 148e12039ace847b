"""examples/real.py, with a model, data and reward of the user's own."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.cluster, pytest.mark.engines, pytest.mark.full]
SCRIPT = Path(__file__).parents[2] / "examples/real.py"


def test_it_prints_the_users_reward_at_each_step(shared_cluster, tiny_job, tmp_path):
    shared_cluster.stop()
    job = tiny_job()
    (tmp_path / "my reward.py").write_text("def compute_score(**_):\n    return 0.75\n")
    own = ["--model", job.actor_rollout_ref.model.path, "--data", job.data.train_files, "--reward", "my reward.py"]
    command = [sys.executable, SCRIPT, "--cpu", "--steps=2", *own, "data.max_response_length=8"]
    printed = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert re.findall(r"step +(\d+) +reward (\S+)", printed) == [("1", "0.75"), ("2", "0.75")]
