import os
import subprocess
import sys
import tempfile

import pytest
from small_verl import own_cache  # noqa: F401

from verl_compat.errors import UnavailableError
from verl_compat.kept_verl import cache

pytestmark = pytest.mark.usefixtures("own_cache")


def filling(text):
    return lambda folder: (folder.mkdir(), (folder / "who").write_text(text))


def test_the_cache_is_made_private():
    cache.root().chmod(0o777)
    assert cache.root().stat().st_mode & 0o777 == 0o700


def test_without_a_home_the_temporary_folder_serves_unless_it_is_another_users(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "file"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert cache.root().parent == tmp_path
    other = os.getuid() + 1
    monkeypatch.setattr(os, "getuid", lambda: other)
    with pytest.raises(UnavailableError, match="Set XDG_CACHE_HOME"):
        cache.root()


def test_of_two_jobs_that_fill_it_at_once_the_first_to_end_counts():
    def slow(folder):
        filling("slow")(folder)
        cache.filled("it", filling("fast"))

    assert (cache.filled("it", slow) / "who").read_text() == "fast"
    assert os.listdir(cache.root()) == ["it"]


def test_what_a_killed_job_leaves_is_never_used_and_goes_after_a_day():
    code = "import os; from verl_compat.kept_verl import cache; cache.filled('it', lambda f: (f.mkdir(), os._exit(9)))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 9
    (left,) = cache.root().iterdir()
    assert (cache.filled("it", filling("whole")) / "who").read_text() == "whole"
    assert left.exists()
    os.utime(left, (0, 0))
    cache.filled("next", filling(""))
    assert not left.exists()
