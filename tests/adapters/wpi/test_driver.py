"""The embedded driver and the client, with no torch."""

import mmap
import os
import signal
import socket
import stat

import grpc
import pytest
from click.testing import CliRunner

from verl_compat.cli import main
from verl_compat.errors import ConfigError, WeightSyncError
from verl_compat_adapters.wpi.client import SCHEMA, Capability, DriverClient
from verl_compat_adapters.wpi.plan import Place
from verl_compat_adapters.wpi.settings import Settings

SIZE = 2 << 20


@pytest.fixture
def connect(machine):
    def client(node=0, **settings):
        opened = DriverClient(Settings(**{"socket_dir": str(machine.folder(node)), "timeout": 20, **settings}))
        machine.stack.callback(opened.close)
        return opened

    return client


@pytest.fixture
def call(machine):
    def rpc(method, service="NodeService", **request):
        with grpc.insecure_channel(f"unix:{machine.folder()}/wpi-grpc.sock") as channel:
            message = SCHEMA.message(f"{method}Request")(**request)
            return getattr(SCHEMA.stub(service, channel), method)(message, timeout=10)

    return rpc


def staged(client, gpu=0, claim="claim"):
    client.stage(f"{claim}{gpu or ''}", "b", SIZE, gpu)
    _, descriptor = client.open_buffer("b", gpu)
    with open(descriptor, "r+b") as file:
        return mmap.mmap(file.fileno(), SIZE)


def test_requests_have_the_real_drivers_wire_form():
    stage = {
        "claim_id": "c",
        "buffer_id": "b",
        "source_path": "p",
        "size_bytes": 4,
        "shard_index": 5,
        "total_shards": 6,
    }
    assert SCHEMA.message("NodeStageWeightRequest")(**stage).SerializeToString() == (
        b"\x0a\x01c\x12\x01b\x1a\x01p\x20\x04\x28\x05\x30\x06"
    )
    part = {"target_node_id": "n", "shard_index": 2, "offset_bytes": 3, "length_bytes": 4, "target_gpu_id": 5}
    propagate = {"buffer_id": "b", "target_node_ids": ["n"], "mode": "SCATTER", "shard_assignments": [part]}
    assert SCHEMA.message("NodePropagateRequest")(**propagate).SerializeToString() == (
        b"\x0a\x01b\x12\x01n\x20\x01\x2a\x0b\x0a\x01n\x10\x02\x18\x03\x20\x04\x28\x05"
    )


def test_identity_and_the_staging_probe(machine, call):
    machine.start()
    with grpc.insecure_channel(f"unix:{machine.folder()}/wpi-grpc.sock") as channel:
        answer = channel.unary_unary("/wpi.v1alpha1.IdentityService/GetPluginInfo")(b"", timeout=10)
    assert answer.startswith(b"\x0a\x0awpi-driver")
    call("NodeStageWeight", claim_id="c", buffer_id="b", size_bytes=SIZE, shard_index=-1)
    assert call("NodeRegisterWeight", buffer_id="b").dma_buf_handle
    call("NodeUnstageWeight", claim_id="c")
    call("NodeUnstageWeight", claim_id="unknown")
    with pytest.raises(grpc.RpcError) as refusal:
        call("NodeRegisterWeight", buffer_id="b")
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND


def test_propagate_copies_the_asked_bytes_to_other_nodes_and_gpus(machine, connect):
    machine.start(0)
    machine.start(1)
    source, other_gpu, other_node = staged(connect(0)), staged(connect(0), 1), staged(connect(1), 2)
    source[:6] = b"weight"
    connect(0).propagate("b__shard_0", [Place("127.0.0.1", 1), Place("127.0.0.2", 2)], 4)
    assert other_gpu[:6] == other_node[:6] == b"weig\0\0"


@pytest.mark.parametrize(
    ("target", "length", "words"),
    [
        (Place("127.0.0.1", 0), 2, "is its own target"),
        (Place("127.0.0.1", 5), 2, "b__shard_5 is not staged"),
        (Place("127.0.0.1", 1), SIZE + 2, "the transfer ends at"),
        (Place("127.0.0.2", 0), 2, "the driver of 127.0.0.2"),
    ],
)
def test_propagate_refuses(machine, connect, target, length, words):
    machine.start()
    client = connect()
    staged(client), staged(client, 1)
    with pytest.raises(WeightSyncError, match=words):
        client.propagate("b__shard_0", [target], length)


@pytest.mark.parametrize(
    "change", [{"buffer_id": "a/b"}, {"buffer_id": "x" * 200}, {"size_bytes": 0}, {"size_bytes": 2 * SIZE}]
)
def test_stage_refuses(machine, call, change):
    machine.start()
    request = {"buffer_id": "b", "size_bytes": SIZE, "shard_index": -1}
    call("NodeStageWeight", claim_id="first", **request)
    with pytest.raises(grpc.RpcError):
        call("NodeStageWeight", claim_id="second", **{**request, **change})
    assert machine.claims() == {"first"}


