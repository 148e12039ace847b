"""A function reaches each actor, or one role's worker in it."""

from types import SimpleNamespace

from verl_compat.cluster import shipping


def actor(process):
    """Its calls run at once, and return their result."""
    return SimpleNamespace(__ray_call__=SimpleNamespace(remote=lambda call: call(process)))


def test_a_function_or_its_path_gets_each_actor_and_the_arguments():
    actors = [actor("10"), actor("11")]

    assert shipping.start_in(actors, int, 2) == [2, 3]
    assert shipping.start_in(SimpleNamespace(workers=actors), "builtins:int", base=16) == [16, 17]


def test_a_role_chooses_among_the_workers_of_a_process():
    workers = {name: SimpleNamespace(name=name, _is_actor=name == "policy") for name in ("ref", "policy", "critic")}
    shared, ref_only = actor(SimpleNamespace(worker_dict=workers)), actor(workers["ref"])

    assert shipping.start_in([shared, ref_only], getattr, "name", role="actor") == ["policy", None]
    assert shipping.start_in([shared], getattr, "name", role="critic") == ["critic"]
