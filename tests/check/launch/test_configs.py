"""Configs as Hydra composes them: verl's entry points, the project's own, groups and search paths."""

import pytest
import yaml

from verl_compat.catalog import KNOWN_RELEASES, config_keys, span
from verl_compat.config.composition import VerlFolder, compose

OLD, NEW = "critic.model.fsdp_config.param_offload", "critic.fsdp.param_offload"
MOVED = "moved-key", "0.8.0 to 0.9.1"
EXTENDS = "hydra:\n  searchpath: [pkg://verl.trainer.config]\ndefaults: [ppo_trainer, _self_]\n"


def program(path="conf", name="job", body="pass"):
    return f"import hydra\n\n@hydra.main(\n    {path!r}, config_name={name!r}\n)\ndef main(config):\n    {body}\n"


def found(project, *arguments):
    return [(row["path"], row["line"], row["rule"], span(row["fails_on"])) for row in project.findings(*arguments)]


@pytest.mark.parametrize("release", KNOWN_RELEASES)
def test_the_stored_files_compose_to_what_hydra_made_of_the_wheel(release):
    for name, variant in (("ppo_trainer", "fsdp"), ("ppo_megatron_trainer", "megatron")):
        assert compose((VerlFolder(release),), name).values == config_keys.defaults(release, variant)


@pytest.mark.parametrize(
    ("command", "rule", "releases"),
    [
        ("sft_trainer model.path=m data.prompt_key=q", "removed-key", "0.6.0 to 0.9.1"),
        ("sft_trainer engine.tensor_model_parallel_size=2", "override-prefix", "0.6.0 to 0.9.1"),
        ("sft_trainer engine=megatron engine.tensor_model_parallel_size=2 optim=megatron", None, None),
        ("sft_trainer +data.train_batch_size=2", "override-prefix", "0.6.0 to 0.9.1"),
        ("sft_trainer optim=automodel", "missing-config", "0.6.0 to 0.7.1"),
        ("main_eval data.path=p +reward.custom_reward_function.path=r.py", None, None),
        ("main_ppo trainer.logger.0=file +mine={a:1} mine.a=2", None, None),
        ("main_ppo mine.a=2", "override-prefix", "0.6.0 to 0.9.1"),
        ("main_ppo critic={grad_clip:2.0}", "inert-key", "0.8.0 to 0.9.1"),
        ("main_ppo -m actor_rollout_ref.rollout.mode=async,sync", "invalid-value", "0.7.0 to 0.9.1"),
        ("main_ppo actor_rollout_ref.rollout.mode=sync actor_rollout_ref.rollout.mode=async", None, None),
        ("main_ppo -cn absent --config-name=ppo_megatron_trainer critic.megatron.param_offload=True", None, None),
        ("main_ppo +ray_pg_extra_resources.pool.node=1", "inert-key", "0.6.0 to 0.9.1"),
        (
            "main_ppo ++data.custom_cls.path=pkg://verl.utils.dataset.rm_dataset.Absent",
            "missing-name",
            "0.6.0 to 0.9.1",
        ),
    ],
)
def test_each_entry_point_of_verl(project, command, rule, releases):
    assert project.check("a.sh", f"python -m verl.trainer.{command}") == ([(1, rule, releases)] if rule else [])


def test_explain_names_the_config_that_has_a_key(project):
    assert "sft_trainer.yaml has it in 0.4.1 to 0.7.0." in project.run("explain", "model.lora_rank").stdout


def test_an_entry_point_whose_search_path_needs_a_checkout(project):
    script = f"python -m verl.experimental.one_step_off_policy.main_ppo rollout.nnodes=1 \\\n {OLD}=True"
    assert project.check("a.sh", script, "--verl", "0.9.1") == [(1, "search-path", "0.9.1"), (2, "moved-key", "0.9.1")]
    script += " 'hydra.searchpath=[pkg://verl.trainer.config]'"
    assert project.check("a.sh", script, "--verl", "0.9.1") == [(2, "moved-key", "0.9.1")]


def test_a_search_path_that_needs_a_checkout(project):
    text = EXTENDS.replace("pkg://verl.trainer.config", "file://verl/trainer/config")
    assert project.check("job.yaml", text) == [(2, "search-path", "0.6.0 to 0.9.1")]
    assert project.fixed("job.yaml", text) == EXTENDS


