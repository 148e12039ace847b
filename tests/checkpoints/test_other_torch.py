"""Checkpoints that other versions of torch have written. `older_torch` says how they were made."""

import json

import older_torch
import pytest

import verl_compat
from verl_compat.checkpoints import other_torch

VERSIONS = ["2.7", "2.8", "2.9", "2.10", "2.12"]


@pytest.fixture
def saved(tmp_path):
    return older_torch.unpack(tmp_path / "saved")


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def load_each(saved, versions):
    import torch

    older_torch.write(installed := saved.with_name("installed"))
    torch.distributed.barrier()
    other_torch.install(None)
    for kind in older_torch.KINDS:
        for folder in (*installed.glob(f"*/{kind}"), *(saved / version / kind for version in versions)):
            manager = older_torch.manager_for(kind)
            manager.load_checkpoint(str(folder / "global_step_2/actor"))
            expected = json.loads((folder / "state.json").read_text())[torch.distributed.get_rank()]
            assert older_torch.state_of(manager) == expected, folder
            older_torch.update(manager)
            assert older_torch.state_of(manager)["updates"] == [3, 3]
    with pytest.raises(verl_compat.ConfigError, match="Set fsdp_size as it was"):
        manager.load_checkpoint(str(saved / "2.8/fsdp2/global_step_2/actor"))
    with pytest.raises(verl_compat.ConfigError, match="copy the checkpoint to each node"):
        manager.load_checkpoint(str(saved / "elsewhere"))


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_verls_manager_gets_the_weights_and_moments_that_each_torch_saved(saved):
    before = contents(saved)

    older_torch.on_ranks(load_each, saved, VERSIONS)

    assert contents(saved) == before


@pytest.mark.cluster
@pytest.mark.full
@pytest.mark.parametrize(("strategy", "by"), [("fsdp2", "run"), ("fsdp", "workers")])
def test_a_job_resumes_a_checkpoint_of_torch_2_8(strategy, by, saved, cpu_cluster, tiny_job, tmp_path):
    from verl_compat.cluster import shipping

    folder = saved / "2.8" / strategy / "global_step_2"
    expected = json.loads(folder.with_name("state.json").read_text())
    (folder / "restart_data").touch()
    resuming = ["trainer.resume_mode=resume_path", f"trainer.resume_from_path={folder}"]
    config = tiny_job("trainer.n_gpus_per_node=2", *resuming, strategy=strategy)
    older_torch.small_model().save_pretrained(tmp_path / "model")

    class Inspecting(verl_compat.Trainer):
        def on_train_begin(self):
            assert shipping.run_in(self.native.actor_rollout_wg, older_torch.state_in) == expected

        def on_step_end(self, step, metrics):
            states = shipping.run_in(self.native.actor_rollout_wg, older_torch.state_in)
            assert (step, states[0]["updates"]) == (3, [3, 3])

    if by == "run":
        assert verl_compat.run(config, Inspecting)["training/global_step"] == 3
    else:
        with verl_compat.Workers.create(config) as workers:
            workers.load(folder)
            assert shipping.run_in(workers.actor, older_torch.state_in) == expected
