"""Imports, attribute chains, dotted strings and config reads."""

from pathlib import Path

import pytest

from verl_compat.catalog import RELEASES

GONE = "0.8.0 to 0.9.1"


def test_each_import_of_public_projects_fails_exactly_where_it_does_not_resolve(project):
    rows = [line.split("\t") for line in (Path(__file__).parents[2] / "data/imports.tsv").read_text().splitlines()]
    lines = [f"from {module} import {name}" if name else f"import {module}" for module, name, _ in rows]
    project.write("imports.py", "\n".join(lines))
    failing = {number: set() for number in range(1, len(rows) + 1)}
    for finding in project.findings():
        failing[finding["line"]].update(finding["fails_on"])
    expected = {line: set(RELEASES) - set(row[2].split()) for line, row in zip(lines, rows, strict=True)}
    assert len(rows) > 400
    assert dict(zip(lines, failing.values(), strict=True)) == expected


def test_a_finding_says_where_why_and_what_to_do(project):
    project.write("a.py", "import os\nfrom verl.trainer.main_ppo import (\n    run_ppo,\n    TaskRunner as Base,\n)\n")
    (finding,) = project.findings()
    assert "verl_compat.TaskRunner" in finding.pop("message")
    assert finding == {
        "path": "a.py",
        "line": 4,
        "column": 5,
        "rule": "missing-name",
        "severity": "error",
        "subject": "verl.trainer.main_ppo.TaskRunner",
        "fails_on": ["0.9.0", "0.9.1"],
        "fixable": True,
    }


@pytest.mark.parametrize(
    ("code", "rule", "releases"),
    [
        ("import verl.workers.fsdp_workers", "missing-module", GONE),
        ("import os, verl.workers.fsdp_workers as w", "missing-module", GONE),
        ("from verl.workers.fsdp_workers import *", "missing-module", GONE),
        ("from verl.workers import fsdp_workers", "missing-name", GONE),
        ("import verl; verl.workers.fsdp_workers.CriticWorker", "missing-name", GONE),
        ("import os, verl; x = [verl.workers.fsdp_workers for _ in y]", "missing-name", GONE),
        ("from verl.trainer.ppo import reward; f = lambda: reward.compute_reward", "missing-name", "0.7.1 to 0.9.1"),
        ("from verl.trainer.ppo.utils import Role; f'{Role.TeacherModel}'", "missing-member", "0.6.0 to 0.7.1"),
        ("from verl.trainer.ppo import reward; getattr(reward, 'compute_reward')", "missing-name", "0.7.1 to 0.9.1"),
        (
            "from verl.trainer.ppo import reward; patch.object(reward, 'compute_reward')",
            "missing-name",
            "0.7.1 to 0.9.1",
        ),
        ("from verl.trainer.ppo import reward; reward.compute_reward = f", "uncalled-override", "0.7.1 to 0.9.1"),
        ("mock.patch('verl.workers.fsdp_workers.CriticWorker.init_model')", "missing-module", GONE),
        ("monkeypatch.setattr('verl.trainer.ppo.reward.compute_reward', f)", "missing-name", "0.7.1 to 0.9.1"),
        ("importlib.import_module('verl.interactions.base')", "missing-module", GONE),
        ("x = {'_target_': 'verl.workers.config.MtpConfig'}", "missing-name", "0.6.0 to 0.7.0"),
        ("run([python, '-m', 'verl.trainer.main_generation'])", "missing-module", "0.7.1 to 0.9.1"),
        ("from verl_compat import migrate_legacy_reward_impl", "missing-name", "0.6.0 to 0.7.0"),
        ("x = self.config.critic.model.fsdp_config.param_offload", "config-read", GONE),
        ("x = cfg.critic.model.fsdp_config.get('a')", "config-read", GONE),
        ("import verl; x = config['trainer']['use_legacy_worker_impl']", "config-read", GONE),
        ("import verl; model = config.critic.model; model.fsdp_config", "config-read", GONE),
    ],
)
def test_reports(project, code, rule, releases):
    assert project.check("a.py", code) == [(1, rule, releases)]


