"""A trainer file in Trinity 0.2.0's manner trains through the adapter."""

import runpy
from pathlib import Path

import pytest

import verl_compat
from verl_compat.testing import tiny_overrides
from verl_compat_adapters.trinity import load_config

TRAINER_FILE = """
actor_rollout_ref:
  model: {use_remove_padding: True}
  actor:
    use_dynamic_bsz: True
    optim: {lr: 3e-4, warmup_style: constant, total_training_steps: -1}
  ref:
    log_prob_use_dynamic_bsz: ${actor_rollout_ref.actor.use_dynamic_bsz}
    log_prob_max_token_len_per_gpu: ${actor_rollout_ref.actor.ppo_max_token_len_per_gpu}
trainer: {remove_previous_ckpt_in_save: False}
"""


@pytest.mark.cluster
@pytest.mark.full
def test_the_files_settings_reach_the_training(cpu_cluster, tmp_path):
    (tmp_path / "trainer.yaml").write_text(TRAINER_FILE)
    tree = load_config(tmp_path / "trainer.yaml")
    job = runpy.run_path(str(Path(__file__).with_name("test_config.py")))["job"]
    tree.synchronize_config(job(rollout_gpus=7, batch_size=4))
    tiny = [override for override in tiny_overrides(tmp_path) if ".optim.lr=" not in override]
    metrics = verl_compat.run(tree.to_verl(tiny, strict=True).config)
    assert (metrics["training/global_step"], metrics["actor/lr"]) == (3, pytest.approx(3e-4))
    assert metrics["actor/grad_norm"] > 0 and "actor/kl_loss" in metrics
