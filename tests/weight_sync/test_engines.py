"""The default way for the weights to reach a rollout on other GPUs. No test here moves any over NCCL."""

import sys
import warnings
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from omegaconf import OmegaConf

import verl_compat
from verl_compat import ConfigError
from verl_compat.installed import traits
from verl_compat.weight_sync import engines

ENGINE = "actor_rollout_ref.rollout.checkpoint_engine"


@pytest.mark.parametrize(
    ("release", "nodes", "backend", "advice"),
    [
        ("0.8.0", ["nccl", "nccl"], "nccl", None),
        ("0.8.0", ["nccl", "object_store"], "object_store", "install cupy"),
        ("0.6.1", ["object_store"], "object_store", "move to verl 0.7.1"),
        ("0.9.1", [None], "object_store", None),
    ],
)
def test_nccl_is_chosen_if_every_node_has_it(catalogued_job, monkeypatch, release, nodes, backend, advice):
    config = catalogued_job(release)
    OmegaConf.update(config, key := f"{engines.engine_key()}.backend", engines.DEFAULT_BACKEND)
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(get=list))
    monkeypatch.setattr(engines.placement, "start_beside_free_gpus", lambda *_, **__: nodes)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        engines.choose_for_nodes(config, yields_gpus=False)
    assert OmegaConf.select(config, key) == backend
    assert [advice in str(warning.message) for warning in caught] == [True] * bool(advice)


@pytest.mark.verl
def test_a_node_has_nccl_if_it_has_a_gpu_and_verl_could_load_the_engine(monkeypatch):
    monkeypatch.setattr("verl.utils.device.get_device_name", lambda: "cpu")
    assert engines._best_backend() is None
    monkeypatch.setattr("verl.utils.device.get_device_name", lambda: "cuda")
    if traits.ENGINE_REGISTRY:
        from verl.checkpoint_engine import CheckpointEngineRegistry

        monkeypatch.setitem(CheckpointEngineRegistry._registry, "nccl", object)
        assert engines._best_backend() == "nccl"
        monkeypatch.delitem(CheckpointEngineRegistry._registry, "nccl")
    assert engines._best_backend() == "object_store"


@pytest.mark.cluster
@pytest.mark.full
def test_run_asks_the_nodes_and_ends_the_actor_that_nccl_leaves(cpu_cluster, tiny_job, monkeypatch):
    class Tells(verl_compat.Trainer):
        def __init__(self):
            import ray
            from ray.util.collective.util import NCCLUniqueIDStore

            # As Ray's NCCL group does, which fails if an earlier job has left the name taken.
            ray.get(NCCLUniqueIDStore.options(name="store", lifetime="detached").remote("store").get_id.remote())
            engine = OmegaConf.select(self.config, engines.engine_key())
            raise ConfigError(f"{engine.backend} {OmegaConf.select(engine, 'engine_kwargs.nccl.rebuild_group')}")

    class Yields(Tells):
        def gpu_lock(self):
            return nullcontext()

    def backend(trainer, *overrides):
        with pytest.raises(ConfigError) as told:
            verl_compat.run(tiny_job(*overrides), trainer, "separate")
        return str(told.value)

    assert backend(Tells) == "object_store None"
    monkeypatch.setattr(engines, "_best_backend", lambda: "nccl")
    assert backend(Yields) == "nccl True"
    assert backend(Tells, f"{ENGINE}.backend=object_store") == "object_store None"
