import sys

import ray

import verl_compat
from verl_compat.config import build

verl_compat.run(build(None, sys.argv[1:]).config)
ray.shutdown()
