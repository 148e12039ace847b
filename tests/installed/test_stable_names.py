import importlib
import inspect
import pickle
import sys
from unittest import mock

import pytest

import verl_compat
from verl_compat.catalog import RELEASES, history
from verl_compat.catalog.history import releases_with_any
from verl_compat.catalog.stable_names import STABLE_NAMES, is_ours
from verl_compat.installed.lookup import first_present

FIRST_RELEASE = {
    "FullyAsyncLLMServerClient": "0.8.0",
    "apply_chat_template": "0.7.1",
    "get_reward_manager_cls": "0.6.1",
    "initialize_system_prompt": "0.7.0",
    "migrate_legacy_reward_impl": "0.7.1",
    "update_prometheus_config": "0.6.1",
}


@pytest.mark.parametrize("name", STABLE_NAMES)
def test_a_name_stays_from_the_release_that_brought_it_and_its_places_hold_one_thing(name):
    assert releases_with_any(STABLE_NAMES[name]) == list(RELEASES[RELEASES.index(FIRST_RELEASE.get(name, "0.6.0")) :])
    first, *others = [path for path in STABLE_NAMES[name] if not is_ours(path)] or [None]
    for other in filter(history.releases_with, others):  # the rest were in no wheel
        assert first in history.lineage(other)


@pytest.mark.verl
@pytest.mark.parametrize("name", STABLE_NAMES)
def test_each_name_is_verl_own_object_or_a_clear_error(name):
    if not verl_compat.has(name):
        assert name not in dir(verl_compat)
        with pytest.raises(verl_compat.UnavailableError, match=f"has no {name}. It is in {FIRST_RELEASE[name]} to"):
            exec(f"from verl_compat import {name}")
        return
    value = getattr(verl_compat, name)
    assert pickle.loads(pickle.dumps(value)) is value
    assert is_ours(first_present(STABLE_NAMES[name])) or value.__module__.startswith(("verl.", "recipe."))


@pytest.mark.verl
def test_the_package_can_be_inspected():
    assert {"DataProto", "Trainer"} <= dict(inspect.getmembers(verl_compat)).keys() & set(verl_compat.__all__)


@pytest.mark.verl
def test_a_patch_of_the_defining_module_shows_and_then_ends():
    original = verl_compat.remove_boxed
    with mock.patch("verl.utils.reward_score.math_reward.remove_boxed") as patched:
        assert verl_compat.remove_boxed is patched
    assert verl_compat.remove_boxed is original


@pytest.mark.verl
def test_a_reload_shows():
    original = verl_compat.remove_boxed
    module = importlib.reload(sys.modules[original.__module__])
    assert verl_compat.remove_boxed is module.remove_boxed is not original


@pytest.mark.verl
def test_the_task_runner_is_a_plain_class_that_wires_roles():
    from verl_compat.config import build

    class Runner(verl_compat.TaskRunner):
        pass

    runner = Runner()
    runner.add_actor_rollout_worker(build().config)
    assert list(runner.role_worker_mapping) == [verl_compat.Role.ActorRollout]


@pytest.mark.verl
def test_the_two_device_mesh_helpers_pick_the_same_sharding():
    from torch.distributed.fsdp import ShardingStrategy

    found = [verl_compat.get_sharding_strategy(mock.Mock(ndim=ndim)) for ndim in (1, 2)]
    assert found == [ShardingStrategy.FULL_SHARD, ShardingStrategy.HYBRID_SHARD]
