"""Trains a published instruction model with GRPO on vLLM, with whichever verl is installed.

The task is to answer small sums, in as few words as possible. On a GPU it needs flash-attn, as verl does.
With no GPU, the job runs on the CPU.
"""

import argparse
import os
import tempfile
import time
import timeit
from contextlib import ExitStack, contextmanager
from itertools import product
from pathlib import Path
from threading import Event, Thread

import verl_compat
from verl_compat.config import build
from verl_compat.testing import cpu_cluster, following, model_folder

STARTED = time.monotonic()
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


def cpu_is_slow_in_bfloat16():
    """verl computes in bfloat16, which takes many times as long as float32 on a CPU with no instructions for it."""
    import torch

    def seconds(dtype):
        matrix = torch.ones(512, 512, dtype=dtype)
        # This thread's own time, so that other programs do not count.
        return min(timeit.repeat(lambda: matrix[:128] @ matrix, timer=time.thread_time, number=1, repeat=5))

    return seconds(torch.bfloat16) > seconds(torch.float32)


def in_float32():
    fsdp = "actor_rollout_ref.actor.fsdp_config"
    overrides = ["actor_rollout_ref.rollout.dtype=float32", f"+{fsdp}.mixed_precision.param_dtype=fp32"]
    if verl_compat.detect().release == "0.6.0":
        say("verl 0.6.0 always trains in bfloat16, so only vLLM gets float32. Any later release is much faster here.")
    elif verl_compat.has("legacy_workers"):
        overrides.append(f"{fsdp}.dtype=float32")
    return overrides


def say(text):
    minutes, seconds = divmod(round(time.monotonic() - STARTED), 60)
    print(f"{minutes:2}:{seconds:02}  {text}", flush=True)


@contextmanager
def showing_progress(folder):
    """A line for each step, and a sign of life until the first."""
    started = Event()

    def remind():
        while not started.wait(20):
            say("... not at the first step yet")

    def show(metrics):
        started.set()
        reward, gap = metrics["critic/score/mean"], metrics["training/rollout_probs_diff_mean"]
        say(f"step {metrics['step']:3}  reward {reward:.2f}  served against trained probabilities {gap:.4f}")

    Thread(target=remind).start()
    try:
        with following(folder, show):
            yield
    finally:
        started.set()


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
    say("Importing torch")
    import torch

    on_cpu = args.cpu or not torch.cuda.is_available()
    say(f"Training {args.model} with verl {verl_compat.detect().version} on the {'CPU' if on_cpu else 'GPU'}")
    overrides = [*SETTINGS, *(ON_CPU if on_cpu else []), *([] if args.data else SHORT_SUMS)]
    if on_cpu and cpu_is_slow_in_bfloat16():
        say("Choosing float32, since this CPU is slow in bfloat16")
        overrides += in_float32()
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        data = str(args.data or write_sums(folder / "sums.parquet"))
        say("Fetching the model")
        paths = {
            "actor_rollout_ref.model.path": str(model_folder(args.model)),
            "data.train_files": data,
            "data.val_files": data,
        }
        if args.reward:
            paths["custom_reward_function.path"] = str(args.reward)
        config = build(paths, [*overrides, f"trainer.total_training_steps={args.steps}", *args.overrides]).config

        stack.enter_context(showing_progress(config.trainer.default_local_dir))
        if on_cpu:
            say("Starting Ray")
            stack.enter_context(cpu_cluster(gpus=config.trainer.n_gpus_per_node))
        say("Loading the model into the trainer and vLLM")
        verl_compat.run(config, reward=None if args.reward else right_and_brief)


if __name__ == "__main__":
    try:
        main()
    except verl_compat.VerlCompatError as error:
        raise SystemExit(f"error: {error}") from None
