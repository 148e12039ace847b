import pytest

from verl_compat.algorithms import registry


@pytest.fixture(autouse=True)
def _empty_registries():
    yield
    registry.ADVANTAGES.clear()
    registry.POLICY_LOSSES.clear()
