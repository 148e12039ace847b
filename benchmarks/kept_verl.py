"""A release under `run --keep`, beside the same release on its own vLLM and transformers.

Run it where verl 0.9 and vLLM are installed, and name the Python of the older environment. Both sides train on the
same fixed responses, with real vLLM, and start their workers as in production. The tiny model gives the start-up
time. A published one gives the step time, and the memory that its weights add.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cluster_memory
import number_type


def train(folder, model, steps):
    """In either environment."""
    from verl_compat import Trainer
    from verl_compat.testing import cpu_cluster, record_run, tiny_job

    class Timed(Trainer):
        def on_step_end(self, step, metrics):
            (folder / f"ended{step}").write_text(str(time.time()))

    settings = "+verl_compat.like=installed", "actor_rollout_ref.actor.optim.lr=1e-5", "data.max_response_length=24"
    settings += "actor_rollout_ref.rollout.n=2", f"trainer.total_training_steps={steps}", *number_type.fastest()
    config = tiny_job(folder, *settings, rollout="vllm", model=model or None)
    with cpu_cluster(fork=False):
        began = time.time()
        with cluster_memory.sampled(3) as samples:
            logged = record_run(config, folder / "record", Timed)
    figures = {
        "start": float((folder / "ended1").read_text()) - logged[0]["timing_s/step"] - began,
        # The last step saves.
        "step": statistics.median(step["timing_s/step"] - step["timing_s/gen"] for step in logged[1:-1] or logged),
        "memory": max(samples),
        "norm": logged[0]["actor/grad_norm"],
    }
    (folder / "figures").write_text(json.dumps(figures))


def measure(command, model, steps):
    with tempfile.TemporaryDirectory() as folder:
        result = subprocess.run(
            [*command, __file__, "train", folder, model, str(steps)], capture_output=True, text=True
        )
        if result.returncode:
            sys.exit(result.stderr)
        return json.loads(Path(folder, "figures").read_text())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("python", help="of an environment with the older verl, its vLLM and this project")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()
    where = [args.python, "-c", "import verl_compat; print(verl_compat.detect().release)"]
    release = subprocess.check_output(where, text=True).strip()
    sides = {
        f"verl {release} on its own stack": [args.python],
        "kept": [sys.executable, "-m", "verl_compat", "run", "--keep", release],
    }
    print("| | Start-up, s | Step outside generation, s | Peak GiB, tiny | GiB that the model adds | Gradient norm |")
    print("|---|---|---|---|---|---|")
    for name, command in sides.items():
        # In this order the caches are warm for the start-up time.
        real, tiny = measure(command, args.model, args.steps), measure(command, "", 1)
        memory = f"{tiny['memory']:.2f} | {real['memory'] - tiny['memory']:.2f}"
        print(f"| {name} | {tiny['start']:.0f} | {real['step']:.2f} | {memory} | {real['norm']:.8g} |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(Path(sys.argv[2]), sys.argv[3], int(sys.argv[4]))
    else:
        main()
