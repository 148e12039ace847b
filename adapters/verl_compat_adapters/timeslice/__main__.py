"""The command that frees the lock of a job that was killed."""

from contextlib import suppress

import click
import grpc

from verl_compat import VerlCompatError
from verl_compat_adapters.timeslice import leaving
from verl_compat_adapters.timeslice.client import Client
from verl_compat_adapters.timeslice.lock import GroupLock
from verl_compat_adapters.timeslice.settings import Settings, read_settings
from verl_compat_adapters.timeslice.status import ON_THE_GPUS, State, delete_pods_command

_PATIENCE, _PATIENCE_WITH_WAIT = 5, 60


@click.command()
@click.option("--wait", is_flag=True, help="If the job may be in the queue, wait for its turn and pass it on.")
def main(wait: bool) -> None:
    """Give back the lock of a job that was killed. Reads that job's TIMESLICE_* variables."""
    try:
        settings = read_settings()
        if wait:
            leaving.pass_turn(Client(settings), _PATIENCE_WITH_WAIT)
        elif not _free(settings):
            raise click.ClickException(f"Another job holds group {settings.group!r}, so nothing was done.")
    except VerlCompatError as error:
        raise click.ClickException(str(error)) from None
    click.echo(f"Job {settings.job!r} does not hold group {settings.group!r} any more.")
    with suppress(grpc.RpcError):
        if Client(settings).status().is_in(settings.job, *ON_THE_GPUS, State.FAULTED):
            click.echo(f"Its pods fault the group until you run: {delete_pods_command(settings.job)}")


def _free(settings: Settings) -> bool:
    ids = settings.job, leaving.empty_turn_of(settings.job)
    return any(GroupLock(settings._replace(job=job), _PATIENCE, _PATIENCE).release() for job in ids)


if __name__ == "__main__":
    main()
