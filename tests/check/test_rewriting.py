"""Rewriting imports, and writing files."""

import ast
import os
import subprocess

import pytest
from hypothesis import HealthCheck, given, settings, strategies

MAIN = "from verl.trainer.main_ppo import"
BROKEN = f"{MAIN} TaskRunner\n"
FIXED = "from verl_compat import TaskRunner\n"


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (f"{MAIN} TaskRunner as T  # noqa", "from verl_compat import TaskRunner as T  # noqa"),
        (f"{MAIN} TaskRunner, main  # noqa\n", f"{MAIN} main  # noqa\n{FIXED}"),
        (f"def f():\n\t{MAIN} main, TaskRunner", f"def f():\n\t{MAIN} main\n\t{FIXED.strip()}"),
        (f"if x: {MAIN} main, TaskRunner; y = 1\n", f"if x: {MAIN} main; {FIXED.strip()}; y = 1\n"),
        (f"{MAIN} (\n    TaskRunner,\n    main,  # ours\n)\n", f"{MAIN} (\n    main,  # ours\n)\n{FIXED}"),
        (f"{MAIN} (\n    main,\n    TaskRunner,  # why\n)\n", f"{MAIN} (\n    main,\n    # why\n)\n{FIXED}"),
        (
            f"{MAIN} (\n    TaskRunner,  # a\n    create_rl_dataset,\n)\n",
            "from verl_compat import (\n    TaskRunner,  # a\n    create_rl_dataset,\n)\n",
        ),
        (f"x = 'é'; {MAIN} TaskRunner", "x = 'é'; from verl_compat import TaskRunner"),
        (
            "from verl.workers.rollout.utils import get_free_port",
            "from verl_compat import get_held_port as get_free_port",
        ),
        (
            "from verl.experimental.fully_async_policy.ray_trainer import FullyAsyncRayPPOTrainer",
            "from verl_compat import FullyAsyncRayPPOTrainer",
        ),
    ],
)
def test_rewrites_to_stable_names(project, old, new):
    assert project.fixed("a.py", old) == new


@pytest.mark.parametrize(
    ("target", "old", "new"),
    [
        ("0.9.1", f"{MAIN} create_rl_dataset", "from verl.trainer.ppo.utils import create_rl_dataset"),
        ("0.6.1", "from verl.trainer.ppo.utils import create_rl_dataset", f"{MAIN} create_rl_dataset"),
        (
            "0.9.1",
            "from verl.experimental.reward.reward_loop.naive import NaiveRewardLoopManager",
            "from verl.experimental.reward_loop.reward_manager.naive import "
            "NaiveRewardManager as NaiveRewardLoopManager",
        ),
        (
            "0.9.1",
            "from verl.utils.reward_score import math",
            "from verl.utils.reward_score import math_reward as math",
        ),
        ("0.9.1", "import verl.workers.roles.utils.losses as L", "import verl.workers.utils.losses as L"),
    ],
)
def test_rewrites_to_one_releases_spelling(project, target, old, new):
    assert project.fixed("a.py", old, "--to", target) == new


@pytest.mark.parametrize(
    ("code", "options"),
    [
        ("from verl import DataProto", ()),
        ("from verl.workers.fsdp_workers import ActorRolloutRefWorker", ()),
        ("from verl.experimental.agent_loop.agent_loop import AsyncLLMServerManager", ("--to", "0.9.1")),
        ("from verl.workers.rollout.utils import get_free_port", ("--to", "0.9.1")),
        (BROKEN, ("--to", "0.9.1")),
        (BROKEN, ("--ignore", "missing-name")),
        (f"{MAIN} TaskRunner  # verl-compat: ignore", ()),
        (f"try:\n    {BROKEN}except ImportError:\n    TaskRunner = None", ()),
        ("mock.patch('verl.trainer.main_ppo.create_rl_dataset')", ("--to", "0.9.1")),
    ],
)
def test_leaves(project, code, options):
    assert project.fixed("a.py", code, *options) == code


