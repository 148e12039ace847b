"""What a program gets with an older release's contracts, before any worker starts."""

import subprocess
import sys

import pytest

from verl_compat import ConfigError, UnavailableError, aliases
from verl_compat.aliases import contracts
from verl_compat.catalog.releases import read_ranges
from verl_compat.catalog.stored import api
from verl_compat.installed.source import Source

WORKER = """
from verl.workers.fsdp_workers import ActorRolloutRefWorker as Base

class Mine(Base):
    def {}(self):
        {}
"""


@pytest.mark.parametrize("contract", contracts.CONTRACTS, ids=lambda one: f"{one.path} {one.sources}")
def test_each_contract_is_of_something_that_its_releases_define(contract):
    assert {api(release).find(contract.path).path for release in read_ranges(contract.sources)} == {contract.path}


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
        with pytest.raises(UnavailableError, match=r"test_contracts.py:\d+: The program replaces"):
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

    def test_verl_constructor_gets_todays_config_and_a_subclass_the_older_one(self):
        from verl.trainer.ppo.ray_trainer import RayPPOTrainer, Role

        loads = []

        class Mine(RayPPOTrainer):
            def _create_dataloader(self, *_):
                loads.append(self.config)

        config = self.compose("algorithm.adv_estimator=grpo")
        trainer = Mine(config, "tokenizer", {Role.ActorRollout: None}, None)
        assert trainer.config is config and len(loads) == 1 and loads[0] is config
        # verl reads `use_rm` from the section `reward`, which the older config lacks.
        assert (trainer.tokenizer, trainer.use_critic, trainer.use_rm) == ("tokenizer", False, False)
