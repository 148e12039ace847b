"""What is public stays supported. A line may be added to the snapshot, or gain an optional parameter, and no more.

To take in additions: python tests/test_public_interface.py > tests/data/public_interface.txt
"""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import click
import pytest

from verl_compat.catalog.stable_names import STABLE_NAMES, is_ours
from verl_compat.cli import main
from verl_compat.installed.lookup import FEATURES, load

MODULES = [
    "verl_compat",
    "verl_compat.aliases",
    "verl_compat.config",
    "verl_compat.testing",
    "verl_compat.testing.nox",
    "verl_compat_adapters.rllm",
    "verl_compat_adapters.timeslice",
    "verl_compat_adapters.trinity",
    "verl_compat_adapters.wpi",
]
#: Public, in sub-packages whose other names are not.
OTHERS = ["verl_compat.agent_loop:with_agent_loops", "verl_compat.trainer:register_checkpoint_engine"]
BUILT_BY_USERS = ["Workers", "WPICheckpointEngine"]


def parameters(function):
    signature = inspect.signature(function)
    bare = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(inspect.Signature(bare))


def describe(name, value):
    yield name + (parameters(value) if inspect.isfunction(value) else "")
    if not inspect.isclass(value):
        return
    if dataclasses.is_dataclass(value):
        yield from (f"{name}.{field.name}" for field in dataclasses.fields(value) if field.name[0] != "_")
    for member, found in inspect.getmembers(value, lambda x: inspect.isroutine(x) or isinstance(x, property)):
        function = found.fget if isinstance(found, property) else found
        ours = member in vars(value) and (getattr(function, "__module__", None) or "").startswith("verl_compat")
        if ours and (member[0] != "_" or (member == "__init__" and value.__name__ in BUILT_BY_USERS)):
            yield f"{name}.{member}{'' if isinstance(found, property) else parameters(found)}"


def interface():
    for module in map(import_module, MODULES):
        for name in sorted(getattr(module, "__all__", ())):
            if module.__name__ == "verl_compat" and not all(map(is_ours, STABLE_NAMES.get(name, ()))):
                yield f"verl_compat.{name}"  # its signature is verl's
            else:
                yield from describe(f"{module.__name__}.{name}", getattr(module, name))
    for path in OTHERS:
        yield from describe(path.replace(":", "."), load(path))
    yield from (f"feature {name}" for name in FEATURES)
    context = click.Context(main)
    for name in main.list_commands(context):
        yield " ".join(
            ["verl-compat", name, *(word for p in main.get_command(context, name).params for word in p.opts)]
        )


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
def test_the_public_interface_is_the_snapshot():
    found = list(interface())
    snapshot = (Path(__file__).parent / "data/public_interface.txt").read_text().splitlines()
    lacking = {f"verl_compat.{name}" for name in STABLE_NAMES if not import_module("verl_compat").has(name)}
    assert found == [line for line in snapshot if line not in lacking]


if __name__ == "__main__":
    print(*interface(), sep="\n")
