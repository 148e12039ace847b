"""The ways in which verl comes to know the backend ``wpi``."""

import os
import subprocess
import sys

import pytest

from verl_compat.config import build, translate_overrides
from verl_compat.installed import lookup
from verl_compat.launch.command_line import translate_arguments
from verl_compat_adapters.wpi import WPICheckpointEngine

MODULE = "verl_compat_adapters.wpi"
FINDS_ENGINE = """
import sys, verl
assert {"verl.checkpoint_engine", "verl_compat_adapters.wpi.sender"}.isdisjoint(sys.modules)
from verl.checkpoint_engine import CheckpointEngineRegistry
print(type(CheckpointEngineRegistry.new("wpi", bucket_size=1 << 30)).__name__)
"""


def python(program, **variables):
    run = subprocess.run([sys.executable, "-c", program], env=os.environ | variables, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    return run.stdout.split()


def needs_registry():
    if not lookup.exists("verl.checkpoint_engine.base:CheckpointEngineRegistry"):
        pytest.skip("this verl has no registry; separate mode finds the engine by its name")


def test_importing_loads_nothing_heavy():
    heavy = "{'verl', 'torch', 'ray', 'grpc', 'cuda'}"
    assert python(f"import sys, {MODULE}; print(*{heavy} & set(sys.modules))") == []


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
def test_the_transport_loads_no_verl_or_ray():
    modules = ", ".join(f"{MODULE}.{name}" for name in ("sender", "reader", "driver"))
    assert python(f"import sys, {modules}; print(*{{'verl', 'ray'}} & set(sys.modules))") == []


@pytest.mark.verl
def test_an_import_registers():
    """This is all that custom_backend_module does."""
    needs_registry()
    from verl.checkpoint_engine import CheckpointEngine, CheckpointEngineRegistry

    assert CheckpointEngineRegistry.get("wpi") is WPICheckpointEngine
    assert CheckpointEngine.__abstractmethods__ <= set(vars(WPICheckpointEngine))


@pytest.mark.verl
@pytest.mark.full
def test_external_modules_variable():
    needs_registry()
    variables = {"VERL_USE_EXTERNAL_MODULES": MODULE, "VERL_USE_EXTERNAL_PLUGINS": "none"}
    assert python(FINDS_ENGINE, **variables)[-1] == "WPICheckpointEngine"


@pytest.mark.verl
@pytest.mark.sampled("0.9.1")
def test_a_plain_import_of_verl_loads_nothing_of_ours():
    program = "import sys, verl; print('ours:', *(name for name in sys.modules if name.startswith('verl_compat')))"
    assert python(program, VERL_USE_EXTERNAL_MODULES="")[-1] == "ours:"


@pytest.mark.verl
@pytest.mark.sampled("0.8.0", "0.9.0", "0.9.1")
def test_translation_names_the_module_that_verl_imports():
    section = "actor_rollout_ref.rollout.checkpoint_engine"
    given, setting = [f"{section}.backend=wpi"], f"{section}.custom_backend_module"
    if not lookup.exists("verl.workers.config.rollout:CheckpointEngineConfig.custom_backend_module"):
        pytest.skip("this verl has no such setting")
    assert build(None, given).config.actor_rollout_ref.rollout.checkpoint_engine.custom_backend_module == MODULE
    assert translate_overrides(given).overrides == [*given, f"{setting}={MODULE}"]
    assert translate_arguments("verl.trainer.main_ppo", given, None).arguments == [*given, f"{setting}={MODULE}"]
