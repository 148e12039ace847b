import os
import shutil
from pathlib import Path

import pytest
import small_verl
from small_verl import own_cache  # noqa: F401

from verl_compat.errors import ConfigError, UnavailableError
from verl_compat.installed.source import KEPT
from verl_compat.kept_verl import nodes

SENT = {"verl/trainer/config/a.yaml": "a: 1", "verl/table.json": "{}", "recipe/mine/main.py": ""}
LEFT = {"recipe/mine/outputs/log.txt": "", "verl/.env": "", "verl/__pycache__/a.pyc": "", "tests/a.py": ""}


@pytest.fixture
def kept(tmp_path, monkeypatch, own_cache):  # noqa: F811
    monkeypatch.setenv(KEPT, str(folder := small_verl.write(tmp_path / "kept", more=SENT | LEFT)))
    return folder


def as_worker(runtime_env, monkeypatch):
    for name, value in runtime_env["env_vars"].items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(str(Path(each).parent) for each in runtime_env["py_modules"]))


def test_the_programs_own_runtime_environment_stays_and_nothing_is_sent_twice(kept):
    given = {"py_modules": ["mine"], "env_vars": {"A": "1"}, "working_dir": "."}
    sent = nodes.for_workers(given)
    assert (sent["py_modules"][0], sent["env_vars"]["A"], sent["working_dir"]) == ("mine", "1", ".")
    assert given["py_modules"] == ["mine"]
    assert nodes.for_workers(sent) == sent


def test_a_node_with_the_same_files_uses_them(kept, monkeypatch):
    as_worker(nodes.for_workers(None), monkeypatch)
    (kept / "recipe/mine/outputs/log.txt").write_text("step 1")
    assert nodes.folder_here() == kept


@pytest.mark.parametrize("change", [shutil.rmtree, lambda kept: (kept / "verl/__init__.py").write_text("stale")])
def test_a_node_with_no_files_or_others_gets_the_drivers(kept, monkeypatch, change):
    as_worker(nodes.for_workers(None), monkeypatch)
    change(kept)
    here = nodes.folder_here()
    found = {str(file.relative_to(here)): file.read_text() for file in here.rglob("*") if file.is_file()}
    assert found == small_verl.files("0.6.1") | SENT


def test_a_node_that_got_nothing_never_takes_another_verl(kept, monkeypatch):
    monkeypatch.setenv(nodes.DIGEST, "0")
    with pytest.raises(UnavailableError, match="py_modules"):
        nodes.folder_here()


def test_a_folder_that_is_too_large_is_refused(kept):
    with open(kept / "verl/large.so", "wb") as file:
        file.truncate(257 << 20)
    with pytest.raises(ConfigError, match="over 256 MiB"):
        nodes.for_workers(None)
