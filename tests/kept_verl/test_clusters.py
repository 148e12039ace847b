"""A kept fork on real vLLM: on nodes that share no disk, through Ray Client, and killed and resumed."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import verl_compat
from verl_compat.kept_verl import fit, folder

RUN = [sys.executable, "-m", "verl_compat", "run", "--keep"]
OVERRIDES = """
import json, sys
from verl_compat.testing import tiny_overrides
print(json.dumps(tiny_overrides(sys.argv[1], rollout="vllm")))
"""
WHERE = """
import json, ray, subprocess, sys
from verl.only_in_fork import MARK

def look():
    from verl.only_in_fork import MARK
    child = subprocess.check_output([sys.executable, "-c", "from verl.only_in_fork import MARK; print(MARK)"])
    return [MARK, int(child)]

ray.init()
print(json.dumps(ray.get(ray.remote(num_gpus=1)(look).remote())))
"""
ONE_FAR_NODE = {"nodes": [{"CPU": 0}, {"GPU": 1}], "own_disks": [0, 1]}

pytestmark = [pytest.mark.cluster, pytest.mark.full, pytest.mark.wheels]


@pytest.fixture
def fork(cpu_cluster, monkeypatch):
    """On the driver's disk."""
    if not fit.is_pair("0.6.1", verl_compat.detect().release):
        pytest.skip("only verl 0.9 serves a kept one")
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.defpath]))
    root, no_bytecode = cpu_cluster.disk / "my fork", shutil.ignore_patterns("__pycache__")
    shutil.copytree(folder.locate("0.6.1").folder / "verl", root / "verl", ignore=no_bytecode)
    shutil.copytree(Path(__file__).with_name("noting"), root / "recipe/noting", ignore=no_bytecode)
    (root / "verl/only_in_fork.py").write_text("MARK = 7")
    yield root
    assert not list(root.rglob("__pycache__"))
    shutil.rmtree(root)


@pytest.fixture
def job(fork, cpu_cluster, tmp_path):
    """The words after `python`. Each node has its cache on its own disk, if it has one."""
    (tmp_path / "overrides.py").write_text(OVERRIDES)
    overrides = json.loads(subprocess.check_output([*RUN, fork, tmp_path / "overrides.py", tmp_path]).splitlines()[-1])
    variables = {"NOTES": tmp_path / "notes", "XDG_CACHE_HOME": cpu_cluster.disk / "cache"}
    overrides += [f"+ray_kwargs.ray_init.runtime_env.env_vars.{name}={value}" for name, value in variables.items()]
    return ["-m", "recipe.noting.main", *overrides]


def notes_in(tmp_path):
    return [json.loads(line) for line in (tmp_path / "notes").read_text().splitlines()]


def served_steps(log):
    """The steps that were logged. Each must have sampled from the trained weights."""
    steps = re.findall(r"step:(\d+) .*?rollout_probs_diff_max:([\d.e-]+)", log)
    # bfloat16 alone gives up to 5e-4, and one missed sync about 5e-3.
    assert all(float(gap) < 1e-3 for _, gap in steps), steps
    return [int(step) for step, _ in steps]


@pytest.mark.engines
@pytest.mark.parametrize("cpu_cluster", [{"nodes": [{"GPU": 1}, {"GPU": 1}], "own_disks": [0, 1]}], indirect=True)
def test_a_fork_trains_on_two_nodes_that_share_no_disk(cpu_cluster, fork, job, tmp_path):
    stale = shutil.copytree(fork, cpu_cluster.own_disks[0] / fork.name)
    (stale / "verl/only_in_fork.py").write_text("MARK = 6")

    log = subprocess.check_output([*RUN, fork, *job, "trainer.nnodes=2"], cwd=tmp_path, text=True)

    notes = notes_in(tmp_path)
    assert served_steps(log) == [1, 2, 3]
    assert (len(notes), len({note["node"] for note in notes})) == (6, 2)
    assert all(note["mark"] == 7 and note["gradient"] > 0 for note in notes)
    assert all(list(disk.glob("cache/verl_compat/kept-*/verl")) for disk in cpu_cluster.own_disks.values())


@pytest.mark.parametrize("cpu_cluster", [{**ONE_FAR_NODE, "client": True}], indirect=True)
def test_through_ray_client_a_task_and_its_child_get_the_fork(fork, tmp_path):
    (tmp_path / "where.py").write_text(WHERE)
    assert json.loads(subprocess.check_output([*RUN, fork, "where.py"], cwd=tmp_path).splitlines()[-1]) == [7, 7]


@pytest.mark.engines
def test_a_scripts_job_saves_is_killed_and_resumes(cpu_cluster, fork, job, tmp_path):
    (tmp_path / "train.sh").write_text(f'set -e\npython3 {shlex.join(job)} trainer.save_freq=1 "$@"\n')
    command, latest = [*RUN, fork, "train.sh"], tmp_path / "checkpoints/latest_checkpointed_iteration.txt"
    with subprocess.Popen([*command, "trainer.total_training_steps=16"], cwd=tmp_path, start_new_session=True) as first:
        while not latest.exists():
            assert first.poll() is None
            time.sleep(0.05)
        os.killpg(first.pid, signal.SIGKILL)
    cpu_cluster.reset()
    saved = int(latest.read_text())
    (tmp_path / "notes").unlink()

    log = subprocess.check_output([*command, f"trainer.total_training_steps={saved + 2}"], cwd=tmp_path, text=True)

    notes = notes_in(tmp_path)
    assert served_steps(log) == [note["updates"] for note in notes] == [saved + 1, saved + 2]
    assert all(note["gradient"] > 0 and Path(note["verl"]).is_relative_to(fork) for note in notes)
