"""The engine workers, under the names of the legacy workers. `groups.py` gives them their config and old methods."""

from __future__ import annotations

from verl.single_controller.base.decorator import Dispatch, register
from verl.workers import engine_workers


class ActorRolloutRefWorker(engine_workers.ActorRolloutRefWorker):
    pass


class AsyncActorRolloutRefWorker(ActorRolloutRefWorker):
    pass


class CriticWorker(engine_workers.TrainingWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def init_model(self) -> None:
        self.reset()
