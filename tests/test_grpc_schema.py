import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from google.protobuf import descriptor_pool

from compile_protos import PROTOS, ROOT, is_fresh
from verl_compat._grpc_schema import Schema

PROTO = ROOT / "adapters/verl_compat_adapters/timeslice/orchestrator.proto"
PACKAGE, SERVICE = "timeslice_orchestrator.v1alpha1", "TimeSliceOrchestratorService"


def test_the_descriptors_are_those_of_the_proto_files():
    assert PROTO in PROTOS
    assert [proto.name for proto in PROTOS if not is_fresh(proto)] == [], "run matrix/compile_protos.py"


def test_a_changed_proto_file_is_noticed(tmp_path):
    shutil.copy(PROTO.with_suffix(".binpb"), tmp_path)
    (tmp_path / PROTO.name).write_text(PROTO.read_text().replace("waited_ms = 2", "waited_ms = 4"))
    assert not is_fresh(tmp_path / PROTO.name)


def test_messages_have_the_standard_wire_form():
    reply = Schema(PROTO).message("AcquireResponse")(success=True, waited_ms=2)
    assert reply.SerializeToString() == b"\x08\x01\x10\x02"


def test_the_default_pool_stays_free_for_upstreams_own_code():
    Schema(PROTO)
    with pytest.raises(KeyError):
        descriptor_pool.Default().FindMessageTypeByName(f"{PACKAGE}.AcquireRequest")


def test_a_stub_reaches_a_handler(tmp_path):
    schema = Schema(PROTO)

    class Orchestrator:
        def Acquire(self, request, context):
            return schema.message("AcquireResponse")(waited_ms=len(request.job_id))

    address = f"unix:{tmp_path}/s"
    server = grpc.server(ThreadPoolExecutor(1), handlers=[schema.handler(SERVICE, Orchestrator())])
    server.add_insecure_port(address)
    server.start()
    try:
        with grpc.insecure_channel(address) as channel:
            stub = schema.stub(SERVICE, channel)
            assert stub.Acquire(schema.message("AcquireRequest")(job_id="abc"), timeout=10).waited_ms == 3
            assert channel.unary_unary(f"/{PACKAGE}.{SERVICE}/Acquire")(b"\x0a\x01a", timeout=10) == b"\x10\x01"
            with pytest.raises(grpc.RpcError) as refusal:
                stub.Yield(schema.message("YieldRequest")(), timeout=10)
            assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED
    finally:
        server.stop(None)
