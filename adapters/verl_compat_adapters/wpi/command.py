"""``verl-compat wpi-driver``"""

from __future__ import annotations

from pathlib import Path

import click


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
    from .driver_main import serve  # here, so that `verl-compat --help` stays quick

    serve(socket_dir.expanduser(), memory, peers, port, click.echo)
