"""The patches, on small modules with rllm's names. `test_real_rllm.py` has rllm itself."""

import importlib
import sys
from pathlib import Path
from types import FunctionType

import pytest

from verl_compat import aliases, detect
from verl_compat.catalog.maths import maths_of
from verl_compat.config import build
from verl_compat.maths import changes
from verl_compat.maths.choice import VARIABLE as LIKE
from verl_compat_adapters.rllm.patches import WRITTEN_FOR

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.8.0", "0.9.1")]

UTILS = """
from omegaconf import OmegaConf
_SHARED_KEYS = [("actor_rollout_ref.actor.router_replay.mode", "rllm.algorithm.router_replay")]

def sync_config(config):
    for key, rllm_key in _SHARED_KEYS:
        OmegaConf.update(config, key, OmegaConf.select(config, rllm_key))
"""
TRAINER = """
class AgentWorkflowPPOTrainer:
    def init_workers(self):
        self.calls.append("workers")
"""


@pytest.fixture
def rllm(project, monkeypatch):
    if detect().release < "0.8.0":
        pytest.skip("rllm needs verl 0.8.0 or later")
    project.write("rllm/__init__.py", "")
    project.write("rllm/trainer/verl/utils.py", UTILS)
    project.write("rllm/trainer/verl/verl_backend.py", "from verl.checkpoint_engine import CheckpointEngineManager")
    project.write("rllm/trainer/verl/agent_workflow_trainer.py", TRAINER)
    monkeypatch.syspath_prepend(Path.cwd())
    aliases.install()
    yield lambda name: importlib.import_module(f"rllm.trainer.verl.{name}")
    aliases.uninstall()
    for name in [name for name in sys.modules if name.partition(".")[0] == "rllm"]:
        del sys.modules[name]


def job(replay="disabled", *overrides, **options):
    return build({"rllm": {"algorithm": {"router_replay": replay}}}, overrides, **options).config


def test_routing_replay_reaches_the_key_that_the_engine_reads(rllm):
    rllm("utils").sync_config(job())
    rllm("utils").sync_config(config := job("R2", config_name="ppo_megatron_trainer"))
    assert config.actor_rollout_ref.actor.megatron.router_replay.mode == "R2"


def test_the_sync_manager_takes_rllms_arguments_until_uninstall(rllm):
    from verl.checkpoint_engine import CheckpointEngineManager
    from verl.workers.config import CheckpointEngineConfig

    manager = rllm("verl_backend").CheckpointEngineManager(config=CheckpointEngineConfig(), trainer="wg", replicas=[])
    assert isinstance(manager, CheckpointEngineManager) and "wg" in vars(manager).values()
    aliases.uninstall()
    assert rllm("verl_backend").CheckpointEngineManager is CheckpointEngineManager
    assert type(vars(CheckpointEngineManager)["__init__"]) is FunctionType


def test_the_trainer_that_never_syncs_its_config_gets_its_maths_before_its_workers(rllm, monkeypatch):
    trainer = rllm("agent_workflow_trainer").AgentWorkflowPPOTrainer()
    trainer.config, trainer.calls = job(), []
    monkeypatch.setattr(changes, "follow", lambda *arguments: trainer.calls.append(arguments))
    trainer.init_workers()
    assert trainer.calls == [(trainer.config, WRITTEN_FOR, "actor"), "workers"]


def test_the_maths_are_those_of_0_8_unless_others_are_asked_for(monkeypatch):
    assert changes.chosen(job(), WRITTEN_FOR) == (None if detect().release == "0.8.0" else maths_of("0.8.0"))
    monkeypatch.setenv(LIKE, "0.6.1")
    assert changes.chosen(job(), WRITTEN_FOR) == (None if detect().release == "0.6.1" else maths_of("0.6.1"))
    monkeypatch.setenv(LIKE, "installed")
    assert changes.chosen(job(), WRITTEN_FOR) is None
