"""One place for each folder, and one job in it."""

import errno
import os
import signal
import subprocess
import sys
import threading

import pytest
from omegaconf import OmegaConf

from verl_compat import ConfigError
from verl_compat.checkpoints import anywhere, of_groups, output_folder

JOB = """
import os, sys
from pathlib import Path
from verl_compat.checkpoints import output_folder

with output_folder.locked(Path(sys.argv[1])):
    # As a data loader's process does, the fork outlives the job.
    if os.fork() == 0:
        print("holding", flush=True)
    sys.stdin.read()
"""


def config_for(folder, **trainer):
    return OmegaConf.create({"trainer": {"default_local_dir": str(folder), "save_freq": 1, **trainer}})


@pytest.fixture
def live_job(tmp_path):
    command = [sys.executable, "-c", JOB, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as job:
        assert job.stdout.readline() == "holding\n"
        yield job


def test_a_relative_folder_is_the_drivers_wherever_it_is_settled_again(tmp_path, monkeypatch):
    folders = {"resume_from_path": "old/global_step_2", "rollout_data_dir": "rows", "validation_data_dir": None}
    config = config_for("saved", **folders)
    for place in (tmp_path, tmp_path.parent):
        monkeypatch.chdir(place)
        output_folder.settle(config)

    assert config == config_for(tmp_path / "saved", **{key: to and f"{tmp_path}/{to}" for key, to in folders.items()})
    assert not os.listdir(tmp_path)


def test_a_trainer_on_a_node_that_lacks_the_drivers_checkpoint_is_refused(tmp_path):
    config, latest = config_for(tmp_path, resume_mode="auto"), tmp_path / "latest_checkpointed_iteration.txt"
    latest.write_text("2")
    output_folder.settle(config)
    latest.unlink()
    output_folder.settle(config)

    with pytest.raises(ConfigError, match="does not see it"), output_folder.held(config):
        pass


def test_a_second_job_is_refused_and_so_is_a_save_of_workers(live_job, tmp_path, monkeypatch):
    monkeypatch.setattr(output_folder, "WAIT_SECONDS", 0)
    config = config_for(tmp_path)

    with pytest.raises(ConfigError, match=rf"Another job \(pid {live_job.pid} on"), output_folder.held(config):
        pass
    with pytest.raises(ConfigError, match="Another job"):
        of_groups.save(config, {}, tmp_path / "global_step_1", 1)


@pytest.mark.parametrize("setting", [{"save_freq": -1}, {"val_only": True}], ids=str)
def test_a_job_that_never_saves_creates_nothing_and_is_not_refused(setting, live_job, tmp_path):
    for folder in (tmp_path, tmp_path / "new"):
        with output_folder.held(config_for(folder, **setting)):
            assert os.listdir(tmp_path) == [output_folder.LOCK_FILE]


def test_a_restart_outwaits_the_job_that_is_being_killed(live_job, tmp_path):
    threading.Timer(0.3, live_job.kill).start()

    with output_folder.held(config_for(tmp_path)):
        assert live_job.wait() == -signal.SIGKILL

    assert not os.listdir(tmp_path)


def test_a_file_system_without_locks_stops_no_job(live_job, tmp_path, monkeypatch):
    def no_locks(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(output_folder.fcntl, "flock", no_locks)
    # The nodes of a cluster that an earlier test has left running would still have locks.
    monkeypatch.setattr(anywhere, "disks", lambda: [anywhere.HERE])

    with output_folder.held(config_for(tmp_path)):
        assert str(os.getpid()) in (tmp_path / output_folder.LOCK_FILE).read_text()
