"""Saves the verl config that a real Trinity-RFT makes for a job: export_trinity.py FOLDER.

FOLDER holds the unpacked wheel, and FOLDER.json is written. Trinity 0.4.1 and later import the verl that they
were written for, so the file is how their config reaches the tests of every other release.
"""

import json
import runpy
import sys
import warnings
from pathlib import Path

from verl_compat import VerlCompatWarning
from verl_compat.config import build
from verl_compat.config.tree import flatten, nest


def job():
    """Filled in by hand, because Trinity's own `check_and_update` may start Ray."""
    from trinity.common.config import Config

    config = Config(mode="train", project="project", name="name", checkpoint_job_dir="checkpoints")
    config.model.model_path = config.model.critic_model_path = "model"
    config.cluster.node_num = config.cluster.trainer_node_num = 1
    config.cluster.gpu_per_node = config.cluster.trainer_gpu_num_per_node = config.cluster.trainer_gpu_num = 2
    config.buffer.batch_size = config.buffer.train_batch_size = 8
    config.algorithm.algorithm_type, config.algorithm.repeat_times = "grpo", 4
    config.algorithm.kl_loss_fn, config.algorithm.kl_penalty_fn = "k2", "none"
    config.model.max_model_len, config.trainer.max_token_len_per_gpu = 1024, 4096
    if hasattr(config.trainer, "grad_clip"):
        config.trainer.grad_clip = 0.3
    else:
        config.trainer.actor_grad_clip = 0.3
    return config


def verl_config(package):
    # By path, since the packages around these files import vLLM.
    if (package / "trainer/verl/config.py").exists():
        return runpy.run_path(str(package / "trainer/verl/config.py"))["build_verl_config"](job())
    config = runpy.run_path(str(next(package.rglob("verl_config.py"))))["veRLConfig"]()
    config.synchronize_config(job())
    return config


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    sys.path.insert(0, str(folder))
    live = verl_config(folder / "trinity")
    text = json.dumps(nest(flatten(live)), default=lambda member: member.value)
    warnings.simplefilter("ignore", VerlCompatWarning)
    from_file, from_object = (build(config, strict=False).changes for config in (json.loads(text), live))
    assert from_file == from_object, "the file does not stand for the object"
    folder.with_name(f"{folder.name}.json").write_text(text, "utf-8")
