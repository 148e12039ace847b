import sys
from importlib.metadata import EntryPoint

import pytest

from verl_compat import ConfigError, Trainer, register_trainer
from verl_compat.trainer import base


class Installed(Trainer):
    pass


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(base, "_registered", {})
    monkeypatch.setitem(sys.modules, "installed_trainers", sys.modules[__name__])
    points = [
        EntryPoint("installed", "installed_trainers:Installed", "verl_compat.trainers"),
        EntryPoint("wrong", "installed_trainers:pytest", "verl_compat.trainers"),
    ]
    monkeypatch.setattr(base, "entry_points", lambda group: [p for p in points if p.group == group])


def define(name):
    @register_trainer(name)
    class Mine(Trainer):
        pass

    return Mine


def test_a_class_defined_again_replaces_itself():
    define("mine")
    again = define("mine")

    assert base.find_trainer("mine") is again


@pytest.mark.parametrize("name", ["mine", "timeslice"])
def test_another_class_cannot_take_a_name(name):
    define("mine")

    with pytest.raises(ConfigError, match="already belongs to"):
        register_trainer(name)(Installed)


def test_entry_points_are_found():
    assert base.find_trainer("installed") is Installed


def test_an_unknown_name_lists_the_known_ones():
    define("mine")

    with pytest.raises(ConfigError, match=r"'mien'.*fully_async, installed, mine, timeslice"):
        base.find_trainer("mien")


def test_only_trainers_are_taken():
    with pytest.raises(TypeError, match=r"subclass of verl_compat.Trainer"):
        register_trainer("mine")(dict)
    with pytest.raises(TypeError, match=r"subclass of verl_compat.Trainer"):
        base.find_trainer("wrong")
    with pytest.raises(TypeError, match="takes a name"):
        register_trainer(Installed)
