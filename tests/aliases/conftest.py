import pytest

from verl_compat import aliases


@pytest.fixture
def installed():
    aliases.install()
    yield
    aliases.uninstall()
