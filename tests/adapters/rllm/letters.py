"""A user's rllm script. It knows nothing of verl_compat."""

import sys

import hydra
from rllm.data.dataset import Dataset
from rllm.rewards.reward_types import RewardOutput
from rllm.workflows.simple_workflow import SimpleWorkflow


def share_of_letters(task, action):
    reply = action.action or ""
    return RewardOutput(reward=sum(symbol.isascii() and symbol.isalpha() for symbol in reply) / max(len(reply), 1))


@hydra.main(config_path="pkg://rllm.trainer.config", config_name="unified", version_base=None)
def main(config):
    if "--config-name=agent_ppo_trainer" in sys.argv:
        from rllm.trainer.agent_trainer import AgentTrainer

        datasets = {}
    else:
        from rllm.trainer import AgentTrainer

        tasks = [{"question": f"Spell {number * 7}.", "data_source": "letters"} for number in range(64)]
        datasets = {"train_dataset": Dataset(tasks), "val_dataset": Dataset(tasks[:4])}
    arguments = {"reward_function": share_of_letters}
    AgentTrainer(config=config, workflow_class=SimpleWorkflow, workflow_args=arguments, **datasets).train()


if __name__ == "__main__":
    main()
