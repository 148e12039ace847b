import pytest

import verl_compat


@pytest.fixture
def newer_keys():
    """For a test that gives the keys of 0.6, and expects them to be translated."""
    if verl_compat.detect().release < "0.8":
        pytest.skip("this release still reads the older keys")
