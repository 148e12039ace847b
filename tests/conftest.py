"""Chooses the tests that fit this environment; the markers are described in pyproject.toml."""

import importlib.util
import signal

import pytest

import verl_compat

pytest_plugins = ["verl_compat.testing.fixtures", "catalogued_job", "exit_timeout", "project_folder", "recorded_runs"]


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="also run the slow tests that the default run samples")


def pytest_configure():
    # A shell's background job starts with Ctrl-C ignored, and the tests that press it would wait for ever.
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    has_verl = importlib.util.find_spec("verl") is not None
    release = verl_compat.detect().release if has_verl else None
    kept, left_out = [], []
    for item in items:
        sampled = item.get_closest_marker("sampled")
        slow = item.get_closest_marker("full") or (sampled and release not in sampled.args)
        (left_out if slow and not config.getoption("--full") else kept).append(item)
        if not has_verl and (item.get_closest_marker("verl") or item.get_closest_marker("cluster")):
            item.add_marker(pytest.mark.skip(reason="needs verl; the nox matrix installs it"))
        elif item.get_closest_marker("engines") and importlib.util.find_spec("vllm") is None:
            item.add_marker(pytest.mark.skip(reason="needs vLLM and Megatron; `nox -s engines` installs them"))
    config.hook.pytest_deselected(items=left_out)
    items[:] = kept
