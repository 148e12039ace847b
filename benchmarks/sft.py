"""A step of `sft` beside one of verl's own SFT trainer, on the same rows, model and CPU backend.

verl's trainer for Ray exists from 0.7.0. A step is the time from one log of the loss to the next.
"""

import argparse
import os
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from unittest import mock

import number_type

import verl_compat
from verl_compat.testing import cpu_cluster, read_curve, tiny_job

WARM_UP_STEPS, ROWS_PER_STEP, ROWS_PER_MICRO_BATCH = 2, 8, 4


class Timed(verl_compat.Trainer):
    def on_batch(self, step, batch):
        self.log({"clock": time.perf_counter()})


def ours(folder, rows, args):
    settings = [f"data.train_batch_size={ROWS_PER_STEP}", "data.max_response_length=1024", "trainer.total_epochs=1"]
    settings += [f"actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu={ROWS_PER_MICRO_BATCH}"]
    settings += ["trainer.total_training_steps=null", "actor_rollout_ref.actor.optim.lr=1e-5"]
    config = tiny_job(folder, *settings, *args.number_type, model=args.model)
    verl_compat.sft(config, rows, Timed)
    return [step["clock"] for step in read_curve(config.trainer.default_local_dir)]


def verls(folder, rows, args):
    import pandas
    from hydra import compose, initialize_config_module
    from omegaconf import OmegaConf
    from verl.trainer.sft_trainer_ray import SFTTrainer
    from verl.utils.tracking import Tracking

    pandas.DataFrame(rows).to_parquet(file := str(folder / "conversations.parquet"))
    job = tiny_job(folder, model=args.model)
    with initialize_config_module("verl.trainer.config", version_base=None):
        config = compose("sft_trainer_engine")
    for key, value in {
        "model.path": job.actor_rollout_ref.model.path,
        "model.override_config.attn_implementation": "sdpa",
        "model.use_remove_padding": True,
        "model.enable_gradient_checkpointing": False,
        "engine.strategy": "fsdp2",
        "engine.use_torch_compile": False,
        "engine.mixed_precision": {"param_dtype": "fp32"} if args.number_type else None,
        "optim.lr": 1e-5,
        "data.train_files": file,
        "data.train_batch_size": ROWS_PER_STEP,
        "data.micro_batch_size_per_gpu": ROWS_PER_MICRO_BATCH,
        "data.use_dynamic_bsz": False,
        "trainer.logger": ["console"],
        "trainer.total_epochs": 1,
        "trainer.device": job.trainer.device,
        "trainer.default_local_dir": str(folder / "verl"),
    }.items():
        OmegaConf.update(config, key, value, force_add=True)
    trainer, clock = SFTTrainer(config), []
    with (
        mock.patch.object(Tracking, "log", lambda *_, **__: clock.append(time.perf_counter())),
        mock.patch.object(trainer.ckpt_handler, "save_checkpoint"),
    ):
        trainer.fit()
    return clock


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder or a name on the Hub; by default the tiny model, the worst case")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=2)
    args = parser.parse_args()
    args.number_type = number_type.fastest()
    os.environ.setdefault("RAY_LOG_TO_DRIVER", "0")
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"Count on from {start}."},
                {"role": "assistant", "content": " ".join(map(str, range(start, start + 10)))},
            ]
        }
        for start in range(100, 100 + args.steps * ROWS_PER_STEP)
    ]
    seconds = {verls: [], ours: []}
    with tempfile.TemporaryDirectory() as folder, cpu_cluster(gpus=1) as cluster:
        for turn in range(args.rounds):
            # Alternate who goes first, so that a machine that drifts favours neither.
            for train in list(seconds)[:: -1 if turn % 2 else 1]:
                clock = train(Path(folder), rows, args)
                seconds[train] += [end - start for start, end in pairwise(clock[WARM_UP_STEPS:])]
                cluster.reset()
    stock, own = (statistics.median(each) for each in seconds.values())
    print(
        f"verl {verl_compat.detect().version}, {args.model or 'tiny model'}, medians of {len(seconds[ours])} steps: "
        f"verl's trainer {stock * 1e3:.0f} ms, sft {own * 1e3:.0f} ms, {own / stock:.2f} times"
    )


if __name__ == "__main__":
    main()
