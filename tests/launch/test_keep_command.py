"""The `--keep` command in the refusals of `run --from`, and in the verdict of `check --from`."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import small_verl

import verl_compat
from verl_compat.launch.keep_command import advice

OWN_ACTOR = "from verl.workers.actor import DataParallelPPOActor\n\nclass Mine(DataParallelPPOActor): ...\n"
OWN_ACTOR += "from verl.trainer.ppo.ray_trainer import RayPPOTrainer\n"

pytestmark = pytest.mark.usefixtures("project")


def command_in(text):
    return shlex.split(text[text.index("verl-compat run --keep") :].splitlines()[0])[3:]


def advised(*arguments, source="0.6.1", installed="0.9.1"):
    return advice(source, installed, [Path()], ["a b.sh"], arguments)


def test_the_users_words_stay_words():
    words = ["trainer.logger=['console', 'wandb']", "+name=a;$(b) c", "data.prompt_key=question", "+own.beta=0.5"]
    assert command_in(advised(*words)) == ["0.6.1", "a b.sh", *words]


@pytest.mark.parametrize("words", [["+judge.api_key=abc"], ["--token", "abc"], ["a=https://me:abc@x"], ["a=abc\nd"]])
def test_arguments_that_may_hold_a_secret_are_not_repeated(words):
    assert "abc" not in (text := advised(*words))
    assert "with the same arguments" in text


@pytest.mark.parametrize(("source", "installed"), [("0.5.0", "0.9.1"), ("0.9.0", "0.9.1"), ("0.6.1", "0.8.0")])
def test_there_is_none_for_releases_that_make_no_pair(source, installed):
    assert not advised(source=source, installed=installed)


@pytest.mark.parametrize("place", ["verl", "third party/verl", "deep/down/fork"])
def test_the_projects_own_verl_is_the_one_to_keep(project, place):
    project.write(".gitmodules", '[submodule "a"]\r\n\tpath = deep/down/fork\r\n')
    small_verl.write(project.root / place, "0.7.0")
    assert command_in(advised())[0] == f"./{place}"


def test_a_submodule_that_is_still_empty_is_not_replaced_by_the_release(project):
    project.write(".gitmodules", '[submodule "verl"]\n\tpath = verl\n')
    (project.root / "verl").mkdir()
    assert command_in(advised())[0] == "./verl"


@pytest.mark.parametrize(
    ("text", "engine", "target", "expected"),
    [
        (OWN_ACTOR, "vllm", "0.9.1", ["0.6.1", "my train.sh"]),
        (OWN_ACTOR, "sglang", "0.9.1", None),
        (OWN_ACTOR, "vllm actor_rollout_ref.hybrid_engine=False", "0.9.1", None),
        (OWN_ACTOR, "vllm", "0.8.0", None),
        ("from verl.trainer.ppo.reward import compute_reward", "vllm", "0.9.1", None),
    ],
)
def test_check_gives_it_where_from_is_not_enough_and_keep_is(project, text, engine, target, expected):
    project.write("main.py", text)
    project.write("my train.sh", f"python main.py actor_rollout_ref.rollout.name={engine}")
    output = project.run("check", "--from", "0.6.1", "--verl", target).stdout
    assert (command_in(output) if "--keep" in output else None) == expected


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
@pytest.mark.parametrize("start", [["main.py", "data.seed=1"], ["train.sh", "a b"]])
def test_a_refusal_gives_the_command_as_the_user_would_type_it(project, start):
    project.write("main.py", OWN_ACTOR)
    project.write("train.sh", f"{sys.executable} main.py")
    run = [sys.executable, "-m", "verl_compat", "run", "--from", "0.6.1", *start]
    if not verl_compat.detect().release.startswith("0.9"):
        pytest.skip("only verl 0.9 serves a kept one")
    result = subprocess.run(run, capture_output=True, text=True)
    assert result.returncode == 1
    assert command_in(result.stderr) == ["0.6.1", *start]