def test_a_silent_client_blocks_no_other(machine, connect):
    machine.start()
    staged(connect())[:2] = b"hi"
    with socket.socket(socket.AF_UNIX) as silent:
        silent.connect(str(machine.folder() / "b__shard_0.sock"))
        assert staged(connect(), claim="other")[:2] == b"hi"


def test_a_buffer_and_its_sockets_go_with_the_last_claim(machine, connect):
    driver, client = machine.start(), connect()
    staged(client, claim="first")[:2] = b"hi"
    client.stage("second", "b", SIZE, 0)
    notices = client.listen("b__shard_0")
    client.unstage("first")
    assert staged(client, claim="third")[:2] == b"hi"
    client.unstage("second"), client.unstage("third")
    assert not driver.buffers and not list(machine.folder().glob("b_*"))
    machine.wait_until(lambda: notices.hung_up)
    with pytest.raises(WeightSyncError, match=r"No descriptor came from .*b__shard_0\.sock within 0\.2 s"):
        connect(timeout=0.4).open_buffer("b", 0)


def test_capabilities_and_the_path_of_a_claim(machine, connect, call):
    machine.start()
    client = connect()
    client.greet()
    assert client.capabilities == {Capability.ANY_TARGETS}
    upstream = SCHEMA.message("GetPluginCapabilitiesResponse").FromString(b"\x0a\x02\x08\x02")
    assert [entry.capability for entry in upstream.capabilities] == [Capability.ON_THE_FLY_RESHAPING]
    staged(client)
    assert call("NodeTranslateAndMap", claim_id="claim").device_path == str(machine.folder() / "b__shard_0.sock")
    with pytest.raises(grpc.RpcError, match="no buffer has the claim"):
        call("NodeTranslateAndMap", claim_id="other")


def test_the_sockets_of_a_killed_driver_are_removed_and_no_others(machine, connect):
    process = machine.start_process()
    staged(connect())
    process.kill()
    process.wait()
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(str(machine.folder() / "other.sock"))
    machine.start()
    assert {path.name for path in machine.folder().iterdir()} == {"other.sock", "wpi-grpc.sock", "wpi-peer.sock"}


def test_the_client_finds_a_driver_on_a_port(machine, connect, monkeypatch):
    port = machine.start(port=0).port
    monkeypatch.delenv("WPI_FORCE_UNIX_SOCKET")
    connect(1, driver_port=port).stage("by port", "b", SIZE, 0)
    monkeypatch.setenv("WPI_DRIVER_ADDRESS", f"127.0.0.1:{port}")
    connect(1).stage("by address", "b", SIZE, 0)
    assert machine.claims() == {"by port", "by address"}


def test_a_second_driver_in_one_folder_is_refused(machine, connect):
    machine.start()
    with pytest.raises(ConfigError, match="already serves"):
        machine.start()
    staged(connect())


def test_the_command_serves_and_cleans_up(machine, connect):
    process = machine.start_process()
    assert stat.S_IMODE(os.stat(machine.folder()).st_mode) == 0o700
    staged(connect())
    process.send_signal(signal.SIGTERM)
    assert process.wait(20) == 0
    assert not list(machine.folder().iterdir())


@pytest.mark.parametrize(("arguments", "words"), [([], "--socket-dir"), (["--socket-dir=d", "--peer=x"], "NODE=DIR")])
def test_the_command_refuses_a_wrong_call(arguments, words):
    result = CliRunner().invoke(main, ["wpi-driver", *arguments])
    assert (result.exit_code, words in result.output) == (2, True)


def test_the_sockets_are_private_in_a_folder_that_is_not(machine, connect):
    machine.folder().mkdir()
    machine.folder().chmod(0o755)
    machine.stack.callback(os.umask, os.umask(0))
    machine.start()
    staged(connect())
    modes = [path.stat().st_mode & 0o077 for path in machine.folder().glob("*.sock")]
    assert (modes, os.umask(0)) == ([0] * 4, 0)


@pytest.mark.parametrize(("mode", "is_ours"), [(0o775, True), (0o1777, True), (0o755, False)])
def test_a_folder_where_others_could_replace_the_sockets_is_refused(machine, monkeypatch, mode, is_ours):
    machine.folder().mkdir()
    machine.folder().chmod(mode)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + (not is_ours))
    with pytest.raises(ConfigError, match="other users can write"):
        machine.start()
    assert not list(machine.folder().iterdir())


def test_each_buffer_is_mapped_once_for_all_its_copies(machine, connect, monkeypatch):
    mapped, real = [], mmap.mmap
    monkeypatch.setattr(mmap, "mmap", lambda *arguments: mapped.append(arguments) or real(*arguments))
    machine.start(0), machine.start(1)
    sender, home, away = connect(0), machine.NODES[0], machine.NODES[1]
    for client, gpu in ((sender, 0), (sender, 1), (connect(1), 0)):
        client.stage(f"claim {gpu}", "b", SIZE, gpu)
    for _ in range(5):
        sender.propagate("b__shard_0", [Place(home, 1), Place(away, 0)], SIZE)
    # The three buffers, and the source once more in the other driver.
    assert len(mapped) == 4
