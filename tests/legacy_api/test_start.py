"""What is decided, and what is refused, before an older trainer starts."""

import subprocess
import sys
from pathlib import Path

import pytest

import verl_compat
from verl_compat import ConfigError, UnavailableError, aliases
from verl_compat.aliases import contracts
from verl_compat.catalog.releases import read_ranges
from verl_compat.catalog.stored import api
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


@pytest.mark.parametrize("contract", contracts.CONTRACTS, ids=lambda one: f"{one.path} {one.sources}")
def test_each_contract_is_of_something_that_its_releases_define(contract):
    assert {api(release).find(contract.path).path for release in read_ranges(contract.sources)} == {contract.path}


@pytest.mark.parametrize("program", ["own_loop.py", "own_runner.py", "own_client.py", "plug_ins.py"])
def test_a_trainer_that_can_be_adapted_has_no_obstacle(program):
    assert assessed(Path(__file__).with_name("older") / program)[:2] == (True, [])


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
            ([BATCH, "actor_rollout_ref.actor.freeze_vision_tower=True"], False, True),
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
    if Source("0.6.1").can_be_adapted or not verl_compat.has("reward_loop"):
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


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
class TestWithTheContracts:
    @pytest.fixture(autouse=True)
    def contracts_of_0_6_1(self, shared_cluster):
        if not Source("0.6.1").can_be_adapted:
            pytest.skip("this verl still has the legacy workers")
        shared_cluster.stop()
        aliases.install(source="0.6.1")
        yield
        aliases.uninstall()

    def compose(self, *overrides):
        import hydra

        with hydra.initialize_config_module("verl.trainer.config", version_base=None):
            return hydra.compose("ppo_trainer", ["actor_rollout_ref.rollout.name=vllm", *overrides])

    def test_run_stops_before_the_program_starts(self, project):
        project.write("main.py", "print('started')" + WORKER.format("update_actor", "pass"))
        command = [sys.executable, "-m", "verl_compat", "run", "--from", "0.6.1", "main.py"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert (result.returncode, result.stdout) == (1, "")
        assert "problem: main.py:5: Mine overrides update_actor" in result.stderr

    def test_only_the_program_sees_them_and_only_until_uninstall(self):
        from verl.trainer.ppo import utils
        from verl.trainer.ppo.utils import Role, need_reference_policy

        assert need_reference_policy({Role.RefPolicy: None}) and not need_reference_policy({})
        inside_verl = {"__name__": "verl.somewhere"}
        exec("from verl.trainer.ppo.utils import need_reference_policy", inside_verl)
        assert inside_verl["need_reference_policy"].__module__ == utils.__name__
        with pytest.raises(UnavailableError, match=r"test_start.py:\d+: The program replaces"):
            utils.need_reference_policy = None
        with pytest.raises(ConfigError, match="already has the contracts"):
            aliases.install(source="0.7.0")
        aliases.uninstall()
        assert utils.need_reference_policy is inside_verl["need_reference_policy"]
        assert "reward" in self.compose()

    def test_the_config_keeps_its_shape_and_later_changes_are_translated(self):
        import copy

        from verl_compat.legacy_api import older_config

        config = self.compose("critic.model.fsdp_config.param_offload=True", "+mine=1")
        assert "reward" not in config and config.actor_rollout_ref.rollout.mode == "sync"
        assert older_config.translated(config.critic).fsdp.param_offload
        config.custom_reward_function.path = "later.py"
        assert older_config.translated(config).reward.custom_reward_function.path == "later.py"
        section = copy.deepcopy(config.actor_rollout_ref)
        section.actor.grad_clip = 0.25
        assert older_config.translated(section).actor.optim.clip_grad == 0.25
        assert config.actor_rollout_ref.actor.grad_clip == 1

    def test_a_reference_to_a_key_of_the_programs_own_is_resolved(self):
        from verl_compat.legacy_api import older_config

        config = self.compose(
            "actor_rollout_ref.rollout.mode=async",
            "+reward_model.overlong_buffer.len=3",
            "+reward_model.reward_kwargs.overlong_buffer_cfg=${reward_model.overlong_buffer}",
        )
        assert older_config.translated(config).reward.reward_kwargs.overlong_buffer_cfg == {"len": 3}

    @pytest.mark.parametrize(
        "key",
        [
            "reward_model.enable",
            "actor_rollout_ref.rollout.skip_rollout",
            "actor_rollout_ref.rollout.multi_turn.enable",
            "actor_rollout_ref.actor.freeze_vision_tower",
        ],
    )
    def test_a_setting_that_would_be_dropped_is_refused_as_hydra_composes(self, key):
        with pytest.raises(ConfigError, match=key):
            self.compose(f"{key}=True")

    def test_a_subclass_that_reaches_inside_is_refused_before_any_worker_starts(self, project):
        import runpy

        import ray
        from verl.single_controller.ray import RayClassWithInitArgs, create_colocated_worker_cls

        mine = runpy.run_path(str(project.write("mine.py", WORKER.format("size", "return self.tokenizer"))))["Mine"]
        asked = RayClassWithInitArgs(ray.remote(mine), config=self.compose().actor_rollout_ref, role="actor")
        with pytest.raises(UnavailableError, match=r"mine.py:5: Mine uses self.tokenizer"):
            create_colocated_worker_cls({"actor": asked})

    @pytest.mark.parametrize(("truncation", "kept"), [("left", slice(-5, None)), ("right", slice(5))])
    def test_rows_have_token_ids(self, tiny_job, truncation, kept):
        from verl.trainer.main_ppo import create_rl_dataset
        from verl.utils import hf_tokenizer

        job = tiny_job()
        tokenizer = hf_tokenizer(job.actor_rollout_ref.model.path)

        def row(*overrides):
            data = self.compose("data.filter_overlong_prompts=False", *overrides).data
            return create_rl_dataset(job.data.train_files, data, tokenizer, None)[1]

        whole = row("data.max_prompt_length=64")
        ids = whole["raw_prompt_ids"]
        assert "Spell 7." in tokenizer.decode(ids) and "raw_prompt" not in whole
        assert whole["input_ids"].tolist() == [tokenizer.pad_token_id] * (64 - len(ids)) + ids
        assert (whole["attention_mask"].sum(), whole["position_ids"][-1]) == (len(ids), len(ids) - 1)
        assert row("data.max_prompt_length=5", f"data.truncation={truncation}")["raw_prompt_ids"] == ids[kept]
