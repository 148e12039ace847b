import sys
from pathlib import Path

import ray

from verl_compat import Rollout, Workers
from verl_compat.config import build
from verl_compat.testing import tiny_prompts

config = build(None, sys.argv[1:]).config
with Workers.create(config) as workers, Rollout.create(config, workers) as rollout:
    for step in (1, 2):
        workers.save(Path(config.trainer.default_local_dir, "global_step_1"), step)
        rollout.generate_sequences(tiny_prompts(config, 4 * step))
        rollout.sleep()
ray.shutdown()
