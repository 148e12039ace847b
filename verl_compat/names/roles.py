"""Which roles a job has, and their pools and worker classes when trainer and rollout are separate."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from omegaconf import DictConfig, OmegaConf

from verl_compat.config.building import refuse_losses
from verl_compat.detection import detect
from verl_compat.errors import VerlCompatWarning
from verl_compat.native import choices, roles
from verl_compat.native.choices import reward_model_section as reward_model_section
from verl_compat.native.roles import create_resource_pool_manager as create_resource_pool_manager


def need_reference_policy(config: DictConfig) -> bool:
    """Whether the job has a KL term, in its reward or in its loss."""
    _refuse_role_mapping(config, "need_reference_policy")
    return choices.needs_reference_policy(config)


def need_reward_model(config: DictConfig) -> bool:
    """Whether the job scores with a reward model."""
    _refuse_role_mapping(config, "need_reward_model")
    return choices.needs_reward_model(config)


def create_role_worker_mapping(config: DictConfig) -> tuple[dict[Any, Any], type]:
    """The actor class of each training role of a SeparateRayPPOTrainer, and the worker group class.

    Rollout and the reward model run as servers, so they have no worker class.
    """
    if roles.must_switch_workers(config):
        # The engine workers read other keys, so the switch must not leave a setting behind.
        switched = deepcopy(config)
        OmegaConf.update(switched, roles.WORKER_CHOICE, "disable", force_add=True)
        refuse_losses(switched)
        # In place, since verl's trainer reads the key later to decide what to send its workers.
        OmegaConf.update(config, roles.WORKER_CHOICE, "disable", force_add=True)
        warnings.warn(
            f"{roles.WORKER_CHOICE} was 'auto' and is now 'disable': verl {detect().version} separates trainer and "
            "rollout only with its engine workers.",
            VerlCompatWarning,
            stacklevel=2,
        )
    return roles.worker_classes(config)


def _refuse_role_mapping(config: Any, function: str) -> None:
    if isinstance(config, Mapping) and not isinstance(config, DictConfig):
        raise TypeError(f"{function} takes the job's DictConfig on every release, not a role mapping or a dict.")
