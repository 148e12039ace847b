"""Names that trainers import for features that have no adapter. They import, and raise when they are used."""

from __future__ import annotations

from typing import NoReturn

from verl_compat.errors import UnavailableError
from verl_compat.installed.detection import detect
from verl_compat.installed.source import or_keep


class Absent:
    advice = "Turn the setting off that leads here, or port the trainer to verl_compat.run."

    def __init__(self, *_: object, **__: object) -> None:
        self.refuse()

    @classmethod
    def refuse(cls) -> NoReturn:
        raise UnavailableError(or_keep(f"{cls.__name__} has no adapter on verl {detect().version}. {cls.advice}"))


class RewardModelWorker(Absent):
    advice = "A reward model is a server now. Score with custom_reward_function, or use verl_compat.run."


class CriticWorker(Absent):
    advice = "It is the experimental critic of 0.6. Set trainer.use_legacy_worker_impl=auto."


class RolloutSkip(Absent):
    pass


class compute_rollout_importance_weights(Absent):
    pass


class apply_rollout_correction(Absent):
    pass
