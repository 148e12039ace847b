import copy
import dataclasses
import importlib
import itertools
import sys
from pathlib import Path
from types import SimpleNamespace as Shape

import pytest

from verl_compat_adapters.trinity import load_config, veRLConfig

TRINITY = Path(__file__).parents[3] / ".cache" / "trinity" / "0.2.0"


def job(nodes=1, rollout_gpus=4, batch_size=96, algorithm="grpo"):
    """The part of Trinity's `Config` that is read."""
    return Shape(
        mode="both",
        project="project",
        name="name",
        checkpoint_job_dir="checkpoints",
        cluster=Shape(node_num=nodes, gpu_per_node=8),
        model=Shape(model_path="actor", critic_model_path="critic"),
        explorer=Shape(
            name="scout", rollout_model=Shape(tensor_parallel_size=1, engine_num=rollout_gpus), auxiliary_models=[]
        ),
        algorithm=Shape(algorithm_type=algorithm, repeat_times=8, kl_loss_fn="k2", kl_penalty_fn="none"),
        trainer=Shape(save_interval=5, enable_preview=False, actor_grad_clip=None),
        synchronizer=Shape(sync_interval=3),
        buffer=Shape(
            batch_size=batch_size,
            trainer_input=Shape(sft_warmup_steps=0),
            explorer_input=Shape(taskset=Shape(rollout_args=Shape(temperature=0.7))),
        ),
    )


def test_a_job_fills_the_tree():
    tree, given = veRLConfig(), job()
    assert tree.synchronize_config(given) is None
    assert (tree.trainer.nnodes, tree.trainer.n_gpus_per_node, tree.data.train_batch_size) == (1, 4, 96)
    assert (tree.actor_rollout_ref.actor.use_kl_loss, tree.algorithm.use_kl_in_reward) == (True, False)
    assert tree.buffer == given.buffer and tree.buffer is not given.buffer


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({"rollout_gpus": 8}, "0 GPUs"),
        ({"rollout_gpus": 10}, "-2 GPUs"),
        ({"nodes": 2, "rollout_gpus": 4}, "4 is not a multiple of 8"),
        ({"nodes": 2, "rollout_gpus": 16}, "0 GPUs"),
        ({"batch_size": 0}, "is 0"),
        ({"batch_size": 7}, "is 7.* the 4 trainer GPUs"),
    ],
)
def test_an_impossible_job_is_refused_and_changes_nothing(options, numbers):
    tree = veRLConfig()
    with pytest.raises(ValueError, match=numbers):
        tree.synchronize_config(job(**options))
    assert tree == veRLConfig()


def test_dpo_doubles_the_micro_batches_once():
    tree = veRLConfig()
    tree.synchronize_config(job(algorithm="dpo"))
    once = copy.deepcopy(tree)
    roles = once.actor_rollout_ref
    assert (roles.actor.ppo_micro_batch_size_per_gpu, roles.ref.log_prob_micro_batch_size_per_gpu) == (2, 2)
    tree = copy.deepcopy(tree)
    tree.synchronize_config(job(algorithm="dpo"))
    assert tree == once
    tree.synchronize_config(job())
    assert tree.actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu == 1


def test_load_config(tmp_path):
    path = tmp_path / "trainer.yaml"
    path.write_bytes(b"\xef\xbb\xbfcritic:\r\nactor_rollout_ref:\r\n  actor: {optim: {lr: 1e-5}}\r\n")
    expected = veRLConfig()
    expected.actor_rollout_ref.actor.optim.lr = 1e-5
    assert load_config(path) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [("trainer: {nodes: 1}", "trainer.nodes"), ("trainer: {nnodes: x}", "trainer.nnodes"), ("a: [", "line 2")],
)
def test_load_config_names_what_is_wrong(tmp_path, content, message):
    (tmp_path / "trainer.yaml").write_text(content)
    with pytest.raises(ValueError, match=f"trainer.yaml.*{message}"):
        load_config(tmp_path / "trainer.yaml")
    with pytest.raises(FileNotFoundError):
        load_config(tmp_path / "missing.yaml")


@pytest.fixture
def trinity(monkeypatch):
    if not TRINITY.is_dir():
        pytest.skip("needs trinity-rft 0.2.0, which `nox -s trinity` installs")
    monkeypatch.syspath_prepend(TRINITY)
    yield importlib.import_module("trinity.common.verl_config")
    for name in [name for name in sys.modules if name.partition(".")[0] == "trinity"]:
        del sys.modules[name]


def test_the_fields_and_defaults_are_trinitys(trinity):
    assert dataclasses.asdict(veRLConfig()) == dataclasses.asdict(trinity.veRLConfig()) | {"buffer": {}}


def test_it_agrees_with_trinity_on_valid_jobs(trinity):
    layouts = [("train", 1, 8), ("both", 1, 2), ("both", 1, 3), ("both", 3, 3), ("train", 2, 1)]
    for (mode, nodes, engines), algorithm, kl, clip in itertools.product(
        layouts, ["grpo", "dpo"], ["none", "k2"], [None, 0.3]
    ):
        given = trinity.Config(mode=mode, project="project", name="name", checkpoint_job_dir="checkpoints")
        given.cluster.node_num, given.cluster.gpu_per_node = nodes, 8
        given.explorer.rollout_model.tensor_parallel_size, given.explorer.rollout_model.engine_num = 2, engines
        helper = dataclasses.replace(given.explorer.rollout_model, engine_num=1)
        given.explorer.auxiliary_models = [] if (nodes, engines) == (1, 3) else [helper]
        given.model.model_path, given.model.critic_model_path = "actor", "critic"
        given.buffer.batch_size, given.buffer.trainer_input.sft_warmup_steps = 48, 7
        given.buffer.explorer_input.taskset.rollout_args.temperature = 0.7
        given.algorithm.algorithm_type, given.algorithm.repeat_times = algorithm, 8
        given.algorithm.kl_loss_fn, given.algorithm.kl_penalty_fn = kl, "k1"
        given.trainer.actor_grad_clip, given.trainer.save_interval, given.synchronizer.sync_interval = clip, 5, 3
        ours, theirs = veRLConfig(), trinity.veRLConfig()
        ours.synchronize_config(given)
        theirs.synchronize_config(given)
        assert dataclasses.asdict(ours) == dataclasses.asdict(theirs)
        assert ours.critic.synchronizer == theirs.critic.synchronizer
