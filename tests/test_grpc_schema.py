from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from verl_compat._grpc_schema import Schema

PROTO = """
syntax = "proto3";
package shop.v1;  // a comment
enum Size { SMALL = 0; LARGE = 1; }
message Item { string name = 1; Size size = 2; }
message Order {
  repeated Item items = 1;
  int32 table = 3;
}
message Bill { uint64 cents = 1; }
service Counter {
  rpc Buy(Order) returns (Bill);
  rpc Refund(Order) returns (Bill);
}
"""


def schema_of(text, folder):
    (folder / "shop.proto").write_text(text)
    return Schema(folder / "shop.proto")


def test_messages_have_the_standard_wire_form(tmp_path):
    order = schema_of(PROTO, tmp_path).message("Order")(items=[{"name": "a", "size": "LARGE"}], table=2)
    assert order.SerializeToString() == b"\x0a\x05\x0a\x01a\x10\x01\x18\x02"


def test_a_stub_reaches_a_handler(tmp_path):
    schema = schema_of(PROTO, tmp_path)

    class Counter:
        def Buy(self, request, context):
            return schema.message("Bill")(cents=100 * len(request.items))

    address = f"unix:{tmp_path}/s"
    server = grpc.server(ThreadPoolExecutor(1), handlers=[schema.handler("Counter", Counter())])
    server.add_insecure_port(address)
    server.start()
    try:
        with grpc.insecure_channel(address) as channel:
            stub, order = schema.stub("Counter", channel), schema.message("Order")(items=[{}, {}])
            assert stub.Buy(order, timeout=10).cents == 200
            assert channel.unary_unary("/shop.v1.Counter/Buy")(b"\x0a\x00", timeout=10) == b"\x08\x64"
            with pytest.raises(grpc.RpcError) as refusal:
                stub.Refund(order, timeout=10)
            assert refusal.value.code() == grpc.StatusCode.UNIMPLEMENTED
    finally:
        server.stop(None)


@pytest.mark.parametrize("extra", ['import "other.proto";', "message M { map<string, string> tags = 1; }"])
def test_syntax_outside_the_subset_is_refused(tmp_path, extra):
    with pytest.raises(ValueError, match="unsupported"):
        schema_of(PROTO + extra, tmp_path)
