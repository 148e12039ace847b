"""Real verl trains through the engine, and Ray moves it and its messages between nodes."""

import dataclasses
import hashlib
import json
from pathlib import Path

import pytest

import verl_compat
import verl_compat_adapters
from verl_compat.errors import WeightSyncError

pytestmark = pytest.mark.cluster

ENGINE = "actor_rollout_ref.rollout.checkpoint_engine"


class NotesChecksums(verl_compat.Trainer):
    """Writes down what each inference server holds after each sync."""

    def on_update_weights_end(self, synced):
        import ray

        from verl_compat.testing.cluster import CpuCluster

        statuses = ray.get([server.status.remote() for server in CpuCluster("", Path()).servers()])
        with Path(self.config.trainer.default_local_dir).with_name("checksums").open("a") as notes:
            print(json.dumps([status["checksum"] for status in statuses if not status["hybrid"]]), file=notes)


def checksum_of_checkpoint(folder):
    """The trainer's side, from its own files, summed as the server does. The head is tied to the embedding."""
    import torch

    shards = [torch.load(path, weights_only=False) for path in sorted(folder.glob("actor/model_*.pt"))]
    digest = hashlib.sha256()
    for name in sorted(shards[0].keys() - {"lm_head.weight"}):
        whole = torch.cat([getattr(shard[name], "_local_tensor", shard[name]) for shard in shards])
        digest.update(whole.detach().bfloat16().float().numpy().tobytes())
    return digest.hexdigest()[:16]


def train(machine, tiny_job, mode, *overrides, replicas):
    driver = machine.start()
    config = tiny_job(
        "trainer.total_training_steps=2",
        "trainer.save_freq=1",
        f"{ENGINE}.backend=wpi",
        f"+{ENGINE}.engine_kwargs.wpi.socket_dir={machine.folder()}",
        f"rollout.n_gpus_per_node={replicas}",
        *overrides,
    )
    verl_compat.run(config, NotesChecksums, mode)

    folder = Path(config.trainer.default_local_dir)
    first, *later = map(json.loads, folder.with_name("checksums").read_text().splitlines())
    trained = [checksum_of_checkpoint(folder / f"global_step_{step}") for step in (1, 2)]
    assert later == [[checksum] * replicas for checksum in trained]
    assert len({*first, *trained}) == 3
    assert (driver.calls["stage"], driver.kept["threads"]) == (2 + 2 * replicas, 4)
    machine.wait_until(lambda: not driver.buffers)


@pytest.mark.sampled("0.7.1", "0.9.1")
def test_separate(cpu_cluster, machine, tiny_job):
    train(machine, tiny_job, "separate", replicas=1)


@pytest.mark.full
def test_separate_with_views(cpu_cluster, machine, tiny_job):
    train(machine, tiny_job, "separate", f"+{ENGINE}.engine_kwargs.wpi.zero_copy=true", replicas=1)


@pytest.mark.sampled("0.9.1")
def test_fully_async_with_the_upstream_plugins_recipe(cpu_cluster, machine, tiny_job):
    if not verl_compat.has("fully_async"):
        pytest.skip("this wheel has no fully async trainer")
    recipe = f"{ENGINE}.custom_backend_module=wpi_verl_plugin", "async_training.trigger_parameter_sync_step=1"
    train(machine, tiny_job, "fully_async", *recipe, replicas=1)


@pytest.mark.sampled("0.9.1")
def test_a_reader_on_another_ray_node_goes_through_the_relay(cpu_cluster, two_nodes, model):
    job = two_nodes.job(0, 1, timeout=60)
    prepare = job.readers[1].prepare
    job.readers[1].prepare = lambda: {"peer": dataclasses.replace(prepare()["peer"], ray_node="another")}

    def broken():
        yield from model(0)
        raise ZeroDivisionError

    assert job.connect().relay is not None
    job.sync(model(0))
    failure = job.attempt(broken())[2]
    assert isinstance(failure, WeightSyncError) and "ZeroDivisionError" in str(failure)
    job.sync(model(1))


@pytest.mark.full
@pytest.mark.parametrize("cpu_cluster", [{"nodes": [{"GPU": 2}, {"GPU": 2}]}], indirect=True)
def test_two_ranks_and_two_replicas_on_two_ray_nodes(cpu_cluster, machine, tiny_job):
    train(machine, tiny_job, "separate", "trainer.n_gpus_per_node=2", replicas=2)


@pytest.mark.full
@pytest.mark.parametrize("cpu_cluster", [{"gpus": 0, "fork": False}], indirect=True)
def test_the_engine_travels_in_py_modules(cpu_cluster):
    import ray

    def where():
        from verl_compat_adapters.wpi import WPICheckpointEngine, client

        WPICheckpointEngine(bucket_size=1 << 30, is_master=True).prepare()
        return client.__file__

    folders = [*verl_compat.__path__, *verl_compat_adapters.__path__]
    ray.shutdown()
    ray.init(address=cpu_cluster.address, runtime_env={"py_modules": folders})
    assert "py_modules_files" in ray.get(ray.remote(where).remote())
