"""Starts in place of `python -m verl.trainer.main_ppo`, for a job that needs the older trainer."""

from __future__ import annotations

import hydra
from omegaconf import DictConfig


def main(config: DictConfig) -> None:
    from verl_compat.legacy_api.entry import run_ppo

    run_ppo(config)


if __name__ == "__main__":
    # Hydra reads a relative --config-path from this module's place.
    main.__module__ = "verl.trainer.main_ppo"
    hydra.main(config_path="config", config_name="ppo_trainer", version_base=None)(main)()
