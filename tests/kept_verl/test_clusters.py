"""A kept fork on real vLLM: on nodes that share no disk, through Ray Client, and killed and resumed."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import small_verl

import verl_compat
from older_jobs import for_kept
from verl_compat.kept_verl import fit
from verl_compat.testing import read_curve, tiny_overrides
from wheels import unpacked

RUN = [sys.executable, "-m", "verl_compat", "run", "--keep"]
WHERE = """
import json, ray, subprocess, sys

def look():
    import verl
    child = subprocess.check_output([sys.executable, "-c", "import verl; print(verl.WHO)"], text=True)
    return [verl.WHO, child.strip()]

ray.init()
print(json.dumps(ray.get(ray.remote(num_gpus=1)(look).remote())))
"""
OWN_DISKS = {"own_disks": [0, 1], "fork": False}

pytestmark = [pytest.mark.cluster, pytest.mark.full]


@pytest.fixture(autouse=True)
def serving_verl():
    if not fit.is_pair("0.6.1", verl_compat.detect().release):
        pytest.skip("only verl 0.9 serves a kept one")


def write_fork(root, mark=7):
    no_bytecode = shutil.ignore_patterns("__pycache__")
    shutil.copytree(unpacked("0.6.1") / "verl", root / "verl", ignore=no_bytecode)
    shutil.copytree(Path(__file__).with_name("noting"), root / "recipe/noting", ignore=no_bytecode)
    (root / "verl/only_in_fork.py").write_text(f"MARK = {mark}")
    return root


def job(folder, **variables):
    """The words after `python`."""
    variables["NOTES"] = folder / "notes"
    overrides = for_kept(tiny_overrides(folder, rollout="vllm"), "0.6.1")
    overrides += [f"+ray_kwargs.ray_init.runtime_env.env_vars.{name}={value}" for name, value in variables.items()]
    return ["-m", "recipe.noting.main", *overrides, "actor_rollout_ref.rollout.mode=sync"]


def trained(folder):
    """What each rank noted at each step. Every step must learn, and must have sampled from the trained weights."""
    notes = [json.loads(line) for line in (folder / "notes").read_text().splitlines()]
    steps = [step for step in read_curve(folder / "checkpoints") if "actor/grad_norm" in step]
    print([(step["actor/grad_norm"], step["training/rollout_probs_diff_max"]) for step in steps], notes)
    assert all(note["mark"] == 7 and note["gradient"] > 0 for note in notes)
    # bfloat16 alone gives up to 5e-4, and one missed sync about 5e-3.
    assert max(step["training/rollout_probs_diff_max"] for step in steps) < 1e-3
    return notes


@pytest.mark.engines
def test_a_scripts_job_saves_is_killed_and_resumes(shared_cluster, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.pathsep.join([str(Path(sys.executable).parent), os.defpath]))
    fork = write_fork(tmp_path / "my fork")
    cluster = shared_cluster.get(keep=str(fork))
    (tmp_path / "train.sh").write_text(f'set -e\npython3 {shlex.join(job(tmp_path))} trainer.save_freq=1 "$@"\n')
    command, latest = [*RUN, fork, "train.sh"], tmp_path / "checkpoints/latest_checkpointed_iteration.txt"
    with subprocess.Popen([*command, "trainer.total_training_steps=16"], cwd=tmp_path, start_new_session=True) as first:
        while not latest.exists():
            assert first.poll() is None
            time.sleep(0.05)
        os.killpg(first.pid, signal.SIGKILL)
    cluster.reset()
    saved = int(latest.read_text())
    (tmp_path / "notes").unlink()

    subprocess.run([*command, f"trainer.total_training_steps={saved + 2}"], cwd=tmp_path, check=True)

    notes = trained(tmp_path)
    assert [note["updates"] for note in notes] == [saved + 1, saved + 2]
    assert all(Path(note["verl"]).is_relative_to(fork) for note in notes)
    assert not list(fork.rglob("__pycache__"))


@pytest.mark.engines
@pytest.mark.parametrize("cpu_cluster", [{"nodes": [{"GPU": 1}, {"GPU": 1}], **OWN_DISKS}], indirect=True)
def test_a_fork_trains_on_two_nodes_that_share_no_disk(cpu_cluster, tmp_path):
    fork = write_fork(cpu_cluster.disk / "my fork")
    # One node has nothing at that path, and the other has an older copy.
    write_fork(cpu_cluster.own_disks[0] / fork.name, mark=6)
    words = job(tmp_path, XDG_CACHE_HOME=cpu_cluster.disk / "cache")

    subprocess.run([*RUN, fork, *words, "trainer.nnodes=2"], cwd=tmp_path, check=True)

    notes = trained(tmp_path)
    assert (len(notes), len({note["node"] for note in notes})) == (6, 2)
    assert all(list(disk.glob("cache/verl_compat/kept-*/verl")) for disk in cpu_cluster.own_disks.values())


@pytest.mark.parametrize("cpu_cluster", [{"nodes": [{}, {"GPU": 1}], "client": True, **OWN_DISKS}], indirect=True)
def test_through_ray_client_a_task_and_its_child_get_the_kept_verl(cpu_cluster, tmp_path):
    (tmp_path / "where.py").write_text(WHERE)
    output = subprocess.check_output([*RUN, small_verl.write(cpu_cluster.disk / "kept"), "where.py"], cwd=tmp_path)
    assert json.loads(output.splitlines()[-1]) == ["0.6.1", "0.6.1"]
