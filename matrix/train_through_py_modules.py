"""Trains on Ray workers that get verl_compat only through py_modules. Give it the path of our wheel."""

import subprocess
import sys
import zipfile
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

JOB = """
import sys
packages, folder = sys.argv[1:]
sys.path.insert(0, packages)

import ray, verl_compat
from verl_compat.testing import tiny_job

class Witness(verl_compat.Trainer):
    def on_train_begin(self):
        from verl_compat.trainer.base import find_trainer
        assert "py_modules" in verl_compat.__file__, verl_compat.__file__
        assert find_trainer("timeslice")  # with no package metadata

ray.init(runtime_env={"py_modules": [f"{packages}/verl_compat", f"{packages}/verl_compat_adapters"]})
metrics = verl_compat.run(tiny_job(folder, "trainer.total_training_steps=2"), Witness)
assert metrics["actor/grad_norm"] > 0
print("Trained through py_modules.")
"""

if __name__ == "__main__":
    if find_spec("verl_compat"):
        sys.exit("verl_compat is installed here, so this would prove nothing.")
    with TemporaryDirectory() as scratch, zipfile.ZipFile(sys.argv[1]) as wheel:
        packages = Path(scratch, "for_the_cluster")
        wheel.extractall(packages)
        sys.path.insert(0, str(packages))
        from verl_compat.testing import cpu_cluster

        with cpu_cluster(fork=False):
            # The cluster hands its own search path to its workers, so the packages must leave it.
            moved = packages.rename(Path(scratch, "for_the_job"))
            # The cluster starts each worker through this script.
            wheel.extract("verl_compat/testing/launcher.py", packages)
            subprocess.run([sys.executable, "-c", JOB, moved, scratch], cwd=scratch, check=True, timeout=600)
