"""Trinity-RFT's published wheel, unedited, on real vLLM."""

import json
import os
import subprocess
import sys
from importlib.util import find_spec

import pytest
import yaml
from trained import assert_trained

from verl_compat.cluster.environment import EXTERNAL_MODULES, join_modules

pytestmark = [
    pytest.mark.cluster,
    pytest.mark.full,
    pytest.mark.skipif(not find_spec("trinity"), reason="needs Trinity-RFT; `nox -s projects` installs it"),
]


def job(folder, algorithm, sync):
    from verl_compat.testing.model import write_model

    write_model(folder / "model")
    (folder / "tasks").mkdir()
    rows = (json.dumps({"prompt": f"Spell {number * 7}.", "response": ""}) for number in range(64))
    (folder / "tasks" / "train.jsonl").write_text("\n".join(rows))
    return {
        "project": "letters",
        "name": "tiny",
        "checkpoint_root_dir": str(folder),
        "cluster": {"node_num": 1, "gpu_per_node": 2},
        "model": {"model_path": str(folder / "model"), "max_prompt_tokens": 64, "max_response_tokens": 8},
        "algorithm": {
            "algorithm_type": algorithm,
            "repeat_times": 4,
            "kl_loss_fn": "k2",
            "optimizer": {"lr": 0.01},
            "bypass_old_logprobs": False,
        },
        "buffer": {
            "batch_size": 4,
            "total_steps": 3,
            "explorer_input": {
                "taskset": {
                    "name": "letters",
                    "path": str(folder / "tasks"),
                    "default_workflow_type": "simple_workflow",
                    "default_reward_fn_type": "trinity_letters.ShareOfLetters",
                }
            },
        },
        "explorer": {
            "runner_per_model": 1,
            "eval_on_startup": False,
            "rollout_model": {"engine_num": 1, "enforce_eager": True, "extra_engine_args": {"max_num_seqs": 16}},
        },
        "trainer": {
            "total_steps": 3,
            "trainer_strategy": "fsdp2",
            "grad_clip": 0.3,
            # Two responses in a micro-batch.
            "max_token_len_per_gpu": 72,
            "trainer_config": {"model": {"override_config": {"attn_implementation": "sdpa"}}},
        },
        "synchronizer": {"sync_method": sync, "sync_timeout": 120},
        "monitor": {"monitor_type": "tensorboard"},
    }


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(next(folder.rglob("tensorboard/trainer")))).Reload()
    return {tag: [event.value for event in events.Scalars(tag)] for tag in events.Tags()["scalars"]}


@pytest.mark.parametrize(("algorithm", "sync"), [("grpo", "nccl"), ("ppo", "checkpoint")])
def test_trinity_trains_and_saves(cpu_cluster, tmp_path, algorithm, sync):
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job(tmp_path, algorithm, sync)))
    variables = {**os.environ, EXTERNAL_MODULES: join_modules(os.environ[EXTERNAL_MODULES], "cuda_on_cpu")}
    run = [sys.executable, "-m", "verl_compat", "run", "trinity", "run", "--config", "job.yaml"]
    result = subprocess.run(run, cwd=tmp_path, env=variables, capture_output=True, text=True, timeout=400)
    print(result.stdout, result.stderr)

    # Trinity logs a failure, and ends with 0.
    assert result.returncode == 0 and "Explorer or Trainer failed" not in result.stdout + result.stderr
    logged = scalars(tmp_path)
    assert_trained(logged["actor/grad_norm"], logged["actor/kl_loss"], logged["training/rollout_probs_diff_max"])
    assert min(logged["actor/grad_norm"]) > 0.1, "more than the KL loss must have a gradient"
    assert (tmp_path / "letters/tiny/global_step_3/actor/model_world_size_1_rank_0.pt").exists()
    assert "clipped at trainer.grad_clip=0.3" in result.stderr
    if algorithm == "ppo":
        # verl 0.8.0 trains on the sum of the 8 micro-batches' means, and logs their mean as vf_loss.
        assert logged["critic/loss"] == pytest.approx([8 * loss for loss in logged["critic/vf_loss"]], rel=1e-3)
        # One mean is at least half the square of its mean error.
        steps = zip(*(logged[f"critic/{key}"] for key in ("loss", "returns/mean", "vpred_mean")), strict=True)
        assert all(6 * (returns - values) ** 2 / 2 < loss < 8 for loss, returns, values in steps)
