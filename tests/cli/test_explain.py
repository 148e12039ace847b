import pytest
from click.testing import CliRunner

from verl_compat.cli import main


def explain(name):
    return CliRunner().invoke(main, ["explain", name])


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("verl.workers.rollout.utils.get_free_port", ["0.6.0 to 0.7.0: function(address)", "with_alive_sock=True"]),
        (
            "verl.trainer.main_ppo.create_rl_dataset",
            ["0.9.0 moved it to", "Stable name: verl_compat.create_rl_dataset"],
        ),
        ("verl.interactions", ["0.8.0 removed it"]),
        ("TaskRunner", ["verl.trainer.main_ppo_v0.TaskRunner", "verl_compat.TaskRunner"]),
        ("RayPPOTrainer.__init__", ["reward_fn"]),
        ("FullyAsyncRayPPOTrainer", ["In no wheel", "also imports on 0.6.0 to 0.9.1"]),
        ("fully_async", ["0.8.0 to 0.9.1"]),
        ("+critic.model.fsdp_config.param_offload=True", ["critic.fsdp.param_offload"]),
    ],
)
def test_histories(name, told):
    result = explain(name)
    assert result.exit_code == 0
    assert [text for text in told if text not in result.stdout] == []


@pytest.mark.parametrize(
    ("typo", "meant"),
    [
        ("RayPPOTrainr", "RayPPOTrainer"),
        ("verl.trainer.ppo.Role", "verl.trainer.ppo.utils.Role"),
        ("actor_rollout_ref.actor.grad_clp", "actor_rollout_ref.actor.grad_clip"),
    ],
)
def test_a_typo_gets_near_names(typo, meant):
    result = explain(typo)
    assert result.exit_code == 1
    assert f"Did you mean:\n  {meant}\n" in result.stderr


@pytest.mark.parametrize("nonsense", ["", ".", "verl.", "verl::", "a:b:c", pytest.param("x" * 100_000, id="long")])
def test_nonsense_is_no_crash(nonsense):
    result = explain(nonsense)
    assert result.exit_code in (0, 1) and not isinstance(result.exception, Exception)
