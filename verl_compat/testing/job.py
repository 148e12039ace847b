"""A job small enough for a CPU: the model, the data, the reward and the settings that go with them."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_compat import probes
from verl_compat.config import build
from verl_compat.config.tree import leaves

if TYPE_CHECKING:
    from omegaconf import DictConfig

ROWS = {"train": 64, "val": 4}

SETTINGS: dict[str, Any] = {
    "algorithm.adv_estimator": "grpo",
    "data.train_batch_size": 4,
    "data.max_prompt_length": 64,
    "data.max_response_length": 8,
    "data.return_raw_chat": True,
    "data.shuffle": False,
    "data.dataloader_num_workers": 0,
    "actor_rollout_ref.actor.optim.lr": 0.01,
    "actor_rollout_ref.actor.ppo_mini_batch_size": 4,
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu": 4,
    "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu": 4,
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu": 4,
    "actor_rollout_ref.rollout.name": "cpu",
    "actor_rollout_ref.rollout.mode": "async",
    "actor_rollout_ref.rollout.n": 4,
    "actor_rollout_ref.rollout.tensor_model_parallel_size": 1,
    "actor_rollout_ref.rollout.calculate_log_probs": True,
    "actor_rollout_ref.rollout.agent.num_workers": 1,
    "critic.ppo_micro_batch_size_per_gpu": 4,
    "critic.optim.lr": 0.01,
    "trainer.n_gpus_per_node": 1,
    "trainer.logger": ["console"],
    "trainer.total_training_steps": 3,
    "trainer.val_before_train": False,
    # FSDP1 does not run on the CPU.
    "actor_rollout_ref.actor.strategy": "fsdp2",
    "actor_rollout_ref.ref.strategy": "fsdp2",
    "critic.strategy": "fsdp2",
    "actor_rollout_ref.actor.use_torch_compile": False,
}

# Set where the release has the key.
SETTINGS_IF_PRESENT: dict[str, Any] = {
    "actor_rollout_ref.actor.fsdp_config.strategy": "fsdp2",
    "actor_rollout_ref.ref.fsdp_config.strategy": "fsdp2",
    "critic.model.fsdp_config.strategy": "fsdp2",
    "critic.fsdp.strategy": "fsdp2",
    "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
}


def tiny_job(folder: str | os.PathLike[str], *overrides: str) -> DictConfig:
    """Write a tiny model and its data into `folder`, and return the installed verl's config for it.

    The overrides may be in any release's spelling.
    """
    return build(_settings(folder), overrides).config


def tiny_overrides(folder: str | os.PathLike[str]) -> list[str]:
    """The same job as Hydra overrides in the installed verl's spelling, for a command line."""
    return [
        f"{'+' if '.override_config.' in key else ''}{key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in _settings(folder).items()
    ]


def tiny_prompts(config: DictConfig, count: int) -> Any:
    """The job's first `count` prompts, repeated if need be, as a DataProto for `generate_sequences`."""
    import numpy
    import pyarrow.parquet
    from verl import DataProto

    if count < 1:
        raise ValueError(f"tiny_prompts needs a count of at least 1; got {count}.")
    files = config.data.train_files
    stored = pyarrow.parquet.read_table(files if isinstance(files, str) else list(files)).to_pylist()
    rows = [dict(stored[index % len(stored)], index=index, uid=str(index)) for index in range(count)]
    columns = {key: numpy.fromiter((row[key] for row in rows), dtype=object) for key in rows[0]}
    columns["raw_prompt"] = columns.pop(config.data.prompt_key)
    return DataProto(non_tensor_batch=columns)


def _settings(folder: str | os.PathLike[str]) -> dict[str, Any]:
    from omegaconf import OmegaConf

    root = Path(folder).expanduser().resolve()
    tree: Any = OmegaConf.to_container(build().config)
    defaults = dict(leaves(tree))
    _write_files(root)
    reward = "reward." if "reward.num_workers" in defaults else ""
    optional = {**SETTINGS_IF_PRESENT, f"{reward or 'reward_model.'}num_workers": 1}
    settings = {
        **SETTINGS,
        **{key: value for key, value in optional.items() if key in defaults},
        "data.train_files": str(root / "train.parquet"),
        "data.val_files": str(root / "val.parquet"),
        "trainer.default_local_dir": str(root / "checkpoints"),
        f"{reward}custom_reward_function.path": str(Path(__file__).with_name("reward.py")),
        f"{reward}custom_reward_function.name": "compute_score",
    }
    for model in ("actor_rollout_ref.model", "critic.model"):
        settings[f"{model}.path"] = str(root / "model")
        settings[f"{model}.use_remove_padding"] = True
        settings[f"{model}.enable_gradient_checkpointing"] = False
        settings[f"{model}.override_config.attn_implementation"] = "sdpa"
        # The spelling that 0.6.0 reads.
        settings[f"{model}.override_config._attn_implementation"] = "sdpa"
    if probes.exists("verl.plugin.platform"):
        settings["trainer.device"] = "cpu"
    return settings


def _write_files(folder: Path) -> None:
    import pyarrow.parquet

    from verl_compat.testing.model import write_model

    # A job that is running on this folder may be reading the files.
    if not (folder / "model" / "model.safetensors").exists():
        write_model(folder / "model")
    for split, count in ROWS.items():
        if not (path := folder / f"{split}.parquet").exists():
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist([_row(split, i) for i in range(count)]), path)


def _row(split: str, index: int) -> dict[str, Any]:
    return {
        "data_source": "letters",
        "prompt": [{"role": "user", "content": f"Spell {index * 7}."}],
        "reward_model": {"style": "rule", "ground_truth": ""},
        "extra_info": {"split": split, "index": index},
    }
