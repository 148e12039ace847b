"""The two fully async classes that no wheel has under their old paths."""

import warnings
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

import verl_compat
from verl_compat import ConfigError, UnavailableError
from verl_compat.installed import lookup

pytestmark = [pytest.mark.verl, pytest.mark.usefixtures("installed")]


@pytest.fixture
def old_trainer(installed):
    from verl.experimental.fully_async_policy.ray_trainer import FullyAsyncRayPPOTrainer

    if not FullyAsyncRayPPOTrainer.__module__.startswith("verl_compat."):
        pytest.skip("this checkout has its own")
    assert issubclass(FullyAsyncRayPPOTrainer, verl_compat.SeparateRayPPOTrainer)
    return FullyAsyncRayPPOTrainer


def test_an_override_that_fit_never_calls_is_refused(old_trainer):
    import ray

    @ray.remote
    class Actor(old_trainer):
        def _fit_generate(self): ...

    with pytest.raises(TypeError, match=r"_post_generate_batch.*_fit_generate"):

        class Stale(old_trainer):
            def _post_generate_batch(self): ...


def test_a_subclass_with_its_own_fit_gets_no_warning(old_trainer):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        class Own(old_trainer):
            def fit(self): ...
            def _post_generate_batch(self): ...

    assert not caught


def test_a_reward_function_that_fit_would_ignore_is_refused(old_trainer):
    if not verl_compat.has("separation"):
        pytest.skip("this release calls reward_fn")
    with pytest.raises(ConfigError, match="custom_reward_function"):
        old_trainer(None, None, {}, None, reward_fn=len)


def test_the_old_helpers_work_for_a_subclass_that_skips_the_constructor(old_trainer, tmp_path):
    import torch

    class Own(old_trainer):
        def __init__(self):
            self.config = OmegaConf.create({"trainer": {"rollout_data_dir": str(tmp_path)}})
            self.tokenizer = SimpleNamespace(batch_decode=lambda rows, **_: [str(row.tolist()) for row in rows])
            self.resource_pool_manager = verl_compat.ResourcePoolManager({"trainer_pool": [2]}, {})
            self.global_steps, self.use_critic = 7, False

    ones, scores = torch.ones(2, 3, dtype=torch.long), torch.tensor([[0.0, 0, 1], [0, 0, 3]])
    tensors = {"prompts": ones, "responses": ones, "response_mask": ones, "attention_mask": ones.repeat(1, 2)}
    tensors |= dict.fromkeys(["token_level_scores", "token_level_rewards", "advantages", "returns"], scores)
    batch = verl_compat.DataProto.from_dict(tensors, meta_info={"global_token_num": [6, 6]})
    trainer, metrics = Own(), {}
    trainer._collect_metrics(batch, 1, metrics, {"step": 2.0})
    assert (metrics["training/global_step"], metrics["critic/score/mean"], metrics["perf/throughput"]) == (7, 2, 3)
    trainer._log_rollout(batch, {}, {})
    assert len((tmp_path / "7.jsonl").read_text().splitlines()) == 2


def test_the_manager_is_verl_own_or_names_its_replacements():
    from verl.experimental.fully_async_policy.agent_loop import FullyAsyncAgentLoopManager

    assert FullyAsyncAgentLoopManager is not verl_compat.AgentLoopManager
    assert issubclass(FullyAsyncAgentLoopManager, verl_compat.AgentLoopManager)
    if verl_compat.has("fully_async") or lookup.exists("recipe.fully_async_policy"):
        assert not FullyAsyncAgentLoopManager.__module__.startswith("verl_compat.")
        return
    for method in ("cancel", "resume", "generate_single_sample_async"):
        with pytest.raises(UnavailableError, match=rf"{method}\. Use verl_compat\.Rollout"):
            getattr(object.__new__(FullyAsyncAgentLoopManager), method)()
