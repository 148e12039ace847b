"""The orchestrator for the tests: our model of it, or the program that TIMESLICE_TEST_ORCHESTRATOR names."""

import os
import shutil
import time
from contextlib import ExitStack, suppress

import grpc
import pytest

from verl_compat_adapters.timeslice.client import Client
from verl_compat_adapters.timeslice.lock import GroupLock
from verl_compat_adapters.timeslice.settings import Settings

from .cluster import GROUP, Cluster
from .model_orchestrator import ModelOrchestrator
from .real_orchestrator import RealOrchestrator

PROGRAM = "TIMESLICE_TEST_ORCHESTRATOR"


class Group:
    """An orchestrator's group, as jobs and their users meet it."""

    def __init__(self, orchestrator):
        self.orchestrator, self.cluster, self.pause = orchestrator, orchestrator.cluster, orchestrator.pause

    def settings(self, job):
        return Settings(self.orchestrator.address, job, GROUP)

    def environment(self, job):
        return dict(
            zip(("TIMESLICE_ORCH_ADDR", "TIMESLICE_JOB_ID", "TIMESLICE_GROUP"), self.settings(job), strict=True)
        )

    def client(self):
        return Client(self.settings("nobody"), pause=self.pause)

    def lock(self, job, group=GROUP, patience=60):
        settings = self.settings(job)._replace(group=group)
        return GroupLock(settings, patience, attempt=max(1, 10 * self.pause), pause=self.pause)

    def jobs(self, *names):
        """Their locks. As in the manual, the pods exist before the jobs start."""
        for name in names:
            self.cluster.add_pods(name)
        if self.cluster.has_node:
            self.wait_until(lambda status: set(status.jobs) >= set(names))
        return [self.lock(name) for name in names]

    def wait_until(self, condition):
        client, deadline, status = self.client(), time.monotonic() + 60, None
        while time.monotonic() < deadline:
            with suppress(grpc.RpcError):
                if condition(status := client.status()):
                    return
            time.sleep(self.pause / 4)
        pytest.fail(f"the group stayed at {status}")


def serve(orchestrator, stack):
    orchestrator.start()
    stack.callback(orchestrator.stop)
    return Group(orchestrator)


@pytest.fixture
def model_group():
    """For faults that only the model can be told to have."""
    with ExitStack() as stack:
        yield serve(ModelOrchestrator(Cluster(ModelOrchestrator.pause)), stack)


@pytest.fixture
def group(request, tmp_path):
    if not (named := os.environ.get(PROGRAM)):
        yield request.getfixturevalue("model_group")
        return
    if (program := shutil.which(named)) is None:
        pytest.fail(f"{PROGRAM} is {named!r}, which is no program.", pytrace=False)
    with ExitStack() as stack:
        yield serve(RealOrchestrator(Cluster(RealOrchestrator.pause), program, tmp_path, stack), stack)
