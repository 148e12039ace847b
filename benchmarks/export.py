"""The time and peak memory of `verl-compat export` beside verl's merger, each as a whole process.

The checkpoint has random weights in the shapes of Qwen2.5-0.5B, in float32, as FSDP2 saves them on two ranks.
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RANKS, ROUNDS = 2, 3
SIZES = {
    "vocab_size": 151936,
    "hidden_size": 896,
    "intermediate_size": 4864,
    "num_hidden_layers": 24,
    "num_attention_heads": 14,
    "num_key_value_heads": 2,
}


def save_rank(actor, rank):
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from transformers import Qwen2Config, Qwen2ForCausalLM

    from verl_compat.testing.model import write_model

    torch.distributed.init_process_group("gloo", f"file://{actor.parent}/store", rank=rank, world_size=RANKS)
    config = Qwen2Config(tie_word_embeddings=True, architectures=["Qwen2ForCausalLM"], **SIZES)
    with torch.device("meta"):
        model = Qwen2ForCausalLM(config)
    fully_shard(model, mesh=init_device_mesh("cpu", (RANKS,), mesh_dim_names=("fsdp",)))
    for weight in model.to_empty(device="cpu").parameters():
        weight.detach().to_local().uniform_(-0.05, 0.05)
    model.lm_head.weight = model.model.embed_tokens.weight
    torch.save(model.state_dict(), actor / f"model_world_size_{RANKS}_rank_{rank}.pt")
    if rank == 0:
        # For its tokenizer.
        write_model(actor / "huggingface")
        (actor / "huggingface/model.safetensors").unlink()
        config.save_pretrained(actor / "huggingface")
        (actor / "fsdp_config.json").write_text(json.dumps({"FSDP_version": 2, "world_size": RANKS}))


def measure(arguments, out):
    """Seconds, CPU seconds, the peak of resident memory, and the size of the model that was written."""
    start = time.perf_counter()
    with tempfile.TemporaryFile("w+") as log:
        process = subprocess.Popen([sys.executable, "-m", *arguments, out], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            raise SystemExit(log.read())
    seconds, size = time.perf_counter() - start, sum(file.stat().st_size for file in out.glob("*.safetensors"))
    shutil.rmtree(out)
    return seconds, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, size


def main(folder):
    (actor := folder / "global_step_1/actor").mkdir(parents=True)
    ranks = [subprocess.Popen([sys.executable, __file__, actor, str(rank)]) for rank in range(RANKS)]
    if {rank.wait() for rank in ranks} != {0}:
        raise SystemExit("The checkpoint was not saved.")
    commands = {
        "verl's merger": ["verl.model_merger", "merge", "--backend", "fsdp", "--local_dir", actor, "--target_dir"],
        "export --dtype bfloat16": ["verl_compat", "export", "--dtype", "bfloat16", actor.parent],
        "export": ["verl_compat", "export", actor.parent],
    }
    rounds = [[measure(command, folder / "out") for command in commands.values()] for _ in range(ROUNDS)]
    for name, results in zip(commands, zip(*rounds, strict=True), strict=True):
        times, cpu, peaks, sizes = zip(*results, strict=True)
        print(
            f"{name}: {statistics.median(times):.1f} s ({min(times):.1f} to {max(times):.1f}), "
            f"CPU {statistics.median(cpu):.1f} s, "
            f"peak {max(peaks) / 1e9:.2f} GB, {max(peaks) / sizes[0]:.2f} times the {sizes[0] / 1e9:.2f} GB written"
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        save_rank(Path(sys.argv[1]), int(sys.argv[2]))
    else:
        with tempfile.TemporaryDirectory() as temporary:
            main(Path(temporary))
