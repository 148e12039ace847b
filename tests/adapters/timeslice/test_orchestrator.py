"""The orchestrator's faults, shown with bare calls. Passing on the real one too keeps our model of it honest."""

import grpc
import pytest

from verl_compat_adapters.timeslice.client import SCHEMA
from verl_compat_adapters.timeslice.status import State


def is_granted(group, job, pauses=300):
    call = group.client().ask(job)
    try:
        return call.result(timeout=pauses * group.pause).success
    except grpc.FutureTimeoutError:
        return False
    finally:
        call.cancel()


def test_the_field_numbers_are_the_protocols():
    assert SCHEMA.message("AcquireRequest")(job_id="j", group_id="g").SerializeToString() == b"\x0a\x01j\x12\x01g"
    assert SCHEMA.message("YieldRequest")(job_id="j", group_id="g").SerializeToString() == b"\x0a\x01j\x12\x01g"
    assert SCHEMA.message("AcquireResponse").FromString(b"\x08\x01\x10\x05\x18\x01").success
    answer = SCHEMA.message("GetGroupStatusResponse").FromString(b"\x0a\x05\x10\x04\x22\x01j\x12\x05\x10\x05\x1a\x01k")
    (job,) = answer.agent_job_states
    assert (answer.group.locking_job, job.job_id, job.job_state) == ("j", "k", State.FAULTED)


def test_pods_that_have_not_used_the_gpus_get_the_lock_but_no_grant(group):
    group.jobs("a")
    assert not is_granted(group, "a", pauses=10)
    assert group.client().status().holder == "a"


def test_a_job_whose_processes_are_gone_faults_the_group_until_its_pods_go(group):
    (a,) = group.jobs("a")
    with a.turn():
        group.cluster.use_gpus("a")
    group.cluster.kill("a")
    with pytest.raises(grpc.RpcError, match="is faulted"):
        is_granted(group, "b")
    group.cluster.delete_pods("a")
    group.wait_until(lambda status: not status.jobs)
    assert is_granted(group, "b")


def test_a_cancelled_call_stays_in_the_queue(group):
    group.wait_until(lambda status: not status.holder)
    assert is_granted(group, "a") and not is_granted(group, "b", pauses=10)
    assert group.client().give_back("b") is False
    group.client().give_back("a")
    group.wait_until(lambda status: status.holder == "b")
