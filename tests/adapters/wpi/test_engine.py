"""Exact weights, whatever the tensors, the topology and the driver."""

import asyncio
import logging

import pytest
from hypothesis import HealthCheck, given, settings, strategies as st

from verl_compat.errors import WeightSyncError

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.9.1")]  # for torch

MIB = 1 << 20
both_modes = pytest.mark.parametrize("zero_copy", [False, True], ids=["owned", "zero_copy"])


@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_arrives_bit_for_bit(two_nodes, torch):
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
    dtypes = sorted((dtype for dtype in dtypes if not str(dtype).startswith(("torch.qint", "torch.quint"))), key=str)
    assert {torch.bfloat16, torch.float8_e4m3fn, torch.complex128, torch.bool, torch.uint16} <= set(dtypes)
    # Random bytes hold NaNs with payloads. Three values each leave the next tensor's offset unaligned.
    noise = torch.randint(256, (3 * MIB,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    weights = [
        (f"{dtype} {size}", (noise % 2 if dtype == torch.bool else noise)[:size].view(dtype))
        for dtype in dtypes
        for size in (3 * dtype.itemsize, 3 * MIB)
    ]
    two_nodes.job(0, 1).sync(weights)


@both_modes
def test_awkward_tensors(two_nodes, torch, zero_copy):
    tied, wide = torch.rand(5, 3), torch.rand(1500, 1001)
    weights = {
        "empty first": torch.empty(0),
        "scalar": torch.tensor(1.5),
        "embedding": tied,
        "head": tied,
        "transposed": tied.T,
        "strided": wide[::7, 3::5],
        "expanded": torch.rand(1, 4).expand(6, 4),
        "offset": torch.rand(10, dtype=torch.bfloat16)[3:],
        "parameter": torch.nn.Parameter(torch.rand(4)),
        "large parameter": torch.nn.Parameter(wide),
        "conjugate": torch.rand(4, dtype=torch.complex64).conj(),
        "large conjugate": torch.rand(400_000, dtype=torch.complex64).conj(),
        "negated": torch.rand(4, dtype=torch.complex64).conj().imag,
        "negated and contiguous": torch._neg_view(torch.rand(4)),
        "channels last": torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        "larger than the buffer, transposed": wide.T,
        "transposed bytes": torch.arange(12, dtype=torch.int8).view(3, 4).T,
        'näme "with"\nanything': torch.empty(3, 0, 2, dtype=torch.int64),
    }
    two_nodes.job(0, 1, zero_copy=zero_copy).sync(list(weights.items()))


@both_modes
@pytest.mark.parametrize("node", [0, 1], ids=["shared", "propagated"])
def test_any_sizes(two_nodes, torch, node, zero_copy):
    job = two_nodes.job(node, zero_copy=zero_copy)
    noise = torch.randint(256, (7 * MIB,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    near_an_edge = st.builds(
        int.__add__,
        st.sampled_from([MIB, 2 * MIB, 4 * MIB]),
        st.sampled_from([-4096, -513, -512, -257, -256, -255, 0, 1]),
    )
    pieces = st.lists(st.tuples(st.integers(0, MIB), near_an_edge | st.integers(0, 5 * MIB)), max_size=8)

    @settings(max_examples=12, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
    @given(pieces)
    def check(spans):
        job.sync([(f"w{n}", noise[start : start + size]) for n, (start, size) in enumerate(spans)])

    check()


def test_batches_of_any_length_share_a_segment(two_nodes, torch, monkeypatch):
    """In one event loop the sender runs until it must wait, so it overwrites whatever it may."""
    from verl_compat_adapters.wpi import sender

    monkeypatch.setattr(sender, "choose_pace", lambda *_: sender.Pace(20_000, 6000, 3, 10 * 4096))
    job, generator = two_nodes.job(0, zero_copy=True), torch.Generator().manual_seed(0)
    sizes = (torch.rand(3000, generator=generator) ** 3 * 30_000).int().tolist()
    job.sync([(f"w{n}", torch.full([size], n % 251, dtype=torch.uint8)) for n, size in enumerate(sizes)])


@both_modes
def test_a_slow_reader_is_never_overwritten(two_nodes, model, zero_copy):
    job, weights = two_nodes.job(0, 0, 1, zero_copy=zero_copy, bucket_size=12 * MIB), model(0, [220_000] * 30)

    async def slow(engine):
        received = []
        async for name, tensor in engine.receive_weights():
            await asyncio.sleep(0.005)
            received.append((name, tensor.clone()))
        return received

    for readers in job.readers[:2], job.readers:
        job.readers = readers
        job.connect()
        _, *outcomes = job.run(job.trainers[0].send_weights(weights), job.collect(readers[0]), *map(slow, readers[1:]))
        for received in outcomes:
            job.assert_same(received, weights)


def test_many_tiny_tensors_do_not_fill_the_sockets(two_nodes, torch, monkeypatch):
    from verl_compat_adapters.wpi import sender

    monkeypatch.setattr(sender, "choose_pace", lambda *_: sender.Pace(MIB, MIB, 1, 8 * MIB))
    two_nodes.job(0, bucket_size=16 * MIB).sync([(f"w{n}", torch.tensor([n])) for n in range(1500)])


def test_reading_starts_before_packing_ends(two_nodes, model):
    job, events = two_nodes.job(0), []

    def weights():
        for weight in model(0):
            events.append("packed")
            yield weight

    async def note(count):
        events.append("read")

    job.connect()
    job.run(job.trainers[0].send_weights(weights()), job.collect(job.readers[0], note))
    assert events.count("read") == events.count("packed") == 16
    assert "packed" in events[events.index("read") :]


def test_a_generator_may_reuse_its_tensor_and_be_async(two_nodes, torch):
    job, scratch = two_nodes.job(0, 1), torch.empty(1000)

    async def weights():
        for n in range(5):
            yield f"w{n}", scratch.fill_(n)

    job.connect()
    _, *outcomes = job.run(job.trainers[0].send_weights(weights()), *map(job.collect, job.readers))
    for received in outcomes:
        job.assert_same(received, [(f"w{n}", torch.full([1000], float(n))) for n in range(5)])


def test_a_kept_view_of_an_owned_tensor_stays_right(two_nodes, model):
    job, weights = two_nodes.job(0), model(0, [400_000, 300_000] * 6)

    async def keep_some_tails(engine):
        return [(name, tensor[-9:]) async for name, tensor in engine.receive_weights() if name in ("w3", "w4", "w9")]

    job.connect()
    _, kept = job.run(job.trainers[0].send_weights(weights), keep_some_tails(job.readers[0]))
    job.assert_same(kept, [(weights[n][0], weights[n][1][-9:]) for n in (3, 4, 9)])


def test_only_views_have_a_base(two_nodes, model):
    """verl's SGLang adapter keeps tensors, and from 0.9 clones only those with a base."""
    job = two_nodes.job(0)
    job.readers.append(two_nodes.engine(zero_copy=True))

    async def bases(engine):
        return [tensor._base is not None async for _, tensor in engine.receive_weights()]

    job.connect()
    _, owned, views = job.run(job.trainers[0].send_weights(model(0, [5, 400_000, 2 * MIB])), *map(bases, job.readers))
    assert (owned, views) == ([False, False, False], [True, True, False])


def test_every_trainer_rank_drains_its_generator(two_nodes, model):
    job, weights = two_nodes.job(0, 0, 1, 1), model(0)
    job.trainers = [two_nodes.engine(1), job.trainers[0], two_nodes.engine(0)]
    generators = [iter(weights) for _ in job.trainers]
    job.connect()
    sends = [engine.send_weights(each) for engine, each in zip(job.trainers, generators, strict=True)]
    for received in job.run(*sends, *map(job.collect, job.readers))[3:]:
        job.assert_same(received, weights)
    assert [list(each) for each in generators] == [[], [], []]


def test_replicas_may_change_between_steps(two_nodes, model):
    job = two_nodes.job()
    here, there, new = two_nodes.engine(0), two_nodes.engine(1), two_nodes.engine(1)
    for step, job.readers in enumerate([[here], [here, there], [], [new, there], [there, here, new]]):
        job.sync(model(step))
    job.sync([])
    assert [driver.calls["stage"] for driver in two_nodes.drivers.values()] == [4, 4]


def test_two_jobs_with_the_same_settings_do_not_mix(two_nodes, model):
    jobs, calls = [two_nodes.job(0, 1), two_nodes.job(0, 1)], []
    for seed, job in enumerate(jobs):
        job.connect()
        calls += [job.trainers[0].send_weights(model(seed)), *map(job.collect, job.readers)]
    outcomes = jobs[0].run(*calls)
    for index in 1, 2, 4, 5:
        jobs[0].assert_same(outcomes[index], model(index // 3))


def test_each_call_needs_its_own_preparation(two_nodes, model):
    job = two_nodes.job(0)
    job.sync(model(0, [5]))
    for outcome in job.run(job.trainers[0].send_weights([]), job.collect(job.readers[0])):
        assert isinstance(outcome, WeightSyncError) and "needs its own prepare" in str(outcome)


def test_debug_shows_rpcs_descriptors_and_mappings(two_nodes, model, monkeypatch, caplog):
    two_nodes.job(0).sync(model(0, [5]))
    assert not caplog.records
    monkeypatch.setenv("VERL_LOGGING_LEVEL", "debug")
    try:
        two_nodes.job(1, buffer_id="policy", claim_id="run7").sync(model(0, [5]))
    finally:
        logging.getLogger("verl_compat_adapters.wpi").setLevel("WARN")
    for expected in "RPC NodeStageWeight", "RPC NodePropagate", "'claim_id': 'run7-", "descriptors [", "Mapped policy-":
        assert expected in caplog.text


def test_the_memory_of_owned_tensors_does_not_grow_with_the_model(torch, monkeypatch):
    from verl_compat_adapters.wpi import tensors

    made, new_block = [], tensors._new_block
    monkeypatch.setattr(tensors, "_new_block", lambda size: (made.append(size), new_block(size))[1])
    allocator, held = tensors.Allocator(reuse_up_to=128 * MIB), []

    def load_once():
        for size in 104, *[8, 2, 2, 8, 24, 24, 24] * 3:
            held[:] = [allocator.empty(tensors.Form.of(torch.uint8, (size * MIB,)), torch.device("cpu"))]

    load_once()
    first = list(made)
    for _ in range(9):
        load_once()
    assert made == first
