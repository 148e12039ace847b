"""Wall time and peak memory of three steps of verl's own trainer on the CPU backend, from a cold start."""

import argparse
import tempfile
import time

import cluster_memory

import verl_compat
from verl_compat.testing import cpu_cluster, tiny_job


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollout", choices=["cpu", "vllm"], default="cpu")
    parser.add_argument("--no-fork", dest="fork", action="store_false")
    args = parser.parse_args()

    start = time.perf_counter()
    with cluster_memory.sampled(2) as samples, cpu_cluster(fork=args.fork), tempfile.TemporaryDirectory() as folder:
        from verl.trainer import main_ppo

        started = time.perf_counter()
        main_ppo.main(tiny_job(folder, rollout=args.rollout))
    print(
        f"verl {verl_compat.detect().version}, {args.rollout}, fork={args.fork}: {time.perf_counter() - start:.0f} s, "
        f"of which {started - start:.0f} s to start the cluster; peak {max(samples):.1f} GiB"
    )


if __name__ == "__main__":
    main()
