"""``verl-compat wpi-driver``"""

from __future__ import annotations

import signal
import threading
from pathlib import Path

import click

from .settings import apply_logging_level, require_grpc


def _peers(context: click.Context, parameter: click.Parameter, values: tuple[str, ...]) -> dict[str, Path]:
    peers = {}
    for value in values:
        node, _, folder = value.partition("=")
        if not node or not folder:
            raise click.BadParameter(f"{value!r} is not NODE=DIR")
        peers[node] = Path(folder).expanduser()
    return peers


@click.command("wpi-driver")
@click.option(
    "--socket-dir",
    required=True,
    type=click.Path(file_okay=False, path_type=Path),
    help="The folder for the driver's sockets. Give the same one as engine_kwargs.wpi.socket_dir.",
)
@click.option(
    "--memory",
    type=click.Choice(["auto", "host", "cuda"]),
    default="auto",
    show_default=True,
    help="Where buffers live. auto means cuda on a machine with an NVIDIA GPU.",
)
@click.option("--port", type=click.IntRange(0, 65535), help="Also serve gRPC on this port of 127.0.0.1.")
@click.option(
    "--peer",
    "peers",
    multiple=True,
    metavar="NODE=DIR",
    callback=_peers,
    help="Another driver on this machine, which stands for the node whose WPI_NODE_IP is NODE.",
)
def command(socket_dir: Path, memory: str, port: int | None, peers: dict[str, Path]) -> None:
    """Serve WPI weight buffers on this machine, without Kubernetes."""
    require_grpc()
    from .driver import Driver
    from .driver_memory import choose_memory

    apply_logging_level()
    stopped, chosen = threading.Event(), choose_memory(memory)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stopped.set())
    with Driver(socket_dir.expanduser(), chosen, peers, port) as driver:
        tcp = "" if driver.port is None else f" and on 127.0.0.1:{driver.port}"
        click.echo(f"Serving WPI buffers in {chosen.name} memory in {driver.folder}{tcp}")
        # A signal that reaches one of gRPC's threads does not end an untimed wait.
        while not stopped.wait(0.2):
            pass
