"""Starts its task runner by itself, as the recipes do. With --from 0.6.1 it gets the older trainer."""

import hydra
import ray
from verl.trainer.main_ppo import TaskRunner


class Runner(TaskRunner):
    pass


@hydra.main(config_path="pkg://verl.trainer.config", config_name="ppo_trainer", version_base=None)
def main(config):
    ray.init()
    ray.get(ray.remote(Runner).remote().run.remote(config))
    ray.shutdown()


main()
