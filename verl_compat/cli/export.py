"""``verl-compat export``."""

from __future__ import annotations

from typing import Literal

import click

from verl_compat.exporting import stages


@click.command()
@click.argument("checkpoint")
@click.argument("folder")
@click.option(
    "--lora", type=click.Choice(stages.LORA), default="merge", help="Merge LoRA in (default), or write only it."
)
@click.option("--dtype", type=click.Choice(stages.DTYPES), help="By default no weight is rounded.")
@click.option("--lora-alpha", type=float, help="The job's lora_alpha, if the checkpoint does not record it.")
@click.option("--base-model", metavar="MODEL", help="The model that the job started from, if it is needed.")
def command(
    checkpoint: str,
    folder: str,
    lora: Literal["merge", "adapter"],
    dtype: str | None,
    lora_alpha: float | None,
    base_model: str | None,
) -> None:
    """Write a checkpoint as a Hugging Face model.

    CHECKPOINT is a global_step_N folder of any release, and FOLDER is new or empty. Needs no Ray and no GPU.
    """
    click.echo(stages.export(checkpoint, folder, lora=lora, dtype=dtype, lora_alpha=lora_alpha, base_model=base_model))
