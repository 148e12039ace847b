"""Code reaches each actor, or one role's worker in it, also from a module that workers cannot import."""

import importlib.util
import pickle
import sys
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from verl_compat import AgentLoop, ConfigError
from verl_compat.cluster import shipping


def actor(process):
    """Its calls run at once, and return their result."""
    return SimpleNamespace(__ray_call__=SimpleNamespace(remote=lambda call: call(process)))


def test_a_function_or_its_path_gets_each_actor_and_the_arguments():
    actors = [actor("10"), actor("11")]

    assert shipping.start_in(actors, int, 2) == [2, 3]
    assert shipping.start_in(SimpleNamespace(workers=actors), "builtins:int", base=16) == [16, 17]


@pytest.mark.parametrize("critic", ["critic", "Role.Critic"])
def test_a_role_chooses_among_the_workers_of_a_process(critic):
    workers = {name: SimpleNamespace(name=name, _is_actor=name == "policy") for name in ("ref", "policy", critic)}
    shared, ref_only = actor(SimpleNamespace(worker_dict=workers)), actor(workers["ref"])

    assert shipping.start_in([shared, ref_only], getattr, "name", role="actor") == ["policy", None]
    assert shipping.start_in([shared], getattr, "name", role="critic") == [critic]


@pytest.mark.verl
@pytest.mark.sampled("0.6.0", "0.9.1")
def test_code_loaded_from_a_path_travels_whole(tmp_path, monkeypatch):
    (path := tmp_path / "by_path.py").write_text(
        "import verl_compat\n"
        "def double(n): return 2 * n\n"
        "class Loop(verl_compat.AgentLoop):\n"
        "    async def run(self, sampling_params): ...\n"
        "    def answer(self): return double(21)\n"
    )
    spec = importlib.util.spec_from_file_location("by_path", path)
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "by_path", module)
    spec.loader.exec_module(module)
    loop, function = shipping.pickled(module.Loop), shipping.pickled(partial(module.double, 4))
    module.Loop.lock = threading.Lock()
    with pytest.raises(ConfigError, match="Loop cannot be sent"):
        shipping.pickled(module.Loop)

    monkeypatch.delitem(sys.modules, "by_path")
    assert pickle.loads(loop)().answer() == 42
    assert pickle.loads(function)() == 8
    assert pickle.loads(shipping.pickled(AgentLoop)) is AgentLoop
