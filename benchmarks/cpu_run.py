"""Wall time and peak memory of three steps of verl's own trainer on the CPU backend, from a cold start.

python benchmarks/cpu_run.py [--no-fork]
"""

import sys
import tempfile
import threading
import time
from contextlib import suppress

import psutil

import verl_compat
from verl_compat.testing import cpu_cluster, tiny_job


def memory():
    """Proportional set size, so that the pages which forks share are counted once."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


def main(fork):
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(2):
            samples.append(memory())

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    with cpu_cluster(fork=fork), tempfile.TemporaryDirectory() as folder:
        from verl.trainer import main_ppo

        started = time.perf_counter()
        main_ppo.main(tiny_job(folder))
        done.set()
    print(
        f"verl {verl_compat.detect().version}, fork={fork}: {time.perf_counter() - start:.0f} s, "
        f"of which {started - start:.0f} s to start the cluster; peak {max(samples) / 2**30:.1f} GiB"
    )


if __name__ == "__main__":
    main(fork="--no-fork" not in sys.argv)
