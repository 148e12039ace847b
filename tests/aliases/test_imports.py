"""Other releases' import lines, on real verl."""

import importlib
import importlib.util
import os
import pickle
import re
import runpy
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import verl_compat
from verl_compat import UnavailableError, aliases
from verl_compat.aliases.resolve import is_known, resolves_on
from verl_compat.catalog import RELEASES
from verl_compat.catalog.stored import api
from verl_compat.installed import lookup

pytestmark = [pytest.mark.verl, pytest.mark.usefixtures("installed")]
TESTS = Path(__file__).parents[1]
OLD_MATH, NEW_MATH = "verl.utils.reward_score.math", "verl.utils.reward_score.math_reward"


def from_import(module, name):
    scope = {}
    exec(f"from {module} import {name} as value", scope)
    return scope["value"]


def test_each_import_of_real_projects_gives_its_stand_in_or_says_where_it_is():
    supplied = 0
    for line in (TESTS / "data/imports.tsv").read_text().splitlines():
        module, name, releases = line.split("\t")
        path = f"{module}:{name}"
        if not name or lookup.exists(path) or re.search("vllm|sglang|megatron|veomni", module):
            continue  # verl's own, or in a module that needs an engine
        if api(verl_compat.detect().release).find(path):
            continue  # a checkout from just before the release that brought the name
        if resolves_on(path, verl_compat.detect().release):
            assert from_import(module, name) is not None
            supplied += 1
        elif releases and is_known(path):
            with pytest.raises(UnavailableError, match=r"It is in \d\.\d\.\d.*\. \S"):
                from_import(module, name)
    assert supplied >= 8


def test_the_example_resolves_both_spellings(capsys):
    runpy.run_path(str(TESTS.parent / "examples/imports.py"), run_name="__main__")
    assert capsys.readouterr().out.count("create_role_worker_mapping\n") == 3


@pytest.mark.parametrize(
    ("module", "name", "last", "advice"),
    [
        ("verl.trainer.ppo.reward", "compute_reward", "0.7.0", "extract_reward"),
        ("verl.trainer.fsdp_sft_trainer", "FSDPSFTTrainer", "0.7.0", "verl.trainer.sft_trainer.SFTTrainer"),
        (
            "verl.experimental.agent_loop.agent_loop",
            "AsyncLLMServerManager",
            "0.7.1",
            "LLMServerClient.*LLMServerManager",
        ),
        ("verl.workers.roles", "CriticWorker", "0.6.1", "verl.workers.engine_workers.TrainingWorker"),
        ("verl.workers.fsdp_workers", "ActorRolloutRefWorker", "0.7.1", "engine_workers.ActorRolloutRefWorker"),
        ("verl.interactions.base", "BaseInteraction", "0.7.1", "0.8.0 removed it.*custom agent loop"),
        ("verl", "interactions", "0.7.1", "custom agent loop"),
    ],
)
def test_another_contract_is_refused_with_what_to_use(module, name, last, advice):
    verl, is_there = verl_compat.detect(), lookup.exists(f"{module}:{name}")
    assert verl.version.is_devrelease or is_there == (RELEASES.index(verl.release) <= RELEASES.index(last))
    if not is_there:
        with pytest.raises(UnavailableError, match=f"It is in .* to {last}.*{advice}"):
            from_import(module, name)


def test_a_newer_name_points_to_its_forerunner():
    if verl_compat.has("llm_server"):
        pytest.skip("this release has the name")
    with pytest.raises(UnavailableError, match=r"0\.8\.0 to 0\.9\.1"):
        from_import("verl.workers.rollout.llm_server", "LLMServerClient")


def test_each_path_keeps_its_own_contract():
    port, holder = from_import("verl.workers.rollout.utils", "get_free_port")("127.0.0.1")
    with holder:
        assert holder.getsockname()[1] == port
    assert from_import("verl.utils.net_utils", "get_free_port")("127.0.0.1")[1] is None
    assert hasattr(from_import("verl.trainer.main_ppo_v0", "TaskRunner"), "remote")
    if not lookup.exists("verl.trainer.main_ppo:TaskRunner"):
        assert from_import("verl.trainer.main_ppo", "TaskRunner") is verl_compat.TaskRunner


def test_a_name_that_verl_has_is_never_replaced():
    assert from_import("verl.trainer.ppo.utils", "need_reference_policy").__module__ == "verl.trainer.ppo.utils"
    if verl_compat.has("separation"):
        native = from_import("verl.experimental.separation.utils", "create_resource_pool_manager")
        assert native.__module__ == "verl.experimental.separation.utils"


def test_a_moved_module_is_the_real_one():
    old, new = importlib.import_module(OLD_MATH), importlib.import_module(NEW_MATH)
    assert old is new is sys.modules["verl.utils.reward_score"].math
    assert new.__spec__.name == new.__name__ == NEW_MATH
    tools = [importlib.import_module(f"verl.tools.{name}") for name in ("tool_registry", "utils.tool_registry")]
    assert tools[0] is tools[1]


def test_a_patch_through_the_old_path_reaches_verl_callers():
    score = importlib.import_module(NEW_MATH).compute_score
    with mock.patch(f"{OLD_MATH}.is_equiv", return_value=True):
        assert score(r"\boxed{1}", "2") == 1
    assert score(r"\boxed{1}", "2") == 0