def test_a_file_of_verl_that_a_defaults_list_names(project):
    text = "defaults:\n  - _self_\n  - reward_model@reward_model: megatron_reward_model\n# for verl"
    assert project.check("job.yaml", text) == [(3, "missing-config", "0.7.1 to 0.9.1")]
    assert project.check("job.yaml", "defaults: [ppo_trainer, elsewhere]") == [(1, "unchecked", "")]


@pytest.mark.parametrize(
    "command",
    [
        "python -m app.main",
        'python "$(dirname "$0")/../app/main.py"',
        "python -m verl.trainer.main_ppo --config-path $PWD/app/conf --config-name job.yaml",
    ],
)
def test_the_projects_own_entry_point_and_groups(project, command):
    project.write("app/main.py", program())
    project.write("app/conf/job.yaml", EXTENDS.replace("_self_", "task: a, _self_"))
    project.write("app/conf/task/a.yaml", "name: a")
    project.write("app/conf/task/b.yaml", "level: 1")
    script = f"{command} task=b task.level=2 \\\n task.name=c \\\n {OLD}=True"
    assert project.check("run/a.sh", script) == [(2, "override-prefix", "0.6.0 to 0.9.1"), (3, *MOVED)]
    assert project.fixed("run/a.sh", script, "--to", "0.9.1") == script.replace(OLD, NEW)


def test_a_group_file_is_judged_and_fixed_where_it_lands(project):
    project.write("conf/job.yaml", EXTENDS.replace("_self_", "value@critic: small, _self_"))
    old = "model:\n  fsdp_config:\n    param_offload: true\n"
    project.write("conf/value/small.yaml", old)
    project.write("conf/value/large.yaml", old)
    assert found(project) == [("conf/value/large.yaml", 3, *MOVED), ("conf/value/small.yaml", 3, *MOVED)]
    assert project.fixed("conf/value/small.yaml", old, "--to", "0.9.1") == "fsdp:\n  param_offload: true\n"


def test_a_tree_of_the_projects_own_is_judged_and_left(project):
    files = {
        "main.py": program(),
        "conf/job.yaml": "actor_rollout_ref:\n  actor:\n    grad_clip: 0.5\n",
        "a.sh": "python main.py actor_rollout_ref.actor.grad_clip=0.4 mine.absent=1",
    }
    for name, text in files.items():
        project.write(name, text)
    inert = "inert-key", "0.8.0 to 0.9.1"
    assert found(project) == [("a.sh", 1, *inert), ("conf/job.yaml", 3, *inert)]
    project.run("fix", "--to", "0.9.1")
    assert {name: (project.root / name).read_text() for name in files} == files


@pytest.mark.parametrize(
    "read",
    [
        "config.reward_model.num_workers",
        "cfg['reward_model'].get('num_workers', 1)",
        "use(config.reward_model.num_workers)",
    ],
)
def test_a_key_that_the_project_reads_stays_beside_its_new_name(project, read):
    project.write("main.py", program(body=read))
    project.write("conf/job.yaml", EXTENDS + "reward_model:\n  num_workers: 2\n")
    fixed = project.fixed("a.sh", 'python main.py "reward_model.num_workers=$N"', "--to", "0.9.1")
    assert fixed == 'python main.py "reward_model.num_workers=$N" "reward.num_workers=$N"'
    both = "reward_model:\n  num_workers: 2\nreward:\n  num_workers: 2\n"
    assert (project.root / "conf/job.yaml").read_text() == EXTENDS + both
    assert found(project, "--verl", "0.9.1") == []


@pytest.mark.parametrize(("name", "top"), [("_generated_job.yaml", ""), ("job.yaml", "# Auto-generated by make.\n")])
def test_a_generated_file_is_left(project, name, top):
    text = top + EXTENDS + "critic:\n  grad_clip: 2.0\n"
    assert project.fixed(name, text, "--to", "0.9.1") == text
    assert [row["fixable"] for row in project.findings()] == [False]


def test_a_key_and_the_references_to_it_move_together_or_not_at_all(project):
    text = EXTENDS + "critic:\n  grad_clip: 2.0\nmine:\n  # The same.\n  clip: ${critic.grad_clip}\n"
    moved = text.replace("  grad_clip:", "  optim:\n    clip_grad:").replace(
        "critic.grad_clip", "critic.optim.clip_grad"
    )
    assert project.fixed("job.yaml", text, "--to", "0.9.1") == moved
    for stuck in (text + "  more: ['${critic.grad_clip}']\n", text.replace("\n  grad_clip: 2.0", " {grad_clip: 2.0}")):
        assert project.fixed("job.yaml", stuck, "--to", "0.9.1") == stuck
    project.write("other.yaml", EXTENDS + "mine: ${critic.grad_clip}\n")
    assert project.fixed("job.yaml", text, "--to", "0.9.1") == text
    assert (project.root / "other.yaml").read_text().endswith("mine: ${critic.grad_clip}\n")


