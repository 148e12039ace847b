import json
import math

import pytest
from omegaconf import OmegaConf

from verl_compat.trainer import curves
from verl_compat.trainer.curves import Curve


def lines(file):
    return [json.loads(line) for line in file.read_text().splitlines()]


def write(file, steps, value, **options):
    curve = Curve(file, **options)
    for step in steps:
        curve.add({"loss": value}, step)
    curve.close()


@pytest.fixture
def file(tmp_path):
    return tmp_path / "job" / "metrics.jsonl"


def test_a_step_has_one_line_of_strict_json(file):
    curve = Curve(file)
    curve.add({"val": 3})
    curve.add({"loss": math.nan, "long": 0.123456789, "table": [1], "name": "a"}, 1)
    curve.add({"long": 1})
    curve.close()
    assert lines(file) == [{"step": 0, "val": 3}, {"step": 1, "loss": None, "long": 1}]


def test_a_resume_takes_the_steps_after_its_checkpoint_again_and_keeps_the_old_file(file):
    write(file, [1, 2, 3], 1)
    with file.open("a") as stream:
        stream.write('{"step": 4, "lo')
    before = file.read_bytes()

    curve = Curve(file, file, 2)
    curve.add({"val": 5})
    curve.add({"loss": 2}, 3)
    curve.close()

    assert lines(file) == [{"step": 1, "loss": 1}, {"step": 2, "loss": 1, "val": 5}, {"step": 3, "loss": 2}]
    assert file.with_name("metrics.1.jsonl").read_bytes() == before


def test_a_resume_that_drops_nothing_leaves_one_file(file):
    write(file, [1, 2], 1)
    write(file, [3], 2, earlier=file, resumed_step=2)
    assert [line["step"] for line in lines(file)] == [1, 2, 3]
    assert list(file.parent.iterdir()) == [file]


def test_a_resume_into_another_folder_brings_the_curve(file, tmp_path):
    write(file, [1, 2, 3], 1)
    write(other := tmp_path / "metrics.jsonl", [2], 2, earlier=file, resumed_step=1)
    assert [line["loss"] for line in lines(other)] == [1, 2]
    assert len(lines(file)) == 3


def test_two_jobs_in_one_folder_neither_mix_nor_erase(file):
    first = Curve(file)
    first.add({"loss": 1}, 1)
    write(file, [1], 2)
    first.add({"loss": 1}, 2)
    first.close()
    assert [line["loss"] for line in lines(file)] == [2]
    assert [line["loss"] for line in lines(file.with_name("metrics.1.jsonl"))] == [1, 1]


def test_a_folder_that_cannot_be_written_does_not_end_the_job(file, caplog):
    file.parent.write_text("a file")
    write(file, [1, 2], 1)
    assert caplog.text.count("cannot be written") == 1


@pytest.mark.verl
@pytest.mark.parametrize("val_only", [False, True])
def test_verls_loggers_fill_the_curve_and_go_on_after_a_resume(file, tmp_path, monkeypatch, val_only):
    import numpy
    import torch
    from verl.utils.tracking import Tracking

    monkeypatch.setenv("VERL_FILE_LOGGER_ROOT", str(tmp_path))
    trainer = {"default_local_dir": str(file.parent), "resume_mode": "auto", "val_only": val_only}
    log = tmp_path / "project" / "name.jsonl"

    def job(steps, value):
        with curves.kept(OmegaConf.create({"trainer": trainer}), from_logger=True):
            tracker = Tracking("project", "name", ["file"])
            for step in steps:
                tracker.log(data={"n": numpy.int32(value), "t": torch.tensor(0.5), "a": numpy.ones(2)}, step=step)
            # As a killed job would leave it.
            return lines(log)

    job([1, 2, 3], 1)
    file.parent.mkdir(exist_ok=True)
    file.with_name("latest_checkpointed_iteration.txt").write_text("2")

    assert job([3, 4], 2) == [
        {"step": step, "data": {"n": n, "t": 0.5, "a": [1, 1]}} for step, n in enumerate([1, 1, 2, 2], start=1)
    ]
    if val_only:
        assert not file.exists()
    else:
        assert lines(file) == [{"step": step, "n": n, "t": 0.5} for step, n in enumerate([1, 1, 2, 2], start=1)]
