import hydra
import ray
from recipe.noting.parts import TaskRunner
from verl.trainer.main_ppo import run_ppo


@hydra.main(config_path="config", config_name="noting", version_base=None)
def main(config):
    run_ppo(config, ray.remote(num_cpus=1)(TaskRunner))


if __name__ == "__main__":
    main()
