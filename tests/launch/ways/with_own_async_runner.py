"""Has a task runner of its own around verl's fully async trainer and rollouter."""

import sys

import ray
from verl.experimental.fully_async_policy.fully_async_main import FullyAsyncTaskRunner
from verl.trainer.main_ppo import run_ppo

from verl_compat.config import build
from verl_compat.job_config.modes import for_mode


class Runner(FullyAsyncTaskRunner.__ray_actor_class__):
    pass


run_ppo(for_mode(build(None, sys.argv[1:]).config, "fully_async"), ray.remote(Runner))
