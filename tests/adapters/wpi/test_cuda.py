"""GPU memory through the embedded driver. Needs a GPU, torch, grpcio and cuda-bindings, and no verl."""

import gc
import os

import pytest

from verl_compat.errors import WeightSyncError

pytestmark = pytest.mark.skipif(not os.path.exists("/dev/nvidiactl"), reason="needs an NVIDIA GPU")

MIB = 1 << 20


@pytest.fixture
def cuda_memory(torch):
    pytest.importorskip("cuda.bindings")
    if not torch.cuda.is_available():
        pytest.skip("needs a torch with CUDA")
    from verl_compat_adapters.wpi import cuda_memory

    return cuda_memory


@pytest.fixture
def gpu_nodes(machine, cuda_memory):
    machine.start_process(0, memory="cuda")
    machine.start_process(1, memory="cuda")
    return machine


def test_two_mappings_share_memory_that_outlives_its_descriptor(torch, cuda_memory):
    descriptor = cuda_memory.allocate(0, 2 * MIB)
    first, second = (torch.as_tensor(cuda_memory.CudaMapping(descriptor, 2 * MIB, 0), device="cuda:0") for _ in "12")
    os.close(descriptor)
    gc.collect()
    first.fill_(7)
    assert second.sum().item() == 7 * 2 * MIB


def test_mapping_more_than_there_is_fails(cuda_memory):
    with open(cuda_memory.allocate(0, 2 * MIB), "rb") as file, pytest.raises(WeightSyncError, match="cuMemMap"):
        cuda_memory.CudaMapping(file.fileno(), 64 * MIB, 0)


@pytest.mark.parametrize("zero_copy", [False, True])
@pytest.mark.parametrize("source", ["cuda", "cpu"])
def test_weights_arrive_on_the_gpu(gpu_nodes, model, source, zero_copy):
    job = gpu_nodes.job(0, 1, zero_copy=zero_copy)
    for step in range(3):
        weights = [(name, tensor.to(source)) for name, tensor in model(step)]
        for received in job.attempt(weights)[1:]:
            job.assert_same(received, weights)
            assert all(tensor.is_cuda for _, tensor in received)


def test_a_view_is_kept_until_its_consumers_kernels_have_run(gpu_nodes, torch, model):
    job = gpu_nodes.job(0, zero_copy=True)

    async def keep_the_gpu_busy(count):
        torch.cuda._sleep(20_000_000)

    job.sync(model(0), keep_the_gpu_busy)


def test_gpu_memory_stays_flat_over_syncs(gpu_nodes, torch, model):
    job, weights = gpu_nodes.job(0, 1, bucket_size=256 * MIB), model(0, [1000])
    job.sync(weights)
    free, descriptors = torch.cuda.mem_get_info()[0], len(os.listdir("/proc/self/fd"))
    for _ in range(50):
        job.sync(weights)
    assert torch.cuda.mem_get_info()[0] > free - 128 * MIB
    assert len(os.listdir("/proc/self/fd")) < descriptors + 10


def test_a_reader_on_another_gpu(gpu_nodes, torch, model):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    job = gpu_nodes.job(0)
    prepare = job.readers[0].prepare

    def prepare_on_gpu_1():
        with torch.cuda.device(1):
            return prepare()

    job.readers[0].prepare = prepare_on_gpu_1
    _, received = job.attempt(model(0))
    job.assert_same(received, model(0))
    assert {tensor.device.index for _, tensor in received} == {1}
