"""`like` gives a release's own numbers on every other, and the harness finds where two runs part.

`data/parity` holds what 0.6.1 and 0.9.1 log by themselves. A test here records each again on that release.
"""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import verl_compat
from verl_compat import ConfigError
from verl_compat.testing import compare_runs, plot_runs, record_run, untamed_job
from verl_compat.testing.parity.comparison import differing_metrics

OWN_NUMBERS = Path(__file__).parents[1] / "data/parity"


def differences(steps, release):
    own = json.loads((OWN_NUMBERS / f"{release}.json").read_text())
    assert all(expected.keys() <= step.keys() for expected, step in zip(own, steps, strict=True))
    return list(differing_metrics(own, steps, tolerance=0.02))


@pytest.mark.cluster
@pytest.mark.parametrize(
    "like",
    [
        pytest.param("0.6.1", marks=pytest.mark.sampled("0.9.1")),
        pytest.param("0.9.1", marks=pytest.mark.sampled("0.6.1", "0.8.0")),
    ],
)
def test_like_gives_that_releases_numbers(cpu_cluster, tmp_path, like):
    steps = record_run(untamed_job(tmp_path, f"+verl_compat.like={like}"), tmp_path / "record")

    assert differences(steps, like) == []


@pytest.mark.cluster
@pytest.mark.sampled("0.6.1")
def test_with_installed_a_release_keeps_its_own_numbers(cpu_cluster, tmp_path):
    release, recorded = verl_compat.detect().release, {"0.6.1", "0.9.1"}

    steps = record_run(untamed_job(tmp_path, "+verl_compat.like=installed"), tmp_path / "record")

    for other in recorded:
        assert bool(differences(steps, other)) == (other != release)
    assert compare_runs(tmp_path / "record", tmp_path / "record").weight_distance == 0


@pytest.fixture
def written(tmp_path):
    def write(name, steps, files=()):
        folder = tmp_path / name
        (folder / "files").mkdir(parents=True)
        (folder / "run.json").write_text(json.dumps({"verl": "0.9.1", "like": None, "model": "gone"}))
        (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(step)}\n" for step in steps))
        for file, text in dict(files).items():
            (folder / "files" / file).write_text(text)
        return folder

    return write


def test_the_report_starts_with_the_first_step_and_key_that_differ(written):
    same = {"actor/lr": 1e-6, "actor/grad_norm": 1.0, "timing_s/step": 1.0}
    first = written(
        "a", [same] * 3, {"1.jsonl": '{"uid": "x", "output": 1}\n{"a": 2}\n', "config.json": "{}", "old.pt": ""}
    )
    second = written(
        "b",
        [{**same, "actor/grad_norm": 1.019, "timing_s/step": 9, "new": 1}, {**same, "actor/lr": 2e-6}],
        {"1.jsonl": '{"a": 2}\n{"uid": "y", "output": 1}\n', "config.json": '{"rope_theta": 1}'},
    )

    comparison = compare_runs(first, second)

    assert not comparison
    assert comparison.differences == [(2, "actor/lr", 1e-6, 2e-6), (3, "number of steps", 3, 2)]
    assert str(comparison).splitlines()[1] == "First at step 2, actor/lr: 1e-06 and 2e-06"
    assert (comparison.keys_in_one, comparison.files_in_one) == (["new"], ["old.pt"])
    assert comparison.files_that_differ == ["config.json"]
    assert "weights were not compared" in str(comparison)


def test_the_command_compares_and_plots(written, tmp_path):
    first, second = written("a", [{"actor/grad_norm": 1.0}]), written("b", [{"actor/grad_norm": 2.0}])

    def status(*arguments):
        return subprocess.run([sys.executable, "-m", "verl_compat.testing.parity", "compare", *arguments]).returncode

    assert [status(first, first), status(first, second, "--plot", tmp_path / "c.svg"), status(first, tmp_path)] == [
        0,
        1,
        2,
    ]
    assert "actor/grad_norm" in (tmp_path / "c.svg").read_text()
    with pytest.raises(ConfigError, match="keys to plot"):
        plot_runs([first], tmp_path / "d.png", keys=["nothing"])


@pytest.mark.verl
def test_weights_get_a_distance_only_if_all_of_them_were_compared(written, tmp_path):
    import torch
    from safetensors.torch import save_file

    def record(name, weights):
        folder = written(name, [{}])
        (folder / "run.json").write_text(json.dumps({"verl": "0.9.1", "like": None, "model": str(tmp_path)}))
        (model := folder / "files/checkpoints/global_step_1/actor/huggingface").mkdir(parents=True)
        save_file({key: torch.full((1,), value) for key, value in weights.items()}, model / "model.safetensors")
        return folder

    name = "model.embed_tokens.weight"
    save_file({name: torch.zeros(1)}, tmp_path / "model.safetensors")
    first = record("first", {name: 4.0})

    assert compare_runs(first, record("tied", {name: 3.0, "lm_head.weight": 3.0})).weight_distance == 0.25
    assert not compare_runs(first, record("diverged", {name: float("nan")}))
    for pair in [
        (first, record("more", {name: 4.0, "lora_A": 1.0})),
        (record("peft", {f"base_model.{name}": 1.0}), record("other peft", {f"base_model.{name}": 2.0})),
    ]:
        assert not (comparison := compare_runs(*pair))
        assert comparison.weight_distance is None
        assert "weights were not compared" in str(comparison)
