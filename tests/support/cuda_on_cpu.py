"""For VERL_USE_EXTERNAL_MODULES in a Trinity job, whose own code names CUDA and NCCL. Here those mean CPU and gloo."""

import os
import pickle
from contextlib import ExitStack
from datetime import timedelta
from unittest import mock

import torch
from vllm.distributed.weight_transfer.nccl_engine import NCCLWeightTransferEngine

from verl_compat.testing.backend.device import cuda_on_cpu


class Communicator:
    """As with NCCL, a broadcast needs every rank, and a buffer of the same size on each."""

    def __init__(self, master_address, master_port, rank, world_size, device):
        path = os.path.join(os.environ["VERL_COMPAT_CLUSTER"], f"weights-{master_port}")
        self.rank, self.group = rank, self
        self.store = torch.distributed.FileStore(path, world_size)
        self.gloo = torch.distributed.ProcessGroupGloo(self.store, rank, world_size, timedelta(seconds=120))

    def broadcast(self, tensor, src, stream=None):
        self.gloo.broadcast(tensor, src).wait()

    def broadcast_obj(self, value, src):
        data = torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
        self.broadcast(size := torch.tensor([len(data)]), src)
        self.broadcast(data := data if self.rank == src else torch.empty(int(size), dtype=torch.uint8), src)
        return pickle.loads(data.numpy().tobytes())

    def destroy(self):
        del self.gloo


class Stream:
    def synchronize(self):
        pass


FOR_GOOD = ExitStack()
for change in (
    cuda_on_cpu(),
    mock.patch.multiple(torch.cuda, Stream=Stream, get_device_capability=lambda device=None: (8, 0)),
    mock.patch.multiple(torch.accelerator, current_device_index=lambda: 0, synchronize=lambda device=None: None),
    mock.patch.object(NCCLWeightTransferEngine, "_stateless_init_process_group", Communicator),
):
    FOR_GOOD.enter_context(change)
