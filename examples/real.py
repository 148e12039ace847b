"""Trains a published instruction model with GRPO on vLLM, with whichever verl is installed.

The task is to answer small sums, in as few words as possible. On a GPU it needs flash-attn, as verl does.
With no GPU, the job runs on the CPU.
"""

import argparse
import os
import tempfile
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from threading import Event, Thread

import verl_compat
from verl_compat.config import build
from verl_compat.testing import cpu_cluster, model_folder

SETTINGS = [
    "algorithm.adv_estimator=grpo",
    "data.train_batch_size=4",
    "data.return_raw_chat=true",
    "data.dataloader_num_workers=0",
    "actor_rollout_ref.actor.strategy=fsdp2",
    "actor_rollout_ref.actor.optim.lr=2e-5",
    "actor_rollout_ref.actor.ppo_mini_batch_size=4",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=8",
    "actor_rollout_ref.actor.use_torch_compile=false",
    "actor_rollout_ref.model.use_remove_padding=true",
    "actor_rollout_ref.rollout.name=vllm",
    "actor_rollout_ref.rollout.mode=async",
    "actor_rollout_ref.rollout.n=8",
    "actor_rollout_ref.rollout.tensor_model_parallel_size=1",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=8",
    "actor_rollout_ref.rollout.calculate_log_probs=true",
    "actor_rollout_ref.rollout.agent.num_workers=1",
    "trainer.n_gpus_per_node=1",
    "trainer.logger=[console]",
    "trainer.total_epochs=1000",
    "trainer.val_before_train=false",
]
ON_CPU = [
    "actor_rollout_ref.model.enable_gradient_checkpointing=false",
    "+actor_rollout_ref.model.override_config.attn_implementation=sdpa",
    "actor_rollout_ref.rollout.enforce_eager=true",
    "actor_rollout_ref.rollout.max_num_seqs=32",
]
SHORT_SUMS = ["data.max_prompt_length=48", "data.max_response_length=12"]


def write_sums(path):
    import pandas

    rows = [
        {
            "data_source": "sums",
            "prompt": [
                {"role": "system", "content": "Be brief."},
                {"role": "user", "content": f"What is {a} + {b}?"},
            ],
            "reward_model": {"style": "rule", "ground_truth": str(a + b)},
            "extra_info": {"index": index},
        }
        for index, (a, b) in enumerate(product(range(1, 10), repeat=2))
    ]
    pandas.DataFrame(rows).to_parquet(path)
    return path


def right_and_brief(solution_str, ground_truth, **_):
    """1 for the answer alone, less for each further word, and 0 unless the response ends with the answer."""
    words = solution_str.strip(" .!\n").split()
    return len(words) ** -0.5 if words and words[-1] == str(ground_truth) else 0.0


class Progress(verl_compat.Trainer):
    """The hooks run in a Ray actor, so they hand their lines to this script through a file."""

    def __init__(self, path):
        self.path = path

    def on_step_end(self, step, metrics):
        reward, gap = metrics["critic/score/mean"], metrics["training/rollout_probs_diff_mean"]
        with self.path.open("a") as lines:
            print(f"step {step:3}  reward {reward:.2f}  served against trained probabilities {gap:.4f}", file=lines)


@contextmanager
def showing(path):
    done = Event()

    def show():
        with path.open() as lines:
            while not done.wait(0.5):
                print(lines.read(), end="", flush=True)
            print(lines.read(), end="", flush=True)

    path.touch()
    display = Thread(target=show)
    display.start()
    try:
        yield Progress(path)
    finally:
        done.set()
        display.join()


def existing_file(text):
    if not (path := Path(text).expanduser().resolve()).is_file():
        raise argparse.ArgumentTypeError(f"{text} is not a file")
    return path


def arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a folder, or a name on the Hub")
    parser.add_argument("--data", type=existing_file, help="a parquet file with verl's columns")
    parser.add_argument("--reward", type=existing_file, help="a Python file that defines verl's compute_score")
    parser.add_argument("--steps", type=int, default=15)
    parser.add_argument("--cpu", action="store_true", help="use the CPU even if there is a GPU")
    parser.add_argument("overrides", nargs="*", help="Hydra overrides, in any release's spelling")
    return parser.parse_intermixed_args()


def main():
    args = arguments()
    # Set RAY_LOG_TO_DRIVER=1 to see verl's own output.
    os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")
    os.environ.setdefault("PYTHONWARNINGS", "ignore::UserWarning")
    import torch

    on_cpu = args.cpu or not torch.cuda.is_available()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        data = str(args.data or write_sums(folder / "sums.parquet"))
        paths = {
            "actor_rollout_ref.model.path": str(model_folder(args.model)),
            "data.train_files": data,
            "data.val_files": data,
        }
        if args.reward:
            paths["custom_reward_function.path"] = str(args.reward)
        overrides = [*SETTINGS, *(ON_CPU if on_cpu else []), *([] if args.data else SHORT_SUMS)]
        config = build(paths, [*overrides, f"trainer.total_training_steps={args.steps}", *args.overrides]).config

        print(f"Training {args.model} with verl {verl_compat.detect().version} on the {'CPU' if on_cpu else 'GPU'}")
        if on_cpu:
            stack.enter_context(cpu_cluster(gpus=config.trainer.n_gpus_per_node))
        progress = stack.enter_context(showing(folder / "progress.txt"))
        verl_compat.run(config, progress, reward=None if args.reward else right_and_brief)


if __name__ == "__main__":
    try:
        main()
    except verl_compat.VerlCompatError as error:
        raise SystemExit(f"error: {error}") from None
