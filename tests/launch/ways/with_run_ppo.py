import hydra
import ray
from verl.trainer.main_ppo import run_ppo


@hydra.main(config_path="pkg://verl.trainer.config", config_name="ppo_trainer", version_base=None)
def main(config):
    run_ppo(config)
    ray.shutdown()


main()
