"""Peak memory of this process and of all that it started."""

import threading
from contextlib import contextmanager, suppress

import psutil


def memory():
    """Proportional set size, so that the pages which forks share are counted once."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total


@contextmanager
def sampled(seconds):
    """Yields a list that gains a sample, in GiB, at that interval."""
    samples, done = [], threading.Event()

    def watch():
        while not done.wait(seconds):
            samples.append(memory() / 2**30)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()