def test_a_supplied_name_follows_patches_and_keeps_none():
    real = verl_compat.create_rl_sampler
    homes = ["verl.trainer.main_ppo", "verl.trainer.ppo.utils"]
    (other,) = set(homes) - {real.__module__}
    with mock.patch(f"{real.__module__}.create_rl_sampler") as patched:
        assert from_import(other, "create_rl_sampler") is patched
    with mock.patch(f"{other}.create_rl_sampler") as patched:
        assert from_import(other, "create_rl_sampler") is patched
    assert from_import(other, "create_rl_sampler") is real


def test_reload_runs_the_real_module_again():
    before = from_import(OLD_MATH, "remove_boxed")
    reloaded = importlib.reload(importlib.import_module(OLD_MATH))
    assert reloaded.__name__ == NEW_MATH
    assert from_import(OLD_MATH, "remove_boxed") is reloaded.remove_boxed is not before
    pieced = importlib.import_module("verl.experimental.fully_async_policy.ray_trainer")
    assert importlib.reload(pieced).FullyAsyncRayPPOTrainer


def test_probes_and_typos_get_pythons_usual_answers():
    assert (importlib.util.find_spec("verl.interactions") is not None) == lookup.exists("verl.interactions")
    assert not hasattr(importlib.import_module("verl.protocol"), "DataPorto")
    with pytest.raises(ModuleNotFoundError) as caught:
        importlib.import_module("verl.no_such_module")
    assert type(caught.value) is ModuleNotFoundError
    with pytest.raises(ModuleNotFoundError, match=r"0\.4\.1 to 0\.5\.0"):
        importlib.import_module("verl.workers.rollout.chat_scheduler")


def test_a_missing_dependency_does_not_look_like_a_missing_name(monkeypatch):
    real = verl_compat.initialize_tools_from_config.__module__
    (other,) = {"verl.tools.tool_registry", "verl.tools.utils.tool_registry"} - {real}
    monkeypatch.delitem(sys.modules, real)
    monkeypatch.setitem(sys.modules, "omegaconf", None)
    for module in (other, "verl_compat"):
        with pytest.raises(ModuleNotFoundError, match="omegaconf") as caught:
            from_import(module, "initialize_tools_from_config")
        assert not isinstance(caught.value, UnavailableError)


@pytest.mark.sampled("0.6.0", "0.7.1", "0.9.1")
def test_stand_ins_unpickle_in_a_fresh_process_without_aliases():
    package = "verl.experimental.fully_async_policy"
    things = [
        from_import(f"{package}.ray_trainer", "FullyAsyncRayPPOTrainer"),
        from_import(f"{package}.agent_loop", "FullyAsyncAgentLoopManager"),
        from_import(f"{package}.fully_async_main", "create_resource_pool_manager"),
        from_import("verl.workers.rollout.utils", "get_free_port"),
        from_import(OLD_MATH, "remove_boxed"),
        verl_compat.TaskRunner,
    ]
    aliases.uninstall()
    program = "import pickle, sys; print(*(x.__module__ for x in pickle.load(sys.stdin.buffer)))"
    output = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(things))
    assert output.decode().splitlines()[-1].split() == [thing.__module__ for thing in things]


def test_uninstall_leaves_nothing_behind(monkeypatch):
    aliases.uninstall()
    importlib.import_module("verl.trainer.main_ppo")
    monkeypatch.setenv("VERL_USE_EXTERNAL_MODULES", "json")
    before = dict(os.environ), list(sys.meta_path)
    aliases.install()
    aliases.install()
    importlib.import_module(OLD_MATH)
    importlib.import_module("verl.experimental.fully_async_policy.ray_trainer")
    aliases.uninstall()
    assert (dict(os.environ), sys.meta_path) == before
    assert not hasattr(sys.modules["verl.utils.reward_score"], "math")
    assert not hasattr(sys.modules["verl.trainer.main_ppo"], "__getattr__")
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module(OLD_MATH)


def test_recipe_paths_reach_the_package():
    for module, name in [("ray_trainer", "FullyAsyncRayPPOTrainer"), ("agent_loop", "FullyAsyncAgentLoopManager")]:
        packaged = from_import(f"verl.experimental.fully_async_policy.{module}", name)
        assert from_import(f"recipe.fully_async_policy.{module}", name) is packaged
    if verl_compat.has("fully_async"):
        queue = importlib.import_module("recipe.fully_async_policy.message_queue")
        assert queue.__name__ == "verl.experimental.fully_async_policy.message_queue"
        old_contract = from_import("recipe.fully_async_policy.fully_async_main", "create_resource_pool_manager")
        assert old_contract is verl_compat.create_resource_pool_manager


def test_a_checkouts_recipe_stands_in_for_the_package():
    if not lookup.exists("recipe.fully_async_policy"):
        pytest.skip("needs VERL_CHECKOUT to name a checkout of 0.6.1 or 0.7.0")
    for module, name in [("ray_trainer", "FullyAsyncRayPPOTrainer"), ("message_queue", "MessageQueueClient")]:
        found = from_import(f"verl.experimental.fully_async_policy.{module}", name)
        assert found.__module__ == f"recipe.fully_async_policy.{module}"


@pytest.mark.verl
def test_our_own_patches_can_ask_whether_verl_has_a_name(installed):
    from verl.trainer.ppo import reward

    missing = "compute_reward" if "extract_reward" in vars(reward) else "extract_reward"
    patch = {"__name__": "verl_compat.workers.some_patch", "reward": reward}
    assert eval(f"getattr(reward, {missing!r}, None)", patch) is None
    with pytest.raises(ImportError):
        getattr(reward, missing, None)
