"""What is decided, and what is refused, before an older trainer starts."""

from pathlib import Path

import pytest

import verl_compat
from older_jobs import copy_trainer
from verl_compat import ConfigError, aliases
from verl_compat.check.launch.configs import Program
from verl_compat.check.survey import Request, survey
from verl_compat.installed.source import Source
from verl_compat.launch import forecast, obstacles, program_files
from verl_compat.launch.plan import plan

BATCH = "reward_model.reward_manager=batch"
NORM = "actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-sum-norm"
WORKER = """
from verl.workers.fsdp_workers import ActorRolloutRefWorker as Base

class Mine(Base):
    def {}(self):
        {}
"""
LOSS = """
from verl.trainer.ppo.core_algos import agg_loss, register_policy_loss

@register_policy_loss("mine")
def mine(old_log_prob, log_prob, advantages, response_mask, loss_agg_mode, config, rollout_is_weights):
    return agg_loss(-advantages * log_prob, response_mask, loss_agg_mode), {}
"""


def assessed(*entries, source="0.6.1", divides_losses=False):
    return obstacles.assess(
        program_files.reachable(entries), source, "0.9.1", has_own_config=False, divides_losses=divides_losses
    )


@pytest.mark.parametrize("program", ["own_loop.py", "own_runner.py", "own_client.py", "plug_ins.py"])
def test_a_trainer_that_can_be_adapted_has_no_obstacle(program):
    assert assessed(Path(__file__).parents[1] / "legacy_api/older" / program)[:2] == (True, [])


@pytest.mark.parametrize(
    "text",
    [
        "from verl.trainer.main_ppo import TaskRunner, run_ppo",
        "from verl.workers.rollout.utils import get_free_port",
        "try:\n    import verl.workers.fsdp_workers\nexcept ImportError:\n    pass",
        "import verl_compat\nfrom verl.workers.fsdp_workers import CriticWorker",
    ],
)
def test_a_program_that_works_without_the_contracts_does_not_get_them(project, text):
    assert not assessed(project.write("main.py", text)).needs_contracts


@pytest.mark.parametrize(
    ("text", "start", "advice"),
    [
        (WORKER.format("size", "return self.actor_module_fsdp"), "5: Mine uses self.actor_module_fsdp", "Move this"),
        (WORKER.format("swap", "self.actor = None"), "5: Mine uses self.actor ", "Move this"),
        (WORKER.format("update_actor", "pass"), "4: Mine overrides update_actor", "Move this"),
        (WORKER.format("init_model", "pass"), "4: Mine builds the models", "Move this"),
        ("\n\nfrom verl.workers.actor.dp_actor import DataParallelPPOActor", "1: `verl.workers.actor", "0.8.0"),
        ("import verl.experimental.agent_loop as a\nclass M(a.AgentLoopManager): ...", "2: M extends", "agent loop"),
        ("from verl.workers import fsdp_workers as w\nw.CriticWorker.init_model = 1", "2: This patches", "Move this"),
        (LOSS, "4: mine averages over one micro-batch", "global_batch_info"),
    ],
)
def test_an_obstacle_in_an_imported_file_has_its_line_and_a_next_step(project, text, start, advice):
    project.write("app/parts.py", text)
    project.write("app/unused.py", WORKER.format("update_actor", "pass"))
    (obstacle,) = assessed(project.write("app/main.py", "from . import parts")).obstacles
    assert obstacle.startswith(f"app/parts.py:{start}")
    assert advice in obstacle


@pytest.mark.parametrize(
    ("body", "target", "expected"),
    [
        ("return self.rank", "0.9.1", "absorbs every finding in Python"),
        ("return self.tokenizer", "0.9.1", "Fix them first:\n  main.py:5: Mine uses self.tokenizer"),
        (
            "from verl.trainer.ppo.reward import compute_reward",
            "0.7.1",
            "gives import paths and overrides, and patches",
        ),
    ],
)
def test_the_forecast_of_a_project_says_what_run_leaves(project, body, target, expected):
    file = project.write("main.py", WORKER.format("size", body))
    result = survey([file], Request(frozenset([target]), since="0.6.1"))
    assert expected in "\n".join(forecast.Forecast(result.findings, "0.6.1", [target]).lines())


@pytest.mark.wheels
def test_the_forecast_does_not_say_every_finding_if_one_is_left(project):
    # verl's own file imports a reward worker that its release no longer has, in a branch that few jobs take.
    copy_trainer("0.6.1", project.write("mine/__init__.py", "").parent)
    report = project.run("check", "--from", "0.6.1").stdout
    assert "main_ppo.py:215:48 (run leaves it)" in report
    assert "can start the job, though it leaves some findings in Python" in report


