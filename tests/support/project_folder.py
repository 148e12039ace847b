import json
from textwrap import dedent

import pytest
from click.testing import CliRunner

from verl_compat.catalog import span
from verl_compat.cli import main


class Project:
    """A folder of files, and the command line run inside it."""

    def __init__(self, root):
        self.root = root
        #: Most commands in tests are a few words of a job, which name no rollout engine.
        self.has_whole_jobs = False

    def write(self, name, content):
        file = self.root / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content if isinstance(content, bytes) else dedent(content).lstrip("\n").encode())
        return file

    def run(self, *arguments):
        if arguments[0] in ("check", "fix") and not self.has_whole_jobs:
            arguments = (arguments[0], "--ignore", "missing-value", *arguments[1:])
        return CliRunner().invoke(main, arguments, catch_exceptions=False)

    def findings(self, *arguments):
        return json.loads(self.run("check", "--format", "json", *arguments).stdout)

    def check(self, name, content, *arguments):
        """Each finding of one file as (line, rule, releases)."""
        self.write(name, content)
        found = (row for row in self.findings(*arguments) if row["path"] == name)
        return [(row["line"], row["rule"], span(row["fails_on"])) for row in found]

    def fixed(self, name, content, *arguments):
        """The file after `fix`, which must change nothing the second time."""
        file = self.write(name, content)
        self.run("fix", *arguments)
        once = file.read_bytes()
        self.run("fix", *arguments)
        assert file.read_bytes() == once
        return once if isinstance(content, bytes) else once.decode()


@pytest.fixture
def project(tmp_path, monkeypatch):
    (tmp_path / ".git").mkdir()
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)
