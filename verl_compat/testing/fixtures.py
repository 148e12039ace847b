"""pytest fixtures. Turn them on with `pytest_plugins = ["verl_compat.testing.fixtures"]` in conftest.py."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from verl_compat import testing
from verl_compat.testing.cluster import CannotMount

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from verl import DataProto


class SharedCluster:
    """Keeps one cluster running from test to test, for as long as they ask for the same kind."""

    def __init__(self) -> None:
        self._stack = ExitStack()
        self._running: tuple[dict[str, Any], testing.CpuCluster] | None = None

    def get(self, **options: Any) -> testing.CpuCluster:
        if self._running is None or self._running[0] != options:
            self.stop()
            try:
                self._running = options, self._stack.enter_context(testing.cpu_cluster(**options))
            except CannotMount as error:
                pytest.skip(str(error))
        return self._running[1]

    def stop(self) -> None:
        self._running = None
        self._stack.close()


@pytest.fixture(scope="session")
def shared_cluster() -> Iterator[SharedCluster]:
    """Call its `stop()` in a test that starts a cluster of its own."""
    shared = SharedCluster()
    yield shared
    shared.stop()


@pytest.fixture
def cpu_cluster(request: pytest.FixtureRequest, shared_cluster: SharedCluster) -> Iterator[testing.CpuCluster]:
    """An empty cluster with four GPUs. For another kind, parametrize it indirectly with its options."""
    cluster = shared_cluster.get(**getattr(request, "param", {"gpus": 4}))
    yield cluster
    try:
        cluster.reset()
    except BaseException:
        shared_cluster.stop()
        raise


@pytest.fixture
def tiny_job(tmp_path: Path) -> Callable[..., DictConfig]:
    """`tiny_job(*overrides)`, in the test's own folder."""
    return partial(testing.tiny_job, tmp_path)


@pytest.fixture
def tiny_prompts() -> Callable[[DictConfig, int], DataProto]:
    """`tiny_prompts(config, count)`."""
    return testing.tiny_prompts
