"""Keys and paths in YAML: what is found, and what `fix` makes of it."""

from textwrap import dedent

import pytest
import yaml
from hypothesis import HealthCheck, given, settings, strategies

from verl_compat.config import translate
from verl_compat.config.tree import nest

HEAD = "actor_rollout_ref:\n  rollout:\n    n: 4\n"


@pytest.mark.parametrize(
    ("text", "line", "rule", "releases"),
    [
        ("critic:\n  model:\n    fsdp_config:\n      param_offload: true", 4, "moved-key", "0.8.0 to 0.9.1"),
        ("critic: {model: {fsdp_config: {param_offload: true}}}", 1, "moved-key", "0.8.0 to 0.9.1"),
        (HEAD + "    mode: sync", 4, "invalid-value", "0.7.0 to 0.9.1"),
        (
            "mine:\n  verl:\n    actor_rollout_ref:\n      actor:\n        grad_clip: 0.3",
            5,
            "inert-key",
            "0.8.0 to 0.9.1",
        ),
        ("defaults: [ppo_trainer]\ndata:\n  sampler:\n    class_name: Mine", 4, "removed-key", "0.8.0 to 0.9.1"),
        ("a: 1\n---\n- _target_: verl.interactions.base.BaseInteraction", 3, "missing-module", "0.8.0 to 0.9.1"),
        ("# @package reward\ncustom_reward_function:\n  path: r.py", 3, "moved-key", "0.6.0 to 0.7.0"),
        ("tools:\n- class_name: verl.tools.search_tool.SearchTool", 2, "missing-module", "0.8.0 to 0.9.1"),
        ("a: &a {mode: sync}\nactor_rollout_ref:\n  rollout: *a", 1, "invalid-value", "0.7.0 to 0.9.1"),
        ("a: &a sync\nactor_rollout_ref:\n  rollout:\n    mode: *a", 4, "invalid-value", "0.7.0 to 0.9.1"),
        (
            "a: &a {n: many}\nb: &b {mode: sync, <<: *a}\nactor_rollout_ref:\n  rollout: {n: 2, <<: [*b]}",
            2,
            "invalid-value",
            "0.7.0 to 0.9.1",
        ),
        ("command: [python, -m, verl.trainer.main_ppo]\nargs:\n- data.seed=1", 3, "override-prefix", "0.6.0"),
        ("{{ if .on }}\nrun: python -m verl.trainer.main_ppo\n{{ end }}", 2, "unchecked", ""),
        ("run: |\n  cd x\n  python -m verl.trainer.main_generation\n", 3, "missing-entry-point", "0.7.1 to 0.9.1"),
        ("run: >\n  python -m verl.trainer.main_ppo\n  data.seed=1\n", 3, "override-prefix", "0.6.0"),
    ],
)
def test_reports(project, text, line, rule, releases):
    assert project.check("a.yaml", text) == [(line, rule, releases)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "a.yaml",
            HEAD + "trainer:\n  test_freq: 2\n  mine: 1\nmine:\n  mode: sync\ncritic:\nrollout:\n  test_freq: 1",
        ),
        ("a.yaml", HEAD + "  actor:\n    grad_clip: 1.0\n    optim:\n      lr: 1e-6"),
        ("a.yaml", HEAD + "trainer:\n  mine: ${oc.select:trainer.use_legacy_worker_impl,auto}"),
        ("a.yaml", "# not for verl\ntrainer:\n  use_v1: true"),
        ("reward/mine.yaml", "custom_reward_function:\n  path: r.py"),
        ("chart.yaml", "{{- if .Values.verl }}\nimage: {{ .Values.image }}\n{{- end }}"),
    ],
)
def test_is_silent(project, name, text):
    assert project.check(name, text) == []


def test_a_target_that_verl_ships_without_instantiating_it_is_no_fault(project):
    assert project.check("a.yaml", "_target_: verl.workers.config.MegatronEngineConfig", "--verl", "0.6.0") == []


OLD = """\
# My run
custom_reward_function:   # ours
    # Scores the answer.
    path: "rewards/math.py"   # relative
    name: score

critic:
    model:
        path: ~/m
        fsdp_config:
            param_offload: yes
    optim: {lr: 1e-6}
actor_rollout_ref:
    actor:
        grad_clip: 0.3
        optim:
            lr: 1e-6

trainer:
    use_legacy_worker_impl: disable
    mine: ${critic.model.fsdp_config.param_offload}
"""
NEW = """\
# My run
# ours

critic:
    model:
        path: ~/m
    optim: {lr: 1e-6}
    fsdp:
        param_offload: yes
actor_rollout_ref:
    actor:
        optim:
            lr: 1e-6
            clip_grad: 0.3

trainer:
    use_legacy_worker_impl: disable
    mine: ${critic.fsdp.param_offload}
reward:
    custom_reward_function:
        # Scores the answer.
        path: "rewards/math.py"   # relative
        name: score
"""


@pytest.mark.parametrize(("start", "newline"), [("", "\n"), ("\ufeff", "\r\n")])
def test_keys_move_with_their_comments_and_spelling(project, start, newline):
    old, new = ((start + text.replace("\n", newline)).encode() for text in (OLD, NEW))
    assert project.fixed("a.yaml", old, "--to", "0.9.1") == new


@pytest.mark.parametrize(
    "text",
    [
        "critic: {model: {fsdp_config: {param_offload: true}}}\n",
        "critic:\n  model:\n    fsdp_config: &shared\n      param_offload: true\nmine: *shared\n",
        "mine: &shared {a: 1}\ncritic:\n  fsdp: *shared\n  model:\n    fsdp_config:\n      param_offload: true\n",
    ],
)
def test_what_cannot_move_by_whole_lines_is_left_and_listed(project, text):
    assert project.fixed("a.yaml", text, "--to", "0.9.1") == text
    assert "moved-key" in project.run("fix", "--to", "0.9.1").stdout


def test_a_command_in_a_job_file_is_rewritten_in_place(project):
    text = dedent("""\
        steps:
          - run: |
              python -m verl.trainer.main_ppo \\
                  custom_reward_function.path=r.py
        """)
    assert project.fixed("job.yml", text, "--to", "0.9.1") == text.replace("custom_", "reward.custom_")


SETTINGS = {
    "actor_rollout_ref.actor.grad_clip": 0.3,
    "actor_rollout_ref.actor.optim.lr": 0.5,
    "actor_rollout_ref.rollout.update_weights_bucket_megabytes": 64,
    "critic.checkpoint.contents": ["model", "extra"],
    "critic.model.fsdp_config.param_offload": True,
    "critic.model.fsdp_config.wrap_policy.min_num_params": 7,
    "critic.model.path": "two\nlines",
    "custom_reward_function.path": "caf\xe9 #1.py",
    "reward_model.model.path": "rm",
    "reward_model.reward_manager": "dapo",
    "mine.a": 1,
}


@settings(max_examples=40, derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    strategies.lists(strategies.sampled_from(sorted(SETTINGS)), unique=True, min_size=1),
    strategies.sampled_from([2, 4]),
    strategies.booleans(),
)
def test_the_rewritten_file_loads_as_the_translation(project, keys, indent, ends_open):
    tree = nest({key: SETTINGS[key] for key in keys} | {"actor_rollout_ref.rollout.n": 4})
    text = yaml.safe_dump(tree, indent=indent, sort_keys=False, allow_unicode=True)
    fixed = project.fixed("a.yaml", (text.rstrip("\n") if ends_open else text).encode(), "--to", "0.9.1")
    assert yaml.safe_load(fixed) == translate(tree, target="0.9.1").config
