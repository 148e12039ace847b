import subprocess
import sys

import pytest

from verl_compat import ConfigError, aliases

pytestmark = [pytest.mark.cluster, pytest.mark.sampled("0.6.0", "0.9.1")]

DRIVER = """
import ray, verl_compat.aliases
verl_compat.aliases.install()
ray.init(runtime_env={"env_vars": {"MINE": "kept"}})

@ray.remote
def old_imports():
    import os
    from recipe.fully_async_policy.fully_async_main import create_role_worker_mapping
    from verl.utils.reward_score.math import remove_boxed
    return os.environ["MINE"], remove_boxed.__module__

print(*ray.get(old_imports.remote()))
"""


def test_aliases_reach_the_workers_of_a_cluster_that_was_started_without_them(cpu_cluster):
    output = subprocess.check_output([sys.executable, "-c", DRIVER], text=True)
    assert "kept verl.utils.reward_score.math_reward" in output


def test_installing_after_ray_init_is_refused(cpu_cluster):
    with pytest.raises(ConfigError, match=r"before ray\.init"):
        aliases.install()
