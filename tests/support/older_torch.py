"""Writes the checkpoints in tests/data/older_torch.tar.xz, and has what their tests share.

verl 0.6.1's own checkpoint manager wrote them, on two CPU ranks, under conda-forge's builds of torch. For each version:

    micromamba create -p ENV -c conda-forge python=3.11 "pytorch=2.8.*=cpu*"
    PYTHONPATH=ENV/lib/python3.11/site-packages:VERL_061_SITE_PACKAGES:. ENV/bin/python tests/support/older_torch.py OUT

and then `tar -cJf tests/data/older_torch.tar.xz -C OUT .`. `state.json` has what each rank held.
"""

import hashlib
import json
import os
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from unittest import mock

RANKS = 2
#: The strategy, and the shape of the mesh.
KINDS = {"fsdp": ("fsdp", (2,)), "fsdp2": ("fsdp2", (2,)), "hybrid": ("fsdp2", (1, 2))}


def unpack(folder):
    with tarfile.open(Path(__file__).parents[1] / "data/older_torch.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def small_model():
    import torch
    from transformers import Qwen2Config, Qwen2ForCausalLM

    sizes = {"hidden_size": 4, "intermediate_size": 3, "num_attention_heads": 1, "num_key_value_heads": 1}
    torch.manual_seed(0)
    model = Qwen2ForCausalLM(Qwen2Config(vocab_size=264, num_hidden_layers=1, tie_word_embeddings=True, **sizes))
    # Few distinct values, so that the archive is small.
    for weight in model.parameters():
        weight.data = (weight.data * 64).round() / 64
    return model


def manager_for(kind):
    """verl's checkpoint manager, for a new model that is sharded as verl's workers do it."""
    import torch
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import FullyShardedDataParallel
    from verl.utils import fsdp_utils
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    strategy, shape = KINDS[kind]
    mesh, model = init_device_mesh("cpu", shape, mesh_dim_names=("ddp", "fsdp")[-len(shape) :]), small_model()
    if strategy == "fsdp":
        policy = fsdp_utils.get_fsdp_wrap_policy(model)
        model = FullyShardedDataParallel(
            model, auto_wrap_policy=policy, device_mesh=mesh, device_id=torch.device("cpu")
        )
    else:
        fsdp_utils.apply_fsdp2(model, {"mesh": mesh}, {})
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    return FSDPCheckpointManager(model, optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1))


def update(manager):
    """With made-up gradients: torch 2.7 cannot average real ones on the CPU."""
    for weight in manager.model.parameters():
        weight.grad = weight.detach() * 3 + 0.5
    manager.optimizer.step()
    manager.optimizer.zero_grad()
    manager.lr_scheduler.step()


def state_of(manager):
    """What this rank holds."""
    from torch.distributed.tensor import DTensor, Shard

    (group,) = manager.optimizer.param_groups
    moments = [manager.optimizer.state.get(weight, {}) for weight in group["params"]]

    def local(tensor):
        if not isinstance(tensor, DTensor):
            return tensor
        # The legacy workers split a weight by its columns if the ranks do not divide its rows.
        return tensor.redistribute(placements=[Shard(0) if p.is_shard() else p for p in tensor.placements]).to_local()

    def digest(tensors):
        return hashlib.sha256(b"".join(local(each.detach()).numpy().tobytes() for each in tensors)).hexdigest()[:16]

    return {
        "weights": digest(group["params"]),
        "moments": digest(state[key] for state in moments if state for key in ("exp_avg", "exp_avg_sq")),
        "updates": [int(moments[0].get("step", 0)), manager.lr_scheduler.last_epoch],
    }


def state_in(process):
    (worker,) = process.worker_dict.values()
    held = worker if hasattr(worker, "checkpoint_manager") else worker.actor.engine
    return state_of(held.checkpoint_manager)


def on_ranks(work, *given):
    """Runs `work` in two forks that form a process group."""
    import torch.multiprocessing

    from verl_compat.testing.backend import patches
    from verl_compat.testing.cluster import ENVIRONMENT

    def rank_main(rank, store):
        torch.set_num_threads(1)
        torch.distributed.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=RANKS)
        work(*given)
        torch.distributed.barrier()

    with (
        patches.applied(training=False),
        tempfile.TemporaryDirectory() as store,
        mock.patch.dict(os.environ, ENVIRONMENT),
    ):
        import verl.utils.checkpoint.fsdp_checkpoint_manager  # noqa: F401

        torch.multiprocessing.start_processes(rank_main, (store,), RANKS, start_method="fork")


def write(folder):
    import torch

    for kind in KINDS:
        step = folder / ".".join(torch.__version__.split(".")[:2]) / kind / "global_step_2"
        manager, states = manager_for(kind), [None] * RANKS
        update(manager)
        update(manager)
        manager.save_checkpoint(str(step / "actor"), global_step=2)
        torch.distributed.all_gather_object(states, state_of(manager))
        if torch.distributed.get_rank() == 0:
            shutil.rmtree(step / "actor/huggingface")
            step.with_name("state.json").write_text(json.dumps(states))


if __name__ == "__main__":
    on_ranks(write, Path(sys.argv[1]))
