"""The stages of a job. `run`, `Workers` with `Rollout`, and `verl-compat run` all call these."""

from __future__ import annotations

from typing import TYPE_CHECKING

from verl_compat.native import output_folder, settings
from verl_compat.native.like import settings as like

if TYPE_CHECKING:
    from omegaconf import DictConfig


def settle(config: DictConfig, *, verls_loop: bool = False, resumes: bool = False) -> None:
    """Refuse what the installed verl would ignore, and set what it needs. This changes `config` in place.

    `verls_loop` says that verl's colocated or separate trainer drives the workers. `resumes` says that the job
    follows `trainer.resume_mode`, which `Workers` does not.
    """
    from omegaconf import OmegaConf

    from verl_compat.config import refuse_losses

    refuse_losses(config)
    OmegaConf.resolve(config)
    output_folder.settle(config)
    like.prepare(config, resumes=resumes)
    settings.mend(config, verls_loop=verls_loop)
