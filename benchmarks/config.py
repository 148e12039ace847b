"""Whole-process time of `verl-compat config`, beside `import verl`, and its growth with the number of keys.

Run it where verl is installed: python benchmarks/config.py
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import verl_compat
from verl_compat.catalog import config_keys
from verl_compat.config.tree import nest
from verl_compat.config.yaml_file import dump_yaml


def measure(name: str, arguments: list[str], runs: int) -> tuple[float, float]:
    """The median wall and CPU seconds."""
    samples = []
    for _ in range(runs):
        started, before = time.perf_counter(), os.times()
        result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True)
        after = os.times()
        if result.returncode > 1 or "Traceback" in result.stderr:
            sys.exit(result.stderr)
        samples.append((time.perf_counter() - started, sum(after[2:4]) - sum(before[2:4])))
    wall, cpu = map(statistics.median, zip(*samples, strict=True))
    print(f"{name:<44}{wall:6.2f} s wall {cpu:6.2f} s CPU")
    return wall, cpu


def translate_file(name: str, keys: dict[str, object], source: str, target: str, runs: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.yaml")
        path.write_text(dump_yaml(nest(keys)), "utf-8")
        command = ["-m", "verl_compat", "config", str(path), "--from", source, "--to", target]
        return measure(f"{name}, {source} to {target} ({len(keys):,} keys)", command, runs)


def main() -> None:
    importing = measure(f"import verl ({verl_compat.detect().version})", ["-c", "import verl"], runs=3)
    for source, target in (("0.6.1", "0.9.1"), ("0.9.1", "0.6.0")):
        wall, cpu = translate_file("full config", dict(config_keys.defaults(source, "fsdp")), source, target, runs=5)
        print(f"  as a share of importing verl: {wall / importing[0]:.3f} wall, {cpu / importing[1]:.3f} CPU")
    for count in (5_000, 20_000, 80_000):
        # Half of them move, and half are the project's own.
        sections = ("custom_reward_function.reward_kwargs", "mine")
        keys: dict[str, object] = {f"{sections[n % 2]}.group{n // 100}.key{n}": n for n in range(count)}
        translate_file("growth", keys, "0.6.1", "0.9.1", runs=1)


if __name__ == "__main__":
    main()
