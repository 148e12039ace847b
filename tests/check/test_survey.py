"""Ranges, settings, which files are read, and what is printed."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from verl_compat.catalog import span
from verl_compat.check.files import MAX_BYTES
from verl_compat.check.findings import SEVERITIES

ROOT = Path(__file__).parents[2]
ALWAYS = "import verl.nowhere\n"
OLD = "import verl.workers.fsdp_workers\n"


@pytest.mark.parametrize(
    ("name", "content", "releases"),
    [
        (
            "pyproject.toml",
            "[project]\ndependencies = ['verl[vllm] >=0.7.1, <0.9', 'verl-tool==0.6.0']",
            "0.7.1 to 0.8.0",
        ),
        (
            "pyproject.toml",
            "[project.optional-dependencies]\na = ['verl==0.6.1']\nb = ['verl==0.9.*']",
            "0.6.1, 0.9.0 to 0.9.1",
        ),
        ("pyproject.toml", "\ufeff[dependency-groups]\r\na = ['verl~=0.7.0; python_version>\"3\"']", "0.7.0 to 0.7.1"),
        ("pyproject.toml", "[tool.poetry.dependencies]\nverl = '^0.7.0'", "0.7.0 to 0.7.1"),
        (
            "pyproject.toml",
            "[project]\ndependencies = ['verl==0.6.1']\n[tool.verl-compat]\nverl = '>=0.9'",
            "0.9.0 to 0.9.1",
        ),
        ("pyproject.toml", "[project]\ndependencies = ['verl @ git+https://example.com/verl']", "0.6.0 to 0.9.1"),
        ("requirements.txt", "torch\r\n# verl==0.6.0\r\nverl==0.8.0  # pinned\r\n", "0.8.0"),
        ("requirements.txt", "verl==0.5.0", "0.6.0 to 0.9.1"),
        ("setup.py", "setup(install_requires=['ray', 'verl>=0.9.1'])", "0.9.1"),
        ("setup.cfg", "[options]\ninstall_requires =\n    verl<0.7\n", "0.6.0 to 0.6.1"),
    ],
)
def test_checks_the_declared_range(project, name, content, releases):
    project.write(name, content)
    assert project.check("src/a.py", ALWAYS, "src") == [(1, "missing-module", releases)]


@pytest.mark.parametrize(
    ("spec", "releases"),
    [
        ("0.8", "0.8.0"),
        ("v0.6.1,0.9.1", "0.6.1, 0.9.1"),
        (">=0.9", "0.9.0 to 0.9.1"),
        ("<0.7", "0.6.0 to 0.6.1"),
        ("all", "0.6.0 to 0.9.1"),
    ],
)
def test_the_option_beats_the_declared_range(project, spec, releases):
    project.write("requirements.txt", "verl==0.7.0")
    assert project.check("a.py", ALWAYS, "--verl", spec) == [(1, "missing-module", releases)]


def test_a_path_has_its_own_range(project):
    settings = "[tool.verl-compat]\nverl = '>=0.7.1'\nexclude = ['docs/']\n[tool.verl-compat.paths]\n"
    project.write("pyproject.toml", settings + "'src/old' = '<0.8'\n'src/new/*.py' = '>=0.8'")
    for name in ("src/old/a.py", "src/new/a.py", "src/a.py", "docs/a.py"):
        project.write(name, ALWAYS)
    found = {row["path"]: span(row["fails_on"]) for row in project.findings()}
    assert found == {"src/old/a.py": "0.7.1", "src/new/a.py": "0.8.0 to 0.9.1", "src/a.py": "0.7.1 to 0.9.1"}


@pytest.mark.parametrize(
    ("settings", "options", "rules"),
    [
        ("", ["--select", "config-read"], ["config-read"]),
        ("", ["--ignore", "config-read,ray-actor"], ["missing-module"]),
        ("ignore = ['config-read']", [], ["missing-module"]),
        ("select = ['config-read']", [], ["config-read"]),
        ("ignore = ['config-read']", ["--select", "config-read"], ["config-read"]),
    ],
)
def test_rules_can_be_chosen(project, settings, options, rules):
    project.write("pyproject.toml", f"[tool.verl-compat]\n{settings}")
    assert [rule for _, rule, _ in project.check("a.py", OLD + "config.trainer.use_v1", *options)] == rules


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("import verl.nowhere  # verl-compat: ignore", 0),
        ("import verl.nowhere  # noqa # verl-compat: ignore[ray-actor, missing-module]", 0),
        ("import verl.nowhere  # verl-compat: ignore[ray-actor]", 1),
        ("# verl-compat: ignore\nimport verl.nowhere\nimport verl.nowhere", 1),
        ("x = 1  # verl-compat: ignore\nimport verl.nowhere", 1),
        ("from verl.nowhere import (  # verl-compat: ignore\n    a,\n    b,\n)", 0),
    ],
)
def test_a_comment_silences(project, code, count):
    assert len(project.check("a.py", code)) == count


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ("", ["--verl", "0.7.5"], "not a known verl release"),
        ("", ["--verl", ">=2"], "No known verl release"),
        ("", ["--verl", "=>0.7"], "not a range"),
        ("", ["--select", "missing"], "no rule 'missing'"),
        ("[tool.verl-compat]\nrange = '0.7.1'", [], "no option 'range'"),
        ("[tool.verl-compat]\nverl = 0.7", [], "must be a str"),
        ("[tool.verl-compat\n", [], "pyproject.toml"),
        ("project = 'verl'", [], "pyproject.toml"),
    ],
)
def test_a_wrong_call_names_its_cause(project, settings, options, cause):
    project.write("pyproject.toml", settings)
    project.write("a.py", OLD)
    result = project.run("check", *options)
    assert result.exit_code == 2
    assert cause in result.stderr


def test_text_ends_with_each_release_and_the_supported_range(project):
    project.write("requirements.txt", "verl>=0.7.1")
    project.write("a.py", OLD)
    result = project.run("check", "a.py")
    lines = result.stdout.splitlines()
    assert result.exit_code == 1
    assert lines[0] == "a.py:1:8: error[missing-module] `verl.workers.fsdp_workers` is missing on 0.8.0 to 0.9.1"
    assert lines[1].startswith("  help: It is in 0.4.1 to 0.7.1. 0.8.0 replaced it with verl.workers.engine_workers")
    assert lines[3:5] == ["  verl 0.7.1  ok", "  verl 0.8.0  1 error"]
    assert lines[-2:] == ["Declares verl 0.7.1 to 0.9.1.", "Supports verl 0.7.1 (checked: 0.7.1 to 0.9.1)."]


def test_a_clean_project_passes_without_loading_verl_or_hydra(project):
    project.write("a.py", "from verl import DataProto")
    result = subprocess.run([sys.executable, "-v", "-m", "verl_compat", "check"], capture_output=True, text=True)
    assert (result.returncode, result.stdout.splitlines()[-1]) == (0, "Supports verl 0.6.0 to 0.9.1.")
    assert not re.search(r"^import '(verl|hydra|omegaconf|torch)'", result.stderr, re.MULTILINE)


def test_skips_what_is_not_the_projects_own(project):
    project.write(".gitignore", "\ufeffbuild/\r\n*.gen.py\r\n!keep.gen.py\r\n\\\r\n!\r\n")
    project.write("src/.gitignore", "/local.py")
    project.write("env/pyvenv.cfg", "")
    project.write("third_party/verl/verl/protocol.py", "")
    own = ["keep.gen.py", "local.py", "src/a.py", "src/verl/adapter.py"]
    for name in (*own, "src/build/a.py", "a.gen.py", "src/local.py", "env/a.py", "third_party/verl/examples/a.py"):
        project.write(name, ALWAYS)
    (project.root / "src/loop").symlink_to(project.root)
    (project.root / "self.py").symlink_to("self.py")
    (project.root / "twin.py").symlink_to("local.py")
    assert [row["path"] for row in project.findings(".", "src")] == own
    assert [row["path"] for row in project.findings("src")] == own[2:]
    assert [row["path"] for row in project.findings("src/build", "a.gen.py")] == ["a.gen.py", "src/build/a.py"]
    assert "Skipped a copy of verl: third_party/verl" in project.run("check").stdout


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("bad.py", b"import verl\ndef f(:\n", "does not parse"),
        ("bad.py", b"import verl\n\n# caf\xe9\nx = '\xe9'", "cannot decode"),
        ("bad.py", b"print 'no mention of it'", "does not parse"),
        ("bad.py", b"# coding: nothing\nimport verl", "cannot decode"),
        ("bad.py", b"import verl\nx = " + b"-" * 100_000 + b"1", "nested too deeply"),
        ("bad.py", b"import verl\nx = a" + b".b()" * 900, "nested too deeply"),
        ("bad.py", b"#" * (MAX_BYTES + 1), "larger than the limit of 1 MiB"),
        ("bad.sh", "python -m verl.trainer.main_ppo".encode("utf-16"), "Save it as UTF-8"),
        ("bad.yaml", b"actor_rollout_ref:\n\tactor: [", "indented with a tab"),
        ("bad.yaml", b"actor_rollout_ref: caf\xe9", "Save it as UTF-8"),
        ("bad.yaml", b"actor_rollout_ref: " + b"\n " + b"- " * 400_000, "nested more than 64 deep"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_reported_and_the_rest_are_checked(project, name, content, cause):
    file = project.write(name, content)
    project.write("good.py", OLD)
    bad, good = project.findings()
    assert (bad["path"], bad["rule"], good["rule"]) == (name, "unreadable-file", "missing-module")
    assert cause in bad["message"]
    assert project.run("check").exit_code == project.run("fix").exit_code == 2
    assert file.read_bytes() == content


def test_paths_that_cannot_be_read(project):
    os.mkfifo("pipe.py")
    project.write("notes.txt", "verl")
    project.write("train", "#!/usr/bin/env bash\npython -m verl.nowhere")
    found = {row["path"]: row["message"] for row in project.findings("absent", "pipe.py", "notes.txt", "train")}
    assert "no such file" in found["absent"]
    assert "not a regular file" in found["pipe.py"]
    assert "ends in none of .py" in found["notes.txt"]
    assert "`verl.nowhere` is missing" in found["train"]


def test_aliases_in_yaml_are_not_expanded(project):
    levels = "".join(f"l{n + 1}: &l{n + 1} [{f'*l{n}, ' * 9}]\n" for n in range(40))
    text = f"l0: &l0 1\n{levels}actor_rollout_ref:\n  rollout:\n    mode: sync\n    mine: *l40\n"
    assert project.check("a.yaml", text) == [(44, "invalid-value", "0.7.0 to 0.9.1")]


@pytest.mark.parametrize("name", ["a\n::error::forged\x1b[2J,x=##[error]%0A.sh", "::error::forged.sh", " ::stop.sh"])
@pytest.mark.parametrize("form", ["text", "json", "github", "diff"])
def test_a_users_text_stays_text(project, name, form):
    value = "\x1b]0;title\x07\x9b\u202e##[error]"
    script = f"::error::forged\npython -m verl.trainer.main_ppo trainer.nnodes='\"{value}\"' data.seed=1"
    project.write(name, script)
    result = project.run(*(["fix", "--diff"] if form == "diff" else ["check", "--format", form]))
    assert result.exit_code == 1
    assert not re.search("[\x07\x1b\x9b\u202e]|##\\[", result.output)
    commands = [line for line in result.output.splitlines() if line.lstrip().startswith("::")]
    assert len(commands) == (2 if form == "github" else 0)
    for line in commands:
        assert re.fullmatch(r"::error file=[^,:]+,line=2,col=\d+,title=verl-compat \([a-z-]+\)::.+", line)
        assert "%0A" not in line
    if form == "json":
        assert json.loads(result.stdout)[0]["path"] == name


def test_the_manual_lists_every_rule_with_its_severity():
    rows = re.findall(r"^\| `([a-z-]+)` \| (error|warning) \|", (ROOT / "docs/checker.md").read_text(), re.MULTILINE)
    assert dict(rows) == SEVERITIES


def test_the_pre_commit_hooks_run(project):
    project.write("a.py", "from verl.trainer.main_ppo import TaskRunner\n")
    hooks = yaml.safe_load((ROOT / ".pre-commit-hooks.yaml").read_text())
    assert all(re.search(hook["files"], name) for hook in hooks for name in ("a.py", "a.sh", "a.yml"))
    assert [project.run(*hook["entry"].split()[1:]).exit_code for hook in hooks] == [1, 0]


@pytest.mark.parametrize("link", [".get('a')['b']", ".strip()"])
def test_a_long_chain_is_read_once(project, link):
    assert project.check("a.py", f"{OLD}verl.__version__{link * 60}") == [(1, "missing-module", "0.8.0 to 0.9.1")]


def test_from_shows_what_is_new_by_its_cause(project):
    project.write("requirements.txt", "verl==0.7.1")
    project.write("a.py", f"{ALWAYS}from verl.workers.fsdp_workers import CriticWorker, ActorRolloutRefWorker\n{OLD}")
    offload = "critic.model.fsdp_config.param_offload=True critic.model.fsdp_config.optimizer_offload=True"
    project.write("a.sh", f"python -m verl.trainer.main_ppo {offload}")
    lines = project.run("check", "--from", "0.7.1").stdout.splitlines()
    assert lines[:3] == [
        "1. error[missing-module] verl.workers.fsdp_workers: 3 places, on 0.8.0 to 0.9.1",
        "2. error[moved-key] critic.model.fsdp_config: 2 places, on 0.8.0 to 0.9.1",
        "",
    ]
    assert "    a.py:3:8 (run absorbs it)" in lines
    assert "Left out 1 problem that verl 0.7.1 has too." in lines
    assert len(project.findings("--from", "0.7.1")) == 5
    quiet = project.run("check", "--from", "0.8.0")
    assert quiet.exit_code == 0
    assert quiet.stdout.splitlines()[-1] == "No new errors on verl 0.9.0 to 0.9.1 (checked: 0.9.0 to 0.9.1)."
    assert project.run("check", "--from", "0.9.1").exit_code == 2