@pytest.mark.parametrize(
    "code",
    [
        "from verl import DataProto; DataProto.from_dict(tensors={})",
        "from .verl.workers import fsdp_workers",
        "import verl_tool.workers.fsdp_workers",
        "logging.getLogger('verl.workers.fsdp_workers')",
        "mock.patch('verl.trainer.ppo.reward.compute_reward', create=True)",
        "from verl.trainer.ppo import reward\ndef f(reward): return reward.compute_reward",
        "from verl.trainer.ppo import reward\nreward = load()\nreward.compute_reward",
        "from verl.trainer.ppo import reward\nif x: reward = load()\nreward.compute_reward",
        "from verl.trainer.ppo import reward\nreward.mine = 1\nreward.mine",
        "from verl_compat import TaskRunner, has, Rollout\nclass Mine(TaskRunner): ...",
        "import verl; config.trainer.my_own_key; config.rllm.agent.name",
        "import verl; config.trainer.get('use_legacy_worker_impl', 'auto')",
        "import verl; model.critic.model.fsdp_config",
    ],
)
def test_is_silent(project, code):
    assert project.check("a.py", code) == []


def test_a_config_read_names_the_new_key(project):
    project.write("a.py", "config.critic.model.fsdp_config.param_offload")
    assert "On 0.8.0 to 0.9.1 read critic.fsdp.param_offload." in project.findings()[0]["message"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("own.yaml", "trainer:\n  use_legacy_worker_impl: auto\n"),
        ("own.py", "@dataclass\nclass T:\n    use_legacy_worker_impl: str\n@dataclass\nclass C:\n    trainer: T\n"),
    ],
)
def test_a_key_that_the_project_defines_can_be_read(project, name, content):
    project.write(name, content)
    assert project.check("a.py", "import verl; config.trainer.use_legacy_worker_impl") == []


def test_a_missing_import_is_reported_once_and_a_moved_one_is_followed(project):
    code = """
        from verl.workers.fsdp_workers import CriticWorker, create_device_mesh
        CriticWorker.init_model
        create_device_mesh(8, colour=1)
    """
    assert project.check("a.py", code, "--verl", "0.9.1") == [
        (1, "missing-module", "0.9.1"),
        (1, "missing-module", "0.9.1"),
        (3, "call-arguments", "0.9.1"),
    ]


@pytest.mark.parametrize(
    ("before", "settings"),
    [
        ("import verl_compat.aliases; verl_compat.aliases.install()", ""),
        ("from verl_compat.aliases import install; install()", ""),
        ("from verl_compat import aliases; aliases.install()", ""),
        ("pass", "[tool.verl-compat]\naliases = true"),
    ],
)
def test_with_aliases_only_what_has_no_stand_in_is_missing(project, before, settings):
    project.write("pyproject.toml", settings)
    code = f"{before}\nfrom verl.trainer.main_ppo import TaskRunner\nfrom verl.interactions import base"
    assert project.check("a.py", code) == [(3, "missing-module", GONE)]


def test_a_patch_of_a_file_that_is_gone(project):
    patch = "--- a/verl/workers/actor/dp_actor.py\n+++ b/verl/workers/actor/dp_actor.py\n@@ -1 +1 @@\n-a\n+b\n"
    assert project.check("actor.patch", patch) == [(1, "missing-module", GONE)]


def test_findings_at_one_place_come_oldest_release_first(project):
    code = """
        from verl.utils.megatron.optimizer import init_megatron_optim_config
        init_megatron_optim_config(config, use_distributed_optimizer=True, fp16=True)
    """
    found = project.check("a.py", code, "--verl", "0.6.0,0.6.1")
    assert found == [(2, "call-arguments", "0.6.0"), (2, "call-arguments", "0.6.1")]
