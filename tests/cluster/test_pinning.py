import json
from contextlib import nullcontext

import pytest
from omegaconf import OmegaConf

import verl_compat
from verl_compat import ConfigError
from verl_compat.cluster import pinning, placement
from verl_compat.cluster.placement import Pool
from verl_compat_adapters.timeslice.settings import REQUIRE_PINNING

POOLS = [Pool("trainer_pool", 1, 2), Pool("rollout_pool_0", 1, 1), Pool("rollout_pool_1", 1, 1)]
PINS = {"trainer_pool": {"a": 1}, "rollout_pool": {"b": 1}}
NODES = {"nodes": [{"GPU": 2}, {"GPU": 2, "trainer_node": 2}, {"GPU": 2, "rollout_node": 2}]}


@pytest.fixture(autouse=True)
def not_required(monkeypatch):
    monkeypatch.delenv(REQUIRE_PINNING, raising=False)


@pytest.mark.parametrize(
    "pins",
    [
        "trainer_node",
        ["a"],
        {"trainer_pool": None},
        {"trainer_pool": {}},
        {"trainer_pool": {"GPU": 1}},
        *({"trainer_pool": {"a": amount}} for amount in (0, -1, "1", True, float("nan"), float("inf"))),
    ],
)
def test_malformed_pins_name_the_key(pins):
    with pytest.raises(ConfigError, match=pinning.KEY):
        pinning.read_pins(OmegaConf.create({pinning.KEY: pins}))


def test_the_longest_prefix_wins():
    pins = {"rollout_pool_1": {"c": 1}, **PINS}

    assert [pinning.prefix_for(pool.name, pins) for pool in POOLS] == ["trainer_pool", "rollout_pool", "rollout_pool_1"]


def test_a_prefix_that_matches_nothing_lists_the_pools():
    with pytest.raises(ConfigError, match=r"train_pool matches no pool.*trainer_pool, rollout_pool_0"):
        pinning.check_names({"train_pool": {"a": 1}}, POOLS)


@pytest.mark.parametrize("value", ["1", "true", "YES "])
def test_required_pinning_covers_every_pool(monkeypatch, value):
    pinning.check_names({}, POOLS)
    monkeypatch.setenv(REQUIRE_PINNING, value)

    pinning.check_names(PINS, POOLS)
    with pytest.raises(ConfigError, match="nothing pins trainer_pool, rollout_pool_0, rollout_pool_1"):
        pinning.check_names({}, POOLS)
    with pytest.raises(ConfigError, match=r"Add \+ray_pg_extra_resources.rollout_pool\.<"):
        pinning.check_names({"trainer_pool": {"a": 1}}, POOLS)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([{"GPU": 4, "a": 2}], "'b', which no node has"),
        ([{"GPU": 2, "a": 1}, {"GPU": 2, "b": 2}], "trainer_pool needs 1 x 2 GPUs"),
        ([{"GPU": 1, "a": 2}, {"GPU": 1, "a": 2}, {"GPU": 2, "b": 2}], "trainer_pool needs 1 x 2 GPUs"),
        ([{"GPU": 2, "a": 2}, {"GPU": 2, "b": 1}], "rollout_pool needs 2 x 1 GPUs"),
        ([{"GPU": 4, "a": 2}, {"b": 2}], "rollout_pool needs 2 x 1 GPUs"),
    ],
)
def test_what_could_never_be_placed_is_refused(nodes, message):
    with pytest.raises(ConfigError, match=message):
        pinning.check_cluster(PINS, POOLS, nodes)


def test_fractions_that_just_fit_are_accepted():
    pool = [Pool("trainer_pool", 1, 3)]
    pinning.check_cluster({"trainer_pool": {"a": 0.1}}, pool, [{"GPU": 3, "a": 0.3}])

    with pytest.raises(ConfigError):
        pinning.check_cluster({"trainer_pool": {"a": 0.1}}, pool, [{"GPU": 3, "a": 0.29}])


@pytest.mark.cluster
@pytest.mark.parametrize("cpu_cluster", [NODES], indirect=True, ids=["three_nodes"])
@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("separate", marks=pytest.mark.sampled("0.6.1")),
        pytest.param("fully_async", marks=pytest.mark.full),
        pytest.param("colocated", marks=pytest.mark.full),
    ],
)
def test_actors_land_on_their_nodes(mode, cpu_cluster, tiny_job, tmp_path, monkeypatch):
    import ray

    if mode == "fully_async" and not verl_compat.has("fully_async"):
        pytest.skip("this wheel has no fully async trainer")

    class Locating(verl_compat.Trainer):
        def on_train_begin(self):
            replicas = [] if mode == "colocated" else self.native.checkpoint_manager.replicas
            groups = [self.native.actor_rollout_wg.workers, [w for replica in replicas for w in replica.workers]]
            node_id = lambda _: ray.get_runtime_context().get_node_id()  # noqa: E731
            found = [ray.get([worker.__ray_call__.remote(node_id) for worker in group]) for group in groups]
            (tmp_path / "nodes.json").write_text(json.dumps(found))

    def pinned(resource):
        if mode == "colocated":
            return tiny_job("trainer.total_training_steps=1", f"+ray_pg_extra_resources.global_pool.{resource}=1")
        return tiny_job(
            "trainer.total_training_steps=1",
            "rollout.n_gpus_per_node=2",
            f"+ray_pg_extra_resources={{trainer_pool: {{{resource}: 1}}, rollout_pool: {{rollout_node: 1}}}}",
        )

    monkeypatch.setenv(REQUIRE_PINNING, "1")
    with pytest.raises(ConfigError, match="nothing pins"):
        verl_compat.run(tiny_job(), Locating, mode)
    with pytest.raises(ConfigError, match="'trainer_nod', which no node has"):
        verl_compat.run(pinned("trainer_nod"), Locating, mode)

    assert verl_compat.run(pinned("trainer_node"), Locating, mode)["training/global_step"] == 1

    nodes = {name: node["NodeID"] for node in ray.nodes() for name in node["Resources"]}
    rollout = [] if mode == "colocated" else [nodes["rollout_node"]] * 2
    assert json.loads((tmp_path / "nodes.json").read_text()) == [[nodes["trainer_node"]], rollout]


@pytest.mark.parametrize(
    ("free", "message"),
    [
        ([2, 1, 1], None),
        ([3, 1], None),
        ([2, 1], "needs 4 more GPUs, and the Ray cluster has 3 free"),
        ([1, 1, 1, 1], r"trainer_pool needs 1 x 2 GPUs, each set on one node.*\[1, 1, 1, 1\]"),
    ],
)
def test_each_set_of_a_pool_needs_one_node(free, message):
    nodes = [{"GPU": gpus, "CPU": 8} for gpus in free]

    with pytest.raises(ConfigError, match=message) if message else nullcontext():
        placement.check_fit(POOLS, nodes)


def test_pools_cannot_count_on_the_same_node():
    pools, nodes = (
        [Pool("trainer_pool", 1, 2), Pool("rollout_pool_0", 1, 2)],
        [{"GPU": 3, "CPU": 8}, {"GPU": 1, "CPU": 8}],
    )

    with pytest.raises(ConfigError, match="trainer_pool needs 1 x 2 GPUs and rollout_pool_0 needs 1 x 2 GPUs"):
        placement.check_fit(pools, nodes)
