import asyncio

import pytest

from verl_compat import WeightSyncError
from verl_compat.weight_sync.relay import WINDOW, Relay


def test_the_sender_waits_for_the_slowest_reader():
    async def scenario():
        relay = Relay()
        await relay.open("t", readers=2)
        for bucket in range(WINDOW - 1):
            await relay.put("t", [bucket])
        blocked = asyncio.ensure_future(relay.put("t", ["last"]))
        await relay.get("t", 0)
        await asyncio.sleep(0.01)
        assert not blocked.done()
        assert await relay.get("t", 1) == [0]
        await asyncio.wait_for(blocked, 5)

    asyncio.run(scenario())


def connect(sender, readers):
    engines = [sender, *readers]
    sending, reading = type(sender).build_topology(1, len(readers), [engine.prepare() for engine in engines])
    sender.init_process_group(**{key: values[0] for key, values in sending.items()})
    for rank, reader in enumerate(readers):
        reader.init_process_group(**{key: values[rank] for key, values in reading.items()})


async def read(engine):
    return [weight async for weight in engine.receive_weights()]


@pytest.mark.cluster
@pytest.mark.sampled("0.7.0")
def test_weights_arrive_exactly_and_a_failed_sync_leaves_nothing(cpu_cluster):
    import torch

    from verl_compat.weight_sync.object_store import ObjectStoreEngine

    generator = torch.Generator().manual_seed(0)
    square = torch.randn(33, 17, generator=generator)
    weights = {
        "odd": square[0, :3].bfloat16(),
        "transposed": square.T,
        "tied": square.T,
        "empty": torch.empty(0, 4),
        "scalar": torch.tensor(7),
        "flags": square > 0,
        "fp8": square.to(torch.float8_e4m3fn),
        "parameter": torch.nn.Parameter(square),
    }

    def stream():
        yield from weights.items()
        reused = torch.zeros(2)
        for value in (1, 2):
            yield f"reused{value}", reused.fill_(value)

    sender = ObjectStoreEngine(bucket_size=1000, is_master=True, timeout=0.5)
    readers = [ObjectStoreEngine(bucket_size=1000) for _ in range(2)]
    connect(sender, readers)
    with pytest.raises(WeightSyncError, match=r"waited 0.5 s for the rollout"):
        asyncio.run(sender.send_weights([("stale", square)] * 5))

    async def sync():
        return await asyncio.gather(sender.send_weights(stream()), *map(read, readers))

    sender.timeout = 60
    connect(sender, readers)
    _, *received = asyncio.run(sync())

    expected = {**weights, "reused1": torch.ones(2), "reused2": torch.full([2], 2.0)}
    for pairs in received:
        assert [name for name, _ in pairs] == list(expected)
        for name, tensor in pairs:
            assert tensor.dtype == expected[name].dtype
            assert torch.equal(tensor.float(), expected[name].float())