DAPO = EXTENDS + "reward_model:\n  overlong_buffer:\n    enable: false\n    len: 0\n"


def test_a_section_that_the_project_reads_whole_keeps_its_keys(project):
    project.write("main.py", program(body="print(config.reward_model.overlong_buffer)"))
    fixed = yaml.safe_load(project.fixed("conf/job.yaml", DAPO, "--to", "0.9.1"))
    kept, new = fixed["reward_model"]["overlong_buffer"], fixed["reward"]["reward_kwargs"]["overlong_buffer_cfg"]
    assert kept == new == {"enable": False, "len": 0}


@pytest.mark.parametrize(("value", "stays"), [("$ON", {"enable": False}), ("false", None)])
def test_a_key_stays_in_the_yaml_while_a_script_overrides_it(project, value, stays):
    project.write("main.py", program())
    project.write("z.sh", f"python main.py reward_model.overlong_buffer.enable={value}\n")
    fixed = yaml.safe_load(project.fixed("conf/job.yaml", DAPO, "--to", "0.9.1"))
    assert fixed.get("reward_model", {}).get("overlong_buffer") == stays


def test_the_header_stays_at_the_top_when_the_first_key_moves(project):
    header = "# Copyright us\n# @package critic\n"
    project.write("job.yaml", EXTENDS.replace("_self_", "_self_, part: a"))
    fixed = project.fixed("part/a.yaml", header + "ulysses_sequence_parallel_size: 2\n", "--to", "0.9.1")
    assert fixed == header + "fsdp:\n  ulysses_sequence_parallel_size: 2\n"


def test_a_search_path_that_climbs_to_a_checkout(project):
    text = EXTENDS.replace("pkg://verl.trainer.config", "'file://../../verl/trainer/config'")
    assert "'pkg://verl.trainer.config'" in project.fixed("conf/job.yaml", text)


def test_an_engine_that_the_project_supplies_is_refused_only_where_verl_has_no_such_group(project):
    project.write("main.py", program())
    project.write("conf/job.yaml", EXTENDS)
    project.write("conf/model_engine/megatron.yaml", "# @package _global_\nmodel_engine: megatron\n")
    project.write("go.sh", "python main.py model_engine=megatron actor_rollout_ref.rollout.n=2\n")
    assert found(project) == [("go.sh", 1, "removed-key", "0.6.0 to 0.7.0")]


def test_a_key_of_a_chosen_group_names_the_releases_that_have_it(project):
    project.write("go.sh", "torchrun -m verl.trainer.sft_trainer engine=megatron engine.vanilla_mbridge=true\n")
    (finding,) = project.findings()
    assert span(finding["fails_on"]) == "0.6.0 to 0.6.1" and "It is in 0.7.0 to" in finding["message"]


def test_a_comment_that_cuts_a_command_is_named(project):
    project.write("go.sh", "python -m verl.trainer.main_ppo \\\n # why\n a.b=1 actor_rollout_ref.rollout.n=2\n")
    assert "A comment or a space may have cut" in project.findings()[0]["message"]


@pytest.mark.parametrize(
    ("lines", "name"), [(["disable"], "clip_grad"), (["auto"], "grad_clip"), (["auto", "disable"], "grad_clip")]
)
def test_a_file_is_fixed_for_the_workers_that_its_jobs_choose(project, lines, name):
    project.write("main.py", program())
    project.write("go.sh", "".join(f"python main.py trainer.use_legacy_worker_impl={value}\n" for value in lines))
    text = EXTENDS + "actor_rollout_ref:\n  actor:\n    grad_clip: 0.3\n"
    assert f"{name}: 0.3" in project.fixed("conf/job.yaml", text, "--to", "0.7.1")


def test_the_folder_behind_a_flag_is_no_choice_from_a_group(project):
    project.write(
        "conf/mine.yaml", "defaults: [ppo_trainer, _self_]\nhydra:\n  searchpath: [pkg://verl.trainer.config]"
    )
    script = f"python -m verl.trainer.main_ppo --config-path {project.root}/conf -cn mine trainer.absent=1"
    assert project.check("a.sh", script) == [(1, "override-prefix", "0.6.0 to 0.9.1")]
