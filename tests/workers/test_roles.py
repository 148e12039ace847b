import pytest
from omegaconf import OmegaConf

import verl_compat
from verl_compat import ConfigError, VerlCompatWarning
from verl_compat.config import build

pytestmark = pytest.mark.verl


def job(*overrides):
    config = build(overrides=["trainer.nnodes=2", "trainer.n_gpus_per_node=4", *overrides]).config
    OmegaConf.update(config, "rollout", {"nnodes": 1, "n_gpus_per_node": 2}, force_add=True)
    return config


def test_every_role_that_is_asked_for_gets_a_pool():
    from verl_compat import Role

    training = [Role.Actor, Role.ActorRollout, Role.ActorRolloutRef, Role.Critic, Role.RefPolicy, Role.RewardModel]
    manager = verl_compat.create_resource_pool_manager(job(), iter([*training, Role.Rollout]))
    assert type(manager) is verl_compat.ResourcePoolManager
    assert manager.mapping == {**dict.fromkeys(training, "trainer_pool"), Role.Rollout: "rollout_pool"}
    assert manager.resource_pool_spec == {"trainer_pool": [4, 4], "rollout_pool": [2]}
    assert verl_compat.create_resource_pool_manager(job(), [Role.Rollout]).get_n_gpus() == 2


def test_a_reward_model_can_have_its_own_pool():
    settings = ("enable=True", "enable_resource_pool=True", "nnodes=1", "n_gpus_per_node=3")
    config = job(*(f"reward_model.{setting}" for setting in settings))
    assert verl_compat.need_reward_model(config) and not verl_compat.need_reward_model(job())
    manager = verl_compat.create_resource_pool_manager(config, [verl_compat.Role.RewardModel])
    assert manager.resource_pool_spec == {"reward_pool": [3]}


@pytest.mark.parametrize(
    ("size", "complaint"), [({}, "is not set"), ({"nnodes": 0}, "is 0"), ({"nnodes": "1"}, "is '1'")]
)
def test_a_pool_with_no_size_is_refused(size, complaint):
    with pytest.raises(ConfigError, match=f"Role.Rollout needs a pool, but rollout.nnodes {complaint}"):
        verl_compat.create_resource_pool_manager(OmegaConf.create({"rollout": size}), [verl_compat.Role.Rollout])


def test_a_role_with_no_pool_is_refused():
    with pytest.raises(ConfigError, match="no pool for 'actor'"):
        verl_compat.create_resource_pool_manager(job(), ["actor"])


def test_the_reference_policy_is_judged_from_the_config():
    need = verl_compat.need_reference_policy
    assert not need(job())
    assert need(job("algorithm.use_kl_in_reward=True")) and need(job("actor_rollout_ref.actor.use_kl_loss=True"))
    with pytest.raises(TypeError, match="not a role mapping"):
        need({verl_compat.Role.RefPolicy: object})


@pytest.mark.filterwarnings("ignore::verl_compat.VerlCompatWarning")
def test_the_default_config_gets_worker_classes():
    from verl.single_controller.ray import RayWorkerGroup

    from verl_compat import Role

    workers, group_class = verl_compat.create_role_worker_mapping(job("actor_rollout_ref.actor.use_kl_loss=True"))
    assert (set(workers), group_class) == ({Role.Actor, Role.Critic, Role.RefPolicy}, RayWorkerGroup)
    assert all(hasattr(worker, "remote") for worker in workers.values())
    with pytest.raises(KeyError, match=r"verl_compat\.Rollout"):
        workers[Role.Rollout]


def test_the_engine_workers_are_never_chosen_in_silence_or_at_a_loss():
    if not (verl_compat.has("separation") and verl_compat.has("legacy_workers")):
        pytest.skip("only 0.7.1 has both kinds of worker and separates just one")
    config = job()
    with pytest.warns(VerlCompatWarning, match="is now 'disable'"):
        verl_compat.create_role_worker_mapping(config)
    assert config.trainer.use_legacy_worker_impl == "disable"
    with pytest.raises(ConfigError, match="Set it to 'disable'"):
        verl_compat.create_role_worker_mapping(job("trainer.use_legacy_worker_impl=enable"))
    config = job()
    config.actor_rollout_ref.actor.grad_clip = 0.3
    with pytest.raises(ConfigError, match="grad_clip"):
        verl_compat.create_role_worker_mapping(config)
    assert config.trainer.use_legacy_worker_impl == "auto"
