"""Draws the manual's picture: one GRPO job on two releases, with verl's own maths and with ours.

python benchmarks/curves.py record runs    # once with each verl
python benchmarks/curves.py draw runs docs/curves.png
"""

import argparse
import json
import tempfile
from pathlib import Path

import verl_compat
from verl_compat.testing import cpu_cluster, record_run, untamed_job

# Releases also shuffle in different orders. Without shuffling, all runs train on the same responses in each step.
JOB = ["critic.enable=false", "data.shuffle=false", "trainer.total_training_steps=10"]
ROWS = {"installed": "verl's own maths", "stable": "verl_compat"}
KEYS = ("actor/grad_norm", "actor/pg_loss", "actor/kl_loss")


def record(folder):
    with cpu_cluster(gpus=2), tempfile.TemporaryDirectory() as files:
        for like in ROWS:
            config = untamed_job(files, *JOB, f"+verl_compat.like={like}")
            record_run(config, folder / verl_compat.detect().release / like)


def draw(folder, picture):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 5), layout="constrained")
    panels = figure.subplots(len(ROWS), len(KEYS), sharex=True, sharey="col")
    releases = sorted(path for path in folder.iterdir() if path.is_dir())
    for row, (like, title) in zip(panels, ROWS.items(), strict=True):
        row[0].set_ylabel(title, fontsize="large")
        for release, style in zip(releases, ("o-", "x--"), strict=True):
            steps = [json.loads(line) for line in (release / like / "metrics.jsonl").read_text("utf-8").splitlines()]
            for panel, key in zip(row, KEYS, strict=True):
                values = [step[key] for step in steps]
                panel.plot(range(1, len(values) + 1), values, style, fillstyle="none", label=f"verl {release.name}")
    for top, bottom, key in zip(*panels, KEYS, strict=True):
        top.set_title(key)
        bottom.set_xlabel("step")
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    figure.savefig(picture, dpi=110)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("action", choices=["record", "draw"])
    parser.add_argument("folder", type=Path, help="holds the records of two releases")
    parser.add_argument("picture", nargs="?", default="curves.png")
    args = parser.parse_args()
    if args.action == "record":
        record(args.folder)
    else:
        draw(args.folder, args.picture)
