"""`fix` writes all files or none, and changes nothing about them but their text."""

import os
import signal
import subprocess
import sys

import pytest

OLD = "actor_rollout_ref:\n  actor:\n    grad_clip: 0.3\n"
NEW = OLD.replace("grad_clip", "optim:\n      clip_grad")
FIX = ("fix", "--to", "0.9.1")


def test_keeps_the_owner_the_special_bits_and_extended_attributes(project):
    file = project.write("a.yaml", OLD)
    if os.geteuid() == 0:
        os.chown(file, 12, 34)
    file.chmod(0o6750)
    try:
        os.setxattr(file, "user.note", b"mine")
    except (OSError, AttributeError):
        pytest.skip("this file system has no extended attributes")
    before = file.stat()
    project.run(*FIX)
    after = file.stat()
    assert (after.st_mode, after.st_uid, after.st_gid) == (before.st_mode, before.st_uid, before.st_gid)
    assert (file.read_text(), os.getxattr(file, "user.note")) == (NEW, b"mine")


def test_a_file_with_a_hard_link_is_left(project):
    file = project.write("a.yaml", OLD)
    os.link(file, "b.txt")
    assert "Cannot write a.yaml: it has other hard links" in project.run(*FIX).stdout
    assert (file.read_text(), file.stat().st_nlink) == (OLD, 2)


@pytest.mark.parametrize("real", ["elsewhere/a.yaml", "mine/site-packages/a.yaml", "mine/out/.hydra/config.yaml"])
def test_a_link_does_not_lead_to_files_of_others(project, real):
    file = project.write(real, OLD)
    project.write("mine/b.txt", "").with_name("link.yaml").symlink_to(file)
    assert "Not rewritten: it" in project.run(*FIX, "mine").stdout
    assert file.read_text() == OLD
    project.run(*FIX, real)
    assert file.read_text() == NEW


def test_the_diff_names_the_file_behind_a_link(project):
    file = project.write("real/a.yaml", OLD)
    (project.root / "a.yaml").symlink_to(file)
    subprocess.run(["git", "apply", "-p0"], input=project.run(*FIX, "--diff").stdout_bytes, check=True)
    assert file.read_text() == NEW


def test_a_script_that_cannot_be_replaced_takes_back_its_config(project, monkeypatch):
    def replace(old, new, replace=os.replace):
        if new.endswith("go.sh"):
            raise OSError(16, "Device or resource busy")
        replace(old, new)

    text = "hydra:\n  searchpath: [pkg://verl.trainer.config]\ndefaults: [ppo_trainer, _self_]\n" + OLD
    project.write(
        "z/go.sh", "python -m verl.trainer.main_ppo -cp $PWD/conf -cn job actor_rollout_ref.actor.grad_clip=1"
    )
    config, other = project.write("conf/job.yaml", text), project.write("other.yaml", OLD)
    monkeypatch.setattr(os, "replace", replace)
    assert "Cannot write z/go.sh: Device or resource busy" in project.run(*FIX).stdout
    assert (config.read_text(), other.read_text()) == (text, NEW)
    assert not list(project.root.rglob(".verl-compat-*"))


def test_sigterm_waits_until_all_files_are_in_place(project):
    files = [project.write(name, OLD) for name in ("a.yaml", "b.yaml")]
    code = "import os, verl_compat.cli as cli; os.fsync = lambda _: os.kill(os.getpid(), 15); cli.main()"
    assert subprocess.run([sys.executable, "-c", code, *FIX]).returncode == -signal.SIGTERM
    assert [file.read_text() for file in files] == [NEW, NEW]
    assert sorted(os.listdir()) == [".git", "a.yaml", "b.yaml"]
