"""A recipe for a fork of verl 0.6.1. It reaches into the legacy worker, so `--from` refuses it."""

import json
import os

import ray
import verl
from verl.only_in_fork import MARK
from verl.single_controller.base.decorator import Dispatch, register
from verl.trainer import main_ppo
from verl.trainer.ppo.ray_trainer import Role
from verl.workers.actor import DataParallelPPOActor
from verl.workers.fsdp_workers import ActorRolloutRefWorker


class Actor(DataParallelPPOActor):
    def update_policy(self, data):
        metrics = super().update_policy(data)
        weights = next(iter(self.actor_optimizer.state.values()))
        note = {
            "verl": verl.__file__,
            "mark": MARK,
            "node": ray.get_runtime_context().get_node_id(),
            "updates": int(weights["step"]),
            "gradient": metrics["actor/grad_norm"][0],
        }
        with open(os.environ["NOTES"], "a") as notes:
            print(json.dumps(note), file=notes)
        return metrics


class NotingWorker(ActorRolloutRefWorker):
    @register(dispatch_mode=Dispatch.ONE_TO_ALL)
    def init_model(self):
        super().init_model()
        self.actor = Actor(self.actor.config, self.actor_module_fsdp, self.actor_optimizer)


class TaskRunner(main_ppo.TaskRunner):
    def add_actor_rollout_worker(self, config):
        _, group = super().add_actor_rollout_worker(config)
        self.role_worker_mapping[Role.ActorRollout] = ray.remote(NotingWorker)
        return NotingWorker, group
