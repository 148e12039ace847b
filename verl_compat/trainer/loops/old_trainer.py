"""FullyAsyncRayPPOTrainer, which SeparateRayPPOTrainer replaced, for the subclasses written against it."""

from __future__ import annotations

import inspect
from typing import TYPE_CHECKING, Any

from verl.trainer.ppo import metric_utils

from verl_compat.errors import ConfigError
from verl_compat.installed import lookup, traits
from verl_compat.installed.detection import detect

if TYPE_CHECKING:
    from verl_compat.installed.protocols import Batch
    from verl_compat.trainer.base import Metrics

SeparateRayPPOTrainer: Any = lookup.load_stable("SeparateRayPPOTrainer")

#: The steps of the old ``fit``, and the stages that do their work now.
RETIRED_STEPS = {
    "_prepare_generate_batch": "_fit_get_batch",
    "_post_generate_batch": "_fit_generate",
    "_process_batch_common": "the stages from _fit_compute_reward to _fit_update_actor",
    "_log_rollout": "_fit_dump_data",
    "_validate_metrics": "_fit_validate",
    "_check_save_checkpoint": "_fit_save_checkpoint",
    "_collect_metrics": "_fit_collect_metrics",
    "_post_batch_processing": "_fit_experimental",
}


class FullyAsyncRayPPOTrainer(SeparateRayPPOTrainer):
    """SeparateRayPPOTrainer, with the helpers that a subclass with its own ``fit`` calls."""

    # Subclasses often skip the base constructor, which would set this.
    max_steps_duration = 0.0

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        for step, stage in RETIRED_STEPS.items():
            # Ray wraps each method of an actor class.
            own, ours = (inspect.unwrap(getattr(each, step, object)) for each in (cls, FullyAsyncRayPPOTrainer))
            if own is not ours and _inherits_fit(cls):
                raise TypeError(
                    f"{cls.__name__} overrides {step}, which the inherited fit never calls. Override {stage}."
                )

    def __init__(self, *args: object, **kwargs: object) -> None:
        given = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        reward_functions = given.get("reward_fn"), given.get("val_reward_fn")
        if not traits.TRAINER_TAKES_REWARD and _inherits_fit(type(self)) and reward_functions != (None, None):
            raise ConfigError(
                f"verl {detect().version}'s fit ignores reward_fn and val_reward_fn. "
                "Name the function in reward.custom_reward_function."
            )
        super().__init__(*args, **kwargs)
        self.reward_fn, self.val_reward_fn = reward_functions

    def _log_rollout(
        self, batch: Batch, reward_extra_infos_dict: dict[str, object], timing_raw: dict[str, float]
    ) -> None:
        if folder := self.config.trainer.get("rollout_data_dir"):
            # From 0.8.0 a thread writes the file. The old helper had written it when it returned.
            in_background = hasattr(self, "_init_dump_executor")
            if in_background and not hasattr(self, "_dump_executor"):
                self._init_dump_executor()
            self._log_rollout_data(batch, reward_extra_infos_dict, timing_raw, folder)
            if in_background:
                for write in self._dump_futures:
                    write.result()

    def _collect_metrics(self, batch: Batch, epoch: int, metrics: Metrics, timing_raw: dict[str, float]) -> None:
        self.max_steps_duration = max(self.max_steps_duration, timing_raw["step"])
        gpus = self.resource_pool_manager.get_n_gpus()
        metrics |= {
            "training/global_step": self.global_steps,
            "training/epoch": epoch,
            **metric_utils.compute_data_metrics(batch, self.use_critic),
            **metric_utils.compute_timing_metrics(batch, timing_raw),
            **metric_utils.compute_throughout_metrics(batch, timing_raw, gpus),
        }


def _inherits_fit(cls: type[FullyAsyncRayPPOTrainer]) -> bool:
    return inspect.unwrap(cls.fit) is inspect.unwrap(SeparateRayPPOTrainer.fit)
