"""A Qwen2.5-VL through `run`. A server or a trainer that lacks a picture gives other probabilities than the other."""

from pathlib import Path

import pytest
from pictures import Looks, needs_vision, row, write_rows

import verl_compat
from verl_compat.agent_loop.registry import LOOPS

pytestmark = [pytest.mark.cluster, pytest.mark.full, needs_vision]
ACTOR = "actor_rollout_ref.actor"


@pytest.fixture
def job(tiny_job, tmp_path):
    from verl_compat.testing.model import write_vision_model

    def make(rows, *overrides, **options):
        data = f"data.train_files={write_rows(tmp_path / 'pictures.parquet', rows)}"
        saves = "trainer.total_training_steps=2", "trainer.save_freq=2"
        return tiny_job(data, *saves, *overrides, model=write_vision_model(tmp_path / "vision"), **options)

    verl_compat.register_agent_loop("looks")(Looks)
    yield make
    del LOOPS["looks"]


def changed_parts(config):
    """Which of the vision tower and the language model have been trained."""
    import torch
    from safetensors.torch import load_file

    before = load_file(Path(config.actor_rollout_ref.model.path, "model.safetensors"))
    file = Path(config.trainer.default_local_dir, "global_step_2/actor/model_world_size_1_rank_0.pt")
    after = torch.load(file, weights_only=False)
    pairs = {
        "tower": ("visual.merger.mlp.0.weight", "model.visual.merger.mlp.0.weight"),
        "text": ("model.layers.0.mlp.up_proj.weight", "model.language_model.layers.0.mlp.up_proj.weight"),
    }
    saved = {part: getattr(after[name], "_local_tensor", after[name]) for part, (_, name) in pairs.items()}
    return {part for part, (name, _) in pairs.items() if not torch.equal(before[name], saved[part])}


@pytest.mark.parametrize("rollout", ["cpu", pytest.param("vllm", marks=pytest.mark.engines)])
def test_pictures_reach_the_server_and_the_trainer(train, job, rollout):
    """Each step has both loops, and rows with no picture, one and two. The second has the first's pictures again."""
    loops = "single_turn_agent", "looks"
    rows = [row(index, (index + 1) % 3, (112, 56), agent_name=loops[index % 2]) for index in range(8)]
    config = job(rows, rollout=rollout)
    assert len(train(config)) == 2
    assert changed_parts(config) == {"tower", "text"}


@pytest.mark.parametrize("strategy", ["fsdp", "fsdp2"])
def test_equally_long_rows_and_a_frozen_tower(train, job, strategy):
    settings = "data.max_response_length=1", f"{ACTOR}.freeze_vision_tower=true", f"{ACTOR}.entropy_coeff=0.01"
    config = job([row(index) for index in range(8)], *settings, strategy=strategy)
    assert len(train(config)) == 2
    assert changed_parts(config) == {"text"}