@pytest.mark.parametrize(
    ("start", "newline", "encoding"),
    [("", "\r\n", "utf-8-sig"), ("# coding: latin-1\n", "\n", "latin-1"), ("\f\n", "\r", "utf-8")],
)
def test_keeps_encoding_and_line_ends(project, start, newline, encoding):
    old, new = (
        f"{start}# café\n{text}x = 1".replace("\n", newline).encode(encoding)
        for text in (f"{MAIN} main, TaskRunner\n", f"{MAIN} main\n{FIXED}")
    )
    assert project.fixed("a.py", old) == new


NAMES = {"TaskRunner": True, "create_rl_dataset as make": True, "main": False, "run_ppo as go": False}


@settings(max_examples=60, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(strategies.lists(strategies.sampled_from(sorted(NAMES)), unique=True, min_size=1), strategies.data())
def test_any_layout_keeps_its_names_and_comments(project, names, data):
    bracketed = data.draw(strategies.booleans())
    commas = [",", " , ", ", \\\n  ", *([",\n  ", ",  # a, b\n  ", "  # c\n  , "] if bracketed else [])]
    body = "".join(name + data.draw(strategies.sampled_from(commas)) for name in names[:-1]) + names[-1]
    ending = data.draw(strategies.sampled_from(["", ",", ",\n", "\n", " # d\n"]))
    old = f"{MAIN} ({body}{ending})\n" if bracketed else f"{MAIN} {body}\n"
    new = project.fixed("a.py", old.encode()).decode()
    imported = {ast.unparse(name): node.module == "verl_compat" for node in ast.parse(new).body for name in node.names}
    assert imported == {name: NAMES[name] for name in names}
    assert new.count("#") == old.count("#")


def test_lists_what_is_left_at_its_new_line(project):
    project.write("a.py", f"{MAIN} main, TaskRunner\nimport verl.interactions\n")
    result = project.run("fix")
    assert result.exit_code == 1
    assert "a.py:3:8: error[missing-module]" in result.stdout
    assert "Fixed 1 problem in 1 file. 1 left for you." in result.stdout


@pytest.mark.parametrize("content", [BROKEN, BROKEN.strip(), "\ufeff" + BROKEN.replace("\n", "\r\n")])
def test_the_diff_applies_and_writes_nothing(project, content):
    file = project.write("a.py", content.encode())
    result = project.run("fix", "--diff")
    assert (result.exit_code, file.read_bytes()) == (1, content.encode())
    subprocess.run(["git", "apply", "-p0"], input=result.stdout_bytes, check=True)
    assert file.read_bytes() == content.replace("verl.trainer.main_ppo", "verl_compat").encode()


def test_keeps_the_mode_and_the_link(project):
    file = project.write("real/a.txt", BROKEN)
    file.chmod(0o750)
    (project.root / "link.py").symlink_to(file)
    assert project.run("fix").exit_code == 0
    assert (project.root / "link.py").is_symlink()
    assert (file.read_text(), file.stat().st_mode & 0o777) == (FIXED, 0o750)


def test_a_write_that_fails_leaves_the_file_whole(project, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    file = project.write("a.py", BROKEN)
    monkeypatch.setattr(os, "fsync", full)
    result = project.run("fix")
    assert result.exit_code == 2
    assert "Cannot write a.py: No space left on device" in result.stdout
    assert file.read_text() == BROKEN
    assert sorted(os.listdir()) == [".git", "a.py"]


def test_a_read_only_file_stays_and_the_rest_are_fixed(project):
    locked, other = project.write("a.py", BROKEN), project.write("b.py", BROKEN)
    locked.chmod(0o444)
    assert "Cannot write a.py: it is read-only" in project.run("fix").stdout
    assert (locked.read_text(), other.read_text()) == (BROKEN, FIXED)
