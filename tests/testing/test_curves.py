import json

import pytest

from verl_compat import ConfigError
from verl_compat.testing import following, plot_runs, read_curve


def write(folder, *lines, end=""):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines) + end)
    return folder


def test_a_curve_is_read_while_it_is_written(tmp_path):
    write(tmp_path, {"step": 2, "a": 1}, {"step": 1, "a": 0}, {"step": 2, "b": 2}, end='{"step": 3, "a"')
    assert read_curve(tmp_path) == [{"step": 1, "a": 0}, {"step": 2, "a": 1, "b": 2}]


def test_a_missing_or_damaged_curve_is_named(tmp_path):
    with pytest.raises(ConfigError, match="has no metrics"):
        read_curve(tmp_path)
    with pytest.raises(ConfigError, match="Line 2"):
        read_curve(write(tmp_path, {"step": 1}, end="oops\n{}\n"))


def test_following_shows_only_the_steps_of_this_job(tmp_path):
    def step(number, seconds):
        return {"step": number, "training/global_step": number, "timing_s/step": seconds}

    write(tmp_path, step(1, 0.1), step(2, 0.2))
    shown = []
    with following(tmp_path, shown.append):
        write(tmp_path, {"step": 0, "val": 1}, step(1, 0.1), step(2, 0.3), step(3, 0.4))
    assert shown == [step(2, 0.3), step(3, 0.4)]


def test_the_folders_of_any_jobs_are_drawn(tmp_path):
    pytest.importorskip("matplotlib", reason="needs the testing extra")
    sft = write(tmp_path / "_sft$_$/out", {"step": 0, "val/loss": 2}, {"step": 1, "train/loss": None})
    rl = write(tmp_path / "rl/out", {"step": 7, "val-core/sums/acc/mean@1": 0.5})

    plot_runs([sft, rl], picture := tmp_path / "curves.svg")

    for text in ("val/loss", "train/loss", "val-core/sums/acc/mean@1", "rl/out", "_sft"):
        assert text in picture.read_text()