@pytest.mark.parametrize(("target", "of_reward"), [("0.9.1", "absorbs it"), ("0.7.1", "leaves it")])
def test_check_says_of_each_finding_what_run_does(project, target, of_reward):
    text = """
    from verl.trainer.ppo.reward import compute_reward
    from verl.tools.sandbox_fusion_tools import SandboxFusionTool
    """
    project.write("main.py", text)
    script = "python -m verl.trainer.main_ppo \\\n reward_model.micro_batch_size_per_gpu=2 \\\n critic.grad_clip=2"
    project.write("train.sh", script)
    arguments = ("--from", "0.6.1", "--verl", target)
    answers = {(row["path"], row["line"]): row["run"] for row in project.findings(*arguments)}
    expected = {("main.py", 1): of_reward, ("train.sh", 2): "decides at the start"}
    if target == "0.9.1":
        expected |= {("main.py", 2): "leaves it", ("train.sh", 3): "absorbs it"}
    assert answers == expected
    assert f"main.py:1:37 (run {of_reward})" in project.run("check", *arguments).stdout


def test_like_divides_an_older_policy_loss(project):
    assert not assessed(project.write("main.py", LOSS), divides_losses=True).obstacles


def test_a_sync_that_would_stop_happening_is_found(project):
    text = """
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer
    class Mine(RayPPOTrainer):
        def fit(self):
            self._update_actor(self.async_rollout_manager.generate_sequences(None))
    """
    (stale,) = assessed(project.write("main.py", text), source="0.7.0").stale_weights
    assert stale.startswith("main.py:4: ")


def test_the_classes_in_a_file_of_tools_or_loops_count_as_the_programs(project, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    tool, _ = project.write("mine/tool.py", ""), project.write("mine/old.py", "")
    project.write(
        "tools.yaml", '- class_name: "mine.tool.Tool"\n# - _target_: mine.old.A\n- _target_: json.JSONDecoder'
    )
    assert [path.resolve() for path in program_files.plugged_in(["tools.yaml", "absent.py", 3])] == [tool.resolve()]


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
class TestVerlEntryPoint:
    def planned(self, *overrides):
        if not Source("0.6.1").can_be_adapted:
            pytest.skip("this verl still has the legacy workers")
        return plan(Program("verl.trainer.main_ppo", True), overrides, "0.6.1", None)

    @pytest.mark.parametrize(
        ("overrides", "is_adapted", "is_dropped"),
        [
            (["trainer.nnodes=2"], False, False),
            ([BATCH], True, False),
            (["--multirun", BATCH, "trainer.nnodes=1,2"], True, False),
            ([BATCH, "actor_rollout_ref.rollout.mode=async"], False, True),
            ([BATCH, "+mine.mode=async", "actor_rollout_ref.rollout.mode=${mine.mode}"], False, True),
            ([BATCH, "actor_rollout_ref.actor.fsdp_config.dtype=float16"], False, True),
            (["data.truncation=right"], False, False),
            ([NORM], False, False),
            ([NORM, "+verl_compat.like=installed"], False, True),
        ],
    )
    def test_it_gets_the_older_trainer_only_for_what_it_would_drop(self, overrides, is_adapted, is_dropped):
        job, contracts = self.planned(*overrides)
        assert (contracts == "0.6.1", bool(job.problems)) == (is_adapted, is_dropped)

    def test_a_file_that_cannot_be_loaded_stops_it_and_dead_code_does_not(self, project):
        gone = "from verl.tools.sandbox_fusion_tools import SandboxFusionTool"
        project.write("top.py", gone)
        project.write("inner.py", f"def unused():\n    {gone}")
        (problem,) = self.planned("custom_reward_function.path=top.py").job.problems
        assert problem.startswith("top.py:1: ") and "BaseTool" in problem
        job = self.planned("custom_reward_function.path=inner.py").job
        assert not job.problems and job.changes[-1].startswith("inner.py:2: ")


@pytest.mark.verl
@pytest.mark.sampled("0.7.1")
def test_a_pair_of_releases_without_adapters_is_refused():
    source = "0.5.0" if Source("0.6.1").can_be_adapted else "0.4.1"
    with pytest.raises(ConfigError, match=r"Contracts have adapters only from 0\.6\.0 to 0\.7\.1"):
        aliases.install(source=source)


@pytest.mark.verl
@pytest.mark.sampled("0.7.1")
def test_a_changed_contract_without_adapters_stops_the_job(project):
    if Source("0.6.1").can_be_adapted or not verl_compat.has("separation"):
        pytest.skip("this verl has the contract, or can be given it")
    project.write("main.py", "from verl.trainer.ppo.reward import compute_reward")
    assert plan(Program("main.py", False), [], "0.6.1", None).job.problems[0].startswith("main.py:1: ")


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
@pytest.mark.parametrize(("like", "is_refused"), [(None, False), ("installed", True)])
def test_an_older_policy_loss_is_refused_only_with_the_installed_maths(project, like, is_refused):
    if not Source("0.6.1").can_be_adapted:
        pytest.skip("the legacy workers divide the loss")
    project.write("main.py", LOSS)
    assert bool(plan(Program("main.py", False), [], "0.6.1", like).job.problems) == is_refused


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
@pytest.mark.parametrize(("like", "is_refused"), [("stable", True), ("installed", False), (None, False)])
def test_a_program_that_calls_the_workers_itself_cannot_have_other_maths(project, like, is_refused):
    project.write("main.py", "from verl.single_controller.ray import RayWorkerGroup")
    assert bool(plan(Program("main.py", False), [], None, like).job.problems) == is_refused
