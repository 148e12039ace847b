"""What some revisions of the real driver cannot serve is avoided or refused."""

import pytest

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.9.1")]  # for torch


@pytest.mark.parametrize("variant", ["early", "acking", "sharded", "fork", "silent", "unknown"])
def test_the_real_drivers_quirks(machine, model, variant):
    drivers = [machine.start(node, variant) for node in range(3)]
    job = machine.job(0, 1, 1, 2, zero_copy=True)
    if variant not in ("early", "acking"):
        job.readers += [machine.engine(1, gpu=1), machine.engine(1, gpu=2)]
    for step in range(2):
        job.sync(model(step, [400_000] * 3))
    job.sync(model(2, [1000]))
    job.sync(model(3, [1000]))
    assert variant != "acking" or drivers[2].acked


@pytest.mark.parametrize(
    ("variant", "settings", "sizes"),
    [
        ("sharded", {}, [3]),
        ("sharded", {"gpus_per_propagate": 2}, [2, 1]),
        ("sharded", {"gpus_per_propagate": 1}, [1, 1, 1]),
        ("fork", {}, [1, 1, 1]),
        ("fork", {"gpus_per_propagate": 2}, [1, 1, 1]),
        ("unknown", {"gpus_per_propagate": 2}, [1, 1, 1]),
    ],
)
def test_one_call_fills_as_many_gpus_as_the_driver_can(machine, model, caplog, variant, settings, sizes):
    source, _ = machine.start(0, variant), machine.start(1, variant)
    job = machine.job(**settings)
    job.readers = [machine.engine(1, gpu=gpu) for gpu in range(3)]
    job.sync(model(0, [10]))
    assert [len(targets) for targets in source.propagations] == sizes
    assert ("is lowered to 1" in caplog.text) == (settings.get("gpus_per_propagate", 0) > sizes[0])


@pytest.mark.parametrize(
    ("variant", "settings"), [(None, {}), ("sharded", {}), ("fork", {"same_node_transfers": True})]
)
def test_another_gpu_of_the_senders_node(machine, model, variant, settings):
    machine.start(0, variant)
    job = machine.job(**settings)
    job.readers = [machine.engine(0, gpu=gpu) for gpu in range(3)]
    job.sync(model(0, [400_000] * 3))


@pytest.mark.parametrize("variant", ["fork", "unknown"])
def test_a_driver_that_may_deadlock_on_its_own_node_is_refused(machine, model, variant):
    driver, job = machine.start(0, variant), machine.job()
    job.readers = [machine.engine(0, gpu=1)]
    assert all("same_node_transfers=true" in str(outcome) for outcome in job.attempt(model(0)))
    assert not driver.propagations


def test_a_driver_without_shards_is_refused_for_other_gpus(machine, model):
    machine.start(0, "early")
    job = machine.job()
    job.readers = [machine.engine(0, gpu=1)]
    assert all("has no shards" in str(outcome) for outcome in job.attempt(model(0)))


def test_unlike_drivers_are_refused(machine, model):
    machine.start(0, "sharded")
    machine.start(1, "early")
    assert all("the same driver on every node" in str(outcome) for outcome in machine.job(1).attempt(model(0)))
