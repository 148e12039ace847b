import sys
from types import SimpleNamespace

import pytest

from verl_compat.cluster.environment import join_modules, split_modules, start_vllm_on_v1


def test_lists_of_modules_are_joined_in_order_with_each_module_once():
    assert join_modules("b, a", None, "", "a,,c") == "b,a,c"
    assert split_modules(None) == []


@pytest.mark.verl
@pytest.mark.parametrize(
    ("name", "vllm", "added"),
    [
        ("vLLMHttpServer", {"VLLM_USE_V1": True}, {"VLLM_USE_V1": "1"}),
        ("vLLMHttpServer", {}, {}),
        ("WorkerDict", {"VLLM_USE_V1": True}, {}),
    ],
)
def test_only_the_servers_of_a_vllm_with_two_engines_are_told_which(monkeypatch, name, vllm, added):
    import ray

    monkeypatch.setitem(sys.modules, "vllm.envs", SimpleNamespace(**vllm))
    actor = ray.remote(type(name, (), {}))
    monkeypatch.setattr(actor, "_remote", lambda **options: options["runtime_env"])
    with start_vllm_on_v1.apply():
        assert actor.options(runtime_env={"env_vars": {"A": "1"}}).remote()["env_vars"] == {"A": "1", **added}
