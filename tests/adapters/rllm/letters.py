"""A user's rllm script. It knows nothing of verl_compat."""

import sys

import hydra
from rllm.data.dataset import Dataset
from rllm.rewards.reward_types import RewardOutput
from rllm.workflows.simple_workflow import SimpleWorkflow


def share_of_letters(task, action):
    response = action.action or ""
    return RewardOutput(
        reward=sum(symbol.isascii() and symbol.isalpha() for symbol in response) / max(len(response), 1)
    )


class Spelling(SimpleWorkflow):
    async def run(self, task, uid, **options):
        # rllm takes a sampled pad token for padding, and an untrained model samples it.
        options["logit_bias"] = {self.rollout_engine.tokenizer.pad_token_id: -100}
        return await super().run({**task, "question": f"Spell {task['index'] * 7}."}, uid, **options)


@hydra.main(config_path="pkg://rllm.trainer.config", config_name="unified", version_base=None)
def main(config):
    if "--config-name=agent_ppo_trainer" in sys.argv:
        from rllm.trainer.agent_trainer import AgentTrainer

        datasets = {}
    else:
        from rllm.trainer import AgentTrainer

        tasks = [{"index": index, "data_source": "letters"} for index in range(64)]
        datasets = {"train_dataset": Dataset(tasks), "val_dataset": Dataset(tasks[:4])}
    arguments = {"reward_function": share_of_letters}
    AgentTrainer(config=config, workflow_class=Spelling, workflow_args=arguments, **datasets).train()


if __name__ == "__main__":
    main()
