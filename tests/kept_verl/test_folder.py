import os
import subprocess
import sys

import pytest
import small_verl
from small_verl import own_cache  # noqa: F401

from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.kept_verl import cache, folder

pytestmark = pytest.mark.usefixtures("own_cache", "project")


@pytest.fixture
def index(tmp_path, monkeypatch):
    small_verl.wheel(tmp_path / "wheels", "0.6.1")
    for name, value in {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path / "wheels")}.items():
        monkeypatch.setenv(name, value)
    return tmp_path / "wheels"


def after_use(kept, code):
    start = "import sys; from verl_compat.kept_verl import folder; folder.use(sys.argv[1])\n"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return subprocess.check_output([sys.executable, "-c", start + code, kept], text=True, env=environment).split()


@pytest.mark.parametrize("text", [".", "verl", "./verl/", "verl/verl", "link", "~/verl"])
def test_each_way_to_name_a_submodule_gives_it(tmp_path, monkeypatch, text):
    small_verl.write(tmp_path / "verl")
    (tmp_path / "link").symlink_to("verl/verl")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert folder.locate(text) == (tmp_path / "verl", "0.6.1")


def test_a_folder_that_is_named_like_a_release_is_the_folder(tmp_path):
    assert folder.locate(small_verl.write(tmp_path / "0.6.1", "0.7.0").name) == (tmp_path / "0.6.1", "0.7.0")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("empty", "git submodule update --init"),
        ("other", "has no verl/__init__.py"),
        ("absent", "is no folder"),
        ("", "is no folder"),
        ("0.6.7", "not a known verl release"),
        ("0.9.1", "can keep 0.6.0 to 0.8.0"),
        ("new", "most like 0.9.0"),
    ],
)
def test_what_cannot_be_kept_gets_its_cause(tmp_path, project, text, message):
    (tmp_path / "empty").mkdir()
    project.write("other/a.py", "")
    small_verl.write(tmp_path / "new", "0.9.0")
    with pytest.raises(ConfigError, match=message):
        folder.locate(text)


def test_a_release_is_fetched_once_without_its_dependencies_whatever_is_pinned(index, project, monkeypatch):
    monkeypatch.setenv("PIP_CONSTRAINT", str(project.write("pins.txt", "verl==0.9.1")))
    kept = folder.locate("v0.6.1")
    assert kept == (cache.root() / "verl-0.6.1", "0.6.1")
    assert (kept.folder / "verl/__init__.py").is_file()
    next(index.iterdir()).unlink()
    assert folder.locate("0.6.1") == kept


def test_a_fetch_that_fails_leaves_nothing(index, monkeypatch):
    with pytest.raises(UnavailableError, match=r"could not be fetched.*--target FOLDER"):
        folder.locate("0.7")
    assert os.listdir(cache.root()) == []
    monkeypatch.setattr(folder, "find_spec", lambda _: None)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("UV", raising=False)
    with pytest.raises(UnavailableError, match="Neither pip nor uv"):
        folder.locate("0.7")


def test_only_verl_and_the_recipes_come_from_a_checkout(tmp_path, project):
    theirs = {"examples/__init__.py": "", "recipe/a.py": "WHO = 'kept'", "recipe/b.py": "WHO = 'kept'"}
    kept = small_verl.write(tmp_path / "checkout", "0.6.1", theirs)
    small_verl.write(tmp_path, "0.7.0", {"examples/mine.py": "WHO = 'own'", "recipe/a.py": "WHO = 'own'"})
    code = "import verl, examples.mine, recipe.a, recipe.b, verl_compat\n"
    code += "print(verl.WHO, verl_compat.detect().version, examples.mine.WHO, recipe.a.WHO, recipe.b.WHO)"
    assert after_use(kept, code) == ["0.6.1", "0.6.1", "own", "own", "kept"]


def test_bytecode_is_read_from_the_cache_and_follows_the_source(tmp_path, project):
    kept = small_verl.write(tmp_path / "checkout")
    project.write("mine.py", "")
    code = "seen = []; sys.addaudithook(lambda event, about: event == 'compile' and seen.append(about[1]))\n"
    code += "import verl, mine; print(verl.WHO, len(seen))"
    assert [after_use(kept, code) for _ in range(2)] == [["0.6.1", "2"], ["0.6.1", "0"]]
    (kept / "verl/__init__.py").write_text("WHO = 'edited later'")
    assert after_use(kept, code) == ["edited", "later", "1"]
    assert not list(tmp_path.rglob("__pycache__"))


def test_the_installed_verl_is_found_behind_the_kept_one_and_an_older_one(tmp_path, monkeypatch):
    kept, older, installed = (small_verl.write(tmp_path / name, name) for name in ("0.8.0", "0.6.0", "0.7.1"))
    monkeypatch.setattr(sys, "path", [str(kept), str(older), str(installed)])
    assert folder.installed_folder(kept) == installed / "verl"
    monkeypatch.setattr(sys, "path", [str(kept)])
    with pytest.raises(UnavailableError, match="other than the kept one"):
        folder.installed_folder(kept)


def test_a_process_that_has_another_verl_cannot_keep_one(tmp_path, monkeypatch):
    with pytest.raises(UnavailableError, match="is not at"):
        folder.use(tmp_path)
    monkeypatch.setitem(sys.modules, "verl", pytest)
    with pytest.raises(ConfigError, match="already"):
        folder.use(small_verl.write(tmp_path))
