"""A program for verl 0.6.1 to 0.7.1 that keeps verl's loop, and brings a subclass of the legacy worker."""

import hydra
import ray
from verl.single_controller.base.decorator import Dispatch, register
from verl.trainer.main_ppo import TaskRunner, run_ppo
from verl.trainer.ppo.utils import Role
from verl.workers.fsdp_workers import AsyncActorRolloutRefWorker


class TalkingWorker(AsyncActorRolloutRefWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def init_model(self):
        super().init_model()
        print(f"BUILT {self.role}", flush=True)


class Runner(TaskRunner):
    def add_actor_rollout_worker(self, config):
        _, group_class = super().add_actor_rollout_worker(config)
        self.role_worker_mapping[Role.ActorRollout] = ray.remote(TalkingWorker)
        return TalkingWorker, group_class


@hydra.main(config_path="conf", config_name="job", version_base=None)
def main(config):
    run_ppo(config, ray.remote(Runner))


if __name__ == "__main__":
    main()
