"""`main_ppo.TaskRunner` of 0.6.0, which is an actor class."""

import ray

from verl_compat.legacy_api import entry

TaskRunner = ray.remote(num_cpus=1)(entry.TaskRunner)
