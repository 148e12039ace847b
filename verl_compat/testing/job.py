"""A job small enough for a CPU: the model, the data, the reward and the settings that go with them."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from verl_compat.config import build
from verl_compat.config.tree import leaves
from verl_compat.errors import ConfigError
from verl_compat.installed import lookup
from verl_compat.testing import engines

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from verl import DataProto

ROWS = {"train": 64, "val": 4}

SETTINGS: dict[str, object] = {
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
    "actor_rollout_ref.actor.use_torch_compile": False,
}

ROLLOUTS: dict[str, dict[str, object]] = {
    "cpu": {},
    "vllm": {
        "actor_rollout_ref.rollout.max_num_seqs": 16,
        "actor_rollout_ref.rollout.max_num_batched_tokens": 2048,
        "actor_rollout_ref.rollout.enforce_eager": True,
    },
}
STRATEGIES = ("fsdp2", "fsdp", "megatron")
_FSDP_SECTIONS = (
    "actor_rollout_ref.actor.fsdp_config",
    "actor_rollout_ref.ref.fsdp_config",
    "critic.model.fsdp_config",
    "critic.fsdp",
)
_ROLES = ("actor_rollout_ref.actor", "actor_rollout_ref.ref", "critic")
_MODELS = ("actor_rollout_ref.model", "critic.model")
_MODEL_FILES = ["*.json", "*.safetensors", "*.txt", "*.model", "*.jinja"]


def tiny_job(
    folder: str | os.PathLike[str],
    *overrides: str,
    rollout: str = "cpu",
    strategy: str = "fsdp2",
    model: str | os.PathLike[str] | None = None,
) -> DictConfig:
    """Write a tiny model and its data into `folder`, and return the installed verl's config for it.

    The overrides may be in any release's spelling. `rollout` is "cpu" or "vllm", and `strategy` is "fsdp2", "fsdp"
    or "megatron". `model` is a folder or a name on the Hugging Face Hub, to use in place of the tiny model.
    """
    settings = _settings(folder, rollout, strategy, model)
    return build(settings, overrides, config_name=_config_name(strategy)).config


def tiny_overrides(
    folder: str | os.PathLike[str],
    *,
    rollout: str = "cpu",
    strategy: str = "fsdp2",
    model: str | os.PathLike[str] | None = None,
) -> list[str]:
    """The same job as Hydra overrides in the installed verl's spelling, for a command line."""
    overrides = [
        f"{'+' if '.override_config.' in key else ''}{key}={json.dumps(value, ensure_ascii=False)}"
        for key, value in _settings(folder, rollout, strategy, model).items()
    ]
    return [f"--config-name={name}", *overrides] if (name := _config_name(strategy)) else overrides


def tiny_prompts(config: DictConfig, count: int) -> DataProto:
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


def _config_name(strategy: str) -> str | None:
    return "ppo_megatron_trainer" if strategy == "megatron" else None


def _settings(
    folder: str | os.PathLike[str], rollout: str, strategy: str, model: str | os.PathLike[str] | None
) -> dict[str, object]:
    from omegaconf import OmegaConf

    for name, choice, choices in (("rollout", rollout, ROLLOUTS), ("strategy", strategy, STRATEGIES)):
        if choice not in choices:
            raise ConfigError(f"tiny_job has no {name}={choice!r}. Choose one of {', '.join(choices)}.")
        engines.require(choice)

    root = Path(folder).expanduser().resolve()
    tree: Any = OmegaConf.to_container(build(config_name=_config_name(strategy)).config)
    defaults = dict(leaves(tree))
    weights = _tiny_model(root) if model is None else model_folder(model)
    _write_data(root)
    reward = "reward." if "reward.num_workers" in defaults else ""
    where_present = {
        **{f"{role}.strategy": strategy for role in (*_ROLES, *_FSDP_SECTIONS)},
        # The other bridge needs Transformer Engine.
        **{f"{role}.megatron.{key}": True for role in _ROLES for key in ("use_mbridge", "vanilla_mbridge")},
        **{f"{model}.use_remove_padding": True for model in _MODELS},
        **{f"{model}.enable_gradient_checkpointing": False for model in _MODELS},
        f"{reward or 'reward_model.'}num_workers": 1,
        "transfer_queue.backend.SimpleStorage.num_data_storage_units": 1,
    }
    settings = {
        **SETTINGS,
        "actor_rollout_ref.rollout.name": rollout,
        **ROLLOUTS[rollout],
        **{key: value for key, value in where_present.items() if key in defaults},
        "data.train_files": str(root / "train.parquet"),
        "data.val_files": str(root / "val.parquet"),
        "trainer.default_local_dir": str(root / "checkpoints"),
        f"{reward}custom_reward_function.path": str(Path(__file__).with_name("reward.py")),
        f"{reward}custom_reward_function.name": "compute_score",
    }
    for section in _MODELS:
        settings[f"{section}.path"] = str(weights)
        if strategy != "megatron":
            settings[f"{section}.override_config.attn_implementation"] = "sdpa"
            # The spelling that 0.6.0 reads.
            settings[f"{section}.override_config._attn_implementation"] = "sdpa"
    if lookup.exists("verl.plugin.platform"):
        settings["trainer.device"] = "cpu"
    return settings


def _tiny_model(root: Path) -> Path:
    from verl_compat.testing.model import write_model

    # A job that is running on this folder may be reading the files.
    if not (root / "model" / "model.safetensors").exists():
        write_model(root / "model")
    return root / "model"


def model_folder(model: str | os.PathLike[str]) -> Path:
    """The folder of a model, downloaded if `model` is a name on the Hugging Face Hub. The cluster stays offline."""
    from huggingface_hub import snapshot_download

    if (folder := Path(model).expanduser()).is_dir():
        if not (folder / "config.json").is_file():
            raise ConfigError(f"The model folder {folder} has no config.json. Give the folder of save_pretrained.")
        return folder.resolve()
    try:
        return Path(snapshot_download(str(model), allow_patterns=_MODEL_FILES, ignore_patterns="*/*"))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"The model {model} is no folder, and the Hugging Face Hub did not give it: {error}"
        ) from error


def _write_data(folder: Path) -> None:
    import pyarrow.parquet

    folder.mkdir(parents=True, exist_ok=True)
    for split, count in ROWS.items():
        if not (path := folder / f"{split}.parquet").exists():
            pyarrow.parquet.write_table(pyarrow.Table.from_pylist([_row(split, i) for i in range(count)]), path)


def _row(split: str, index: int) -> dict[str, object]:
    return {
        "data_source": "letters",
        "prompt": [{"role": "user", "content": f"Spell {index * 7}."}],
        "reward_model": {"style": "rule", "ground_truth": ""},
        "extra_info": {"split": split, "index": index},
    }
