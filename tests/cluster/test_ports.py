import socket

import pytest

from verl_compat.cluster.ports import get_free_port, get_held_port


def test_the_port_is_released_unless_the_socket_is_asked_for():
    port, holder = get_free_port("127.0.0.1")
    assert holder is None
    socket.create_server(("127.0.0.1", port)).close()
    port, holder = get_free_port("127.0.0.1", with_alive_sock=True)
    with holder:
        assert holder.getsockname() == ("127.0.0.1", port)


def test_under_the_old_contract_a_server_binds_beside_the_live_socket():
    port, holder = get_held_port("127.0.0.1")
    with holder, socket.create_server(("127.0.0.1", port), reuse_port=True) as server:
        assert server.getsockname() == holder.getsockname()


def test_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    with get_held_port("::1")[1] as holder:
        assert holder.family == socket.AF_INET6
