"""verl's FSDP engine with a vision model. Only the processor needs torchvision, and these tests do without it."""

import pickle
from functools import partial

import pytest
from one_engine import one_engine, patches_undone

from verl_compat.errors import ConfigError
from verl_compat.installed import traits
from verl_compat.workers import vision

pytestmark = [pytest.mark.verl, pytest.mark.sampled("0.9.1")]


@pytest.mark.parametrize("freeze", [False, True])
def test_the_tower_is_frozen_when_asked_and_text_needs_no_picture(tmp_path, freeze):
    import torch

    from verl_compat.testing.model import write_vision_model

    with one_engine(write_vision_model(tmp_path), partial(vision.prepare, freeze=freeze)) as engine:
        frozen = {name for name, weight in engine.module.named_parameters() if not weight.requires_grad}
        tower = {name for name, _ in engine.module.named_parameters() if ".visual." in name}
        tokens = torch.arange(5)
        assert engine.module(tokens[None], position_ids=tokens.expand(4, 1, 5)).logits.shape[:2] == (1, 5)
    assert tower and frozen == (tower if freeze else set())


@pytest.mark.parametrize("lengths", [(5, 7, 6), (6, 6, 6), (4, 4), (6,), (4,)])
def test_each_row_keeps_its_position_ids_on_the_way_to_a_worker(lengths):
    if not traits.MENDS_POSITION_IDS:
        pytest.skip("this release's workers take a batch as it comes")
    import torch
    from tensordict import TensorDict
    from verl.utils import tensordict_utils

    rows = [torch.arange(4 * length).view(4, length) + 100 * number for number, length in enumerate(lengths)]
    nest = partial(torch.nested.as_nested_tensor, layout=torch.jagged)
    sent = TensorDict({"input_ids": nest([row[0] for row in rows]), "position_ids": nest(rows)}, len(rows))
    batch = pickle.loads(pickle.dumps(sent.consolidate()))
    with patches_undone():
        vision.prepare(freeze=False)
        # verl calls it again for each mini-batch.
        for _ in range(2):
            tensordict_utils.maybe_fix_3d_position_ids(batch)
            torch.testing.assert_close(list(batch["position_ids"].unbind()), rows)
            assert torch.equal(batch["position_ids"].values(), torch.cat(rows, dim=1))


def test_a_job_keeps_freeze_vision_tower_unless_its_workers_cannot_obey(tiny_job):
    from verl_compat.job_config import engines, settling

    config = settling.checked_copy(tiny_job("actor_rollout_ref.actor.freeze_vision_tower=true"))
    assert config.actor_rollout_ref.actor.freeze_vision_tower is True
    config.actor_rollout_ref.actor.strategy = "megatron"
    with pytest.raises(ConfigError, match="Only FSDP obeys"):
        engines.adjust(config)
