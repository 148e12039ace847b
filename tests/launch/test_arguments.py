"""A translated override stays where its original stood, behind the same flag."""

import pytest

from verl_compat.launch.arguments import Arguments, key_of

#: One key moves, one is split, and one is not needed any more.
BECOMES = {"data.a": ["data.x"], "data.b": ["data.y", "data.z"], "data.c": []}


def translated(word):
    return [f"{key}={word.partition('=')[2]}" for key in BECOMES.get(key_of(word), [key_of(word)])]


def replaced(command, *more, is_for_hydra=False):
    arguments = Arguments(command.split(), is_for_hydra=is_for_hydra, choices=set())
    last = {key_of(word): word for word in arguments.overrides}.values()
    overrides = [*(new for word in last for new in translated(word)), *more]
    words, problems = arguments.replaced(
        overrides, lambda key: {old for old, new in BECOMES.items() if key in new}, translated
    )
    return " ".join(words), problems


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("--set data.k=1 --name n --set data.a=2", "--set data.k=1 --name n --set data.x=2"),
        ("--set data.b=1 --set data.c=2 -v", "--set data.y=1 --set data.z=1 -v"),
        ("--set=data.b=1 --set=data.c=1 data.a=2", "--set=data.y=1 --set=data.z=1 data.x=2"),
        ("--train data.b=1 data.k=2 --eval data.a=3", "--train data.y=1 data.z=1 data.k=2 --eval data.x=3"),
        ("--train data.a=1 --eval data.a=2", "--train data.x=1 --eval data.x=2"),
        ("data.a=1 file data.k=2", "data.x=1 file data.k=2"),
    ],
)
def test_each_value_stays_behind_its_flag(command, expected):
    assert replaced(command) == (expected, [])


@pytest.mark.parametrize("command", ["--set data.b=1", "--set data.c=1 file"])
def test_a_flag_that_may_take_only_one_value_is_a_problem(command):
    (problem,) = replaced(command)[1]
    assert "follows --set" in problem


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("-m data.b=1", "-m data.y=1 data.z=1 more=1"),
        ("--info", "more=1 --info"),
        ("mine=1 --cfg job", "more=1 mine=1 --cfg job"),
    ],
)
def test_hydra_gets_its_overrides_side_by_side(command, expected):
    assert replaced(command, "more=1", is_for_hydra=True) == (expected, [])
