"""Subclasses, re-exports and version tests that come from another file of the project."""

import pytest

from verl_compat.catalog import span

BASE = "from verl.trainer.ppo.ray_trainer import RayPPOTrainer\n"
ARGUMENTS = "config, tokenizer, roles, pools, reward_fn=score"
REFUSED = "call-arguments", "0.7.1 to 0.9.1"


def found(project, files):
    for name, text in files.items():
        project.write(name, text)
    # In a small project each file is parsed, which would hide a file that the search passes over.
    project.write("large.py", "#" * 300_000)
    return [(row["path"], row["line"], row["rule"], span(row["fails_on"])) for row in project.findings()]


@pytest.mark.parametrize(
    ("importing", "name"),
    [
        ("from app.core.base import Mine", "Mine"),
        ("from .core.base import Mine as Renamed", "Renamed"),
        ("from app import Child", "Child"),
        ("from app.core import base", "base.Mine"),
        ("import app.core.base", "app.core.base.Mine"),
        ("import app.core.base as short", "short.Mine"),
        ("from app.core.base import *", "Mine"),
        ("from app.core.base import RayPPOTrainer", "RayPPOTrainer"),
    ],
)
def test_a_class_is_followed_through_imports(project, importing, name):
    files = {
        "src/app/__init__.py": "from .child import Child",
        "src/app/child.py": "from app.core.base import Mine\nclass Child(Mine): ...",
        "src/app/core/__init__.py": "",
        "src/app/core/base.py": f"{BASE}class Mine(RayPPOTrainer):\n    def more(self):\n        from app import main",
        "src/app/main.py": f"{importing}\n{name}({ARGUMENTS})",
    }
    assert found(project, files) == [("src/app/main.py", 2, *REFUSED)]


def test_a_file_that_uses_verl_gets_a_class_through_one_that_does_not(project):
    files = {
        "a.py": f"import verl\nfrom b import Middle\nMiddle({ARGUMENTS})",
        "b.py": "from c import Mine\nclass Middle(Mine): ...",
        "c.py": f"{BASE}class Mine(RayPPOTrainer): ...",
    }
    assert found(project, files) == [("a.py", 3, *REFUSED)]


@pytest.mark.parametrize(
    ("constructor", "is_refused"),
    [
        ("def __init__(self, *args, mine=1, **kwargs):\n        super().__init__(*args, **kwargs)", True),
        ("def __init__(self, *args, reward_fn=None, **kwargs):\n        super().__init__(*args, **kwargs)", False),
        ("def __init__(self, *a, **k):\n        k.pop('reward_fn')\n        super().__init__(*a, **k)", False),
    ],
)
def test_keywords_that_a_constructor_hands_on(project, constructor, is_refused):
    files = {
        "base.py": f"{BASE}class Mine(RayPPOTrainer):\n    {constructor}",
        "main.py": f"from base import Mine\nMine({ARGUMENTS})",
    }
    assert found(project, files) == [("main.py", 2, *REFUSED)] * is_refused


def test_members_come_from_verl_or_from_the_class_between(project):
    files = {
        "base.py": f"{BASE}class Mine(RayPPOTrainer):\n    def prepare(self):\n        self.val_reward_fn = None",
        "child.py": "from base import Mine\nclass Child(Mine):\n    def go(self):\n"
        "        self.prepare(), self.val_reward_fn\n        self.reward_fn",
    }
    assert found(project, files) == [("child.py", 5, "missing-member", "0.7.1 to 0.9.1")]


@pytest.mark.parametrize("test", ["compat.IS_OLD", "compat.is_old()"])
def test_a_guard_in_another_file(project, test):
    files = {
        "compat.py": "import verl\nIS_OLD = parse(verl.__version__) < parse('0.8')\ndef is_old():\n    return IS_OLD",
        "main.py": f"import compat\nif {test}:\n    import verl.workers.fsdp_workers, verl.nowhere",
    }
    assert found(project, files) == [("main.py", 3, "missing-module", "0.6.0 to 0.7.1")]


def test_a_module_of_the_same_name_in_another_folder_is_not_taken(project):
    files = {
        "one/base.py": f"{BASE}class Mine(RayPPOTrainer): ...",
        "two/base.py": "class Mine: ...",
        **{f"{folder}/main.py": f"from base import Mine\nMine({ARGUMENTS})" for folder in ("one", "two")},
    }
    assert found(project, files) == [("one/main.py", 2, *REFUSED)]


def test_a_long_chain_of_files_is_followed_to_its_end(project):
    files = {f"m{n:02}.py": f"import verl\nfrom m{n + 1:02} import Mine" for n in range(1, 30)}
    files |= {"m00.py": f"from m01 import Mine\nMine({ARGUMENTS})", "m30.py": f"{BASE}class Mine(RayPPOTrainer): ..."}
    assert found(project, files) == [("m00.py", 2, *REFUSED)]


def test_a_star_import_from_verl(project):
    code = f"from verl.trainer.ppo.ray_trainer import *\nRayPPOTrainer({ARGUMENTS})"
    assert project.check("a.py", code) == [(2, *REFUSED)]
