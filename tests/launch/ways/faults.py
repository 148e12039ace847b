"""The reward of each way to start, and a module for its workers. Files in the job's folder tell them what to do."""

import os
import time
from pathlib import Path

from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager


def score(solution_str, extra_info, folder, **_):
    Path(folder, "scoring").touch()
    while Path(folder, "wait").exists():
        time.sleep(0.05)
    if Path(folder, "nan").exists() and extra_info["index"] == 2:
        return float("nan")
    print(f"SCORED {extra_info['split']} {extra_info['index']}", flush=True)
    return len(set(solution_str)) / 8


def save_and_die(manager, local_path, hdfs_path=None, global_step=0, *args, **options):
    save(manager, local_path, hdfs_path, global_step, *args, **options)
    if global_step == 2 and any((folder / "die").exists() for folder in Path(local_path).parents):
        os._exit(1)


if FSDPCheckpointManager.save_checkpoint.__name__ != "save_and_die":
    save, FSDPCheckpointManager.save_checkpoint = FSDPCheckpointManager.save_checkpoint, save_and_die
