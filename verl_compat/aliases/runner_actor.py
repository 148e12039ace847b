"""``verl.trainer.main_ppo_v0.TaskRunner``, which is an actor class, for the releases before it."""

import ray

from verl_compat.trainer.loops.task_runner import TaskRunner

TaskRunnerActor = ray.remote(TaskRunner)
