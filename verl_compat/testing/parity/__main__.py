"""``python -m verl_compat.testing.parity``."""

from __future__ import annotations

from pathlib import Path

import click

from verl_compat.errors import VerlCompatError
from verl_compat.testing import compare_runs, cpu_cluster, plot_runs, record_run, untamed_job


@click.group()
def main() -> None:
    """Record `untamed_job` on the installed verl, and compare records."""


@main.command()
@click.argument("folder", type=click.Path(file_okay=False, path_type=Path))
@click.argument("overrides", nargs=-1)
def record(folder: Path, overrides: tuple[str, ...]) -> None:
    """Train `untamed_job` on the CPU. Its model and data go into a folder beside FOLDER."""
    with cpu_cluster(gpus=2):
        record_run(untamed_job(folder.resolve().with_name(f"{folder.resolve().name}.job"), *overrides), folder)


@main.command()
@click.argument("folders", nargs=2, type=click.Path(exists=True, file_okay=False))
@click.option("--tolerance", default=0.02, show_default=True, help="Relative, for each metric.")
@click.option("--plot", type=click.Path(dir_okay=False), help="Draw the curves into this picture.")
def compare(folders: tuple[str, str], tolerance: float, plot: str | None) -> None:
    """Print the first step and key that differ. The exit status is 1 if any do."""
    click.echo(comparison := compare_runs(*folders, tolerance=tolerance))
    if plot:
        plot_runs(folders, plot)
    raise SystemExit(0 if comparison else 1)


if __name__ == "__main__":
    try:
        main()
    except VerlCompatError as error:
        click.echo(f"Error: {error}", err=True)
        raise SystemExit(2) from None
