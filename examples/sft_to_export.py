"""From SFT through RL with a tool to a folder that is ready to publish. It is the same on every verl release.

    python examples/sft_to_export.py FOLDER

A tiny model on the CPU first imitates conversations, only half of which use the tool. RL then teaches it to use the
tool more often. For a real job, drop `cpu_cluster` and take each config from `verl_compat.config.build`.
"""

import os
import sys
from pathlib import Path

import verl_compat
from verl_compat.testing import cpu_cluster, plot_runs, tiny_job

SFT_STEPS, RL_STEPS = 100, 4


@verl_compat.tool
def today() -> str:
    """The day of the week."""
    return "Monday"


QUESTION = {"role": "user", "content": "What day is it?"}
GUESSES = [QUESTION, {"role": "assistant", "content": "No idea"}]
LOOKS_UP = [
    QUESTION,
    {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "today", "arguments": {}}}]},
    {"role": "tool", "content": today()},
    {"role": "assistant", "content": today()},
]
CONVERSATIONS = [{"messages": messages, "tools": [today]} for messages in (GUESSES, LOOKS_UP)] * 8
TASKS = [{"prompt": [QUESTION], "data_source": "days", "reward_model": {"ground_truth": today()}}] * 4


def is_right(solution_str, ground_truth, **_):
    return float(solution_str.endswith(ground_truth))


def main(folder):
    def job(name, steps, rate, model=None):
        settings = [f"trainer.total_training_steps={steps}", f"trainer.save_freq={steps}"]
        settings += [f"actor_rollout_ref.actor.optim.lr={rate}", "data.max_prompt_length=256"]
        return tiny_job(folder / name, *settings, "data.max_response_length=96", model=model)

    def report(stage, config, checkpoint=None):
        result = verl_compat.evaluate(config, TASKS, checkpoint=checkpoint, reward=is_right, n=8, tools=[today])
        print(f"After {stage}: mean score {result.mean:.2f}, pass@4 {result.pass_at(4):.2f}", flush=True)

    verl_compat.sft(job("sft", SFT_STEPS, 0.01), CONVERSATIONS)
    taught = verl_compat.export(folder / f"sft/checkpoints/global_step_{SFT_STEPS}", folder / "taught")

    config = job("rl", RL_STEPS, 0.001, model=taught)
    report("SFT", config)
    verl_compat.run(config, reward=is_right, train_dataset=TASKS, tools=[today])
    checkpoint = folder / f"rl/checkpoints/global_step_{RL_STEPS}"
    report("RL", config, checkpoint)

    keys = ["train/loss", "critic/score/mean", "tools/calls"]
    plot_runs([folder / "sft/checkpoints", folder / "rl/checkpoints"], folder / "curves.png", keys)
    print("The model is in", verl_compat.export(checkpoint, folder / "published", dtype="bfloat16"))


if __name__ == "__main__":
    # Set RAY_LOG_TO_DRIVER=1 to see verl's own output.
    os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")
    if len(sys.argv) != 2 or sys.argv[1].startswith("-"):
        sys.exit(__doc__)
    with cpu_cluster(gpus=1):
        main(Path(sys.argv[1]).expanduser())
