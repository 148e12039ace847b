"""A shuffled job, saved in mid-epoch by one release and resumed by another.

nox runs the releases oldest first, so each leaves its half of the job under `.cache/` for a later one.
"""

import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import shuffled_job
from shuffled_job import PEAK_RATE, ROWS, STEPS

import verl_compat

pytestmark = pytest.mark.cluster

CACHE = Path(__file__).parents[2] / ".cache/resume"
CHECKPOINT = f"checkpoints/global_step_{STEPS // 2}"


def saved_by(release):
    if not (CACHE / release / "saved").exists():
        pytest.skip(f"needs the checkpoint that the tests of {release} leave")
    return CACHE / release


def python_of(release):
    """The environment beside this one whose name has that release in place of ours."""
    ours, folder = verl_compat.detect().release, Path(sys.prefix)
    name = folder.name.replace(ours, release).replace(ours.replace(".", "-"), release.replace(".", "-"))
    python = folder.with_name(name) / "bin/python"
    if name == folder.name or not python.exists():
        pytest.skip(f"needs the environment of {release} beside this one")
    return python


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def check_halves(first, second):
    def noted(folder, name):
        return json.loads((folder / f"{name}.json").read_text())

    rows = Counter(int(row) for folder in (first, second) for row in (folder / "rows").read_text().split())
    assert rows == dict.fromkeys(range(ROWS), 2), "each row has two responses"
    assert max(map(int, (first / "rows").read_text().split())) >= ROWS // 2, "the data is shuffled"
    assert noted(second, "first") == noted(first, "last")
    assert len({noted(*state)["weights"] for state in [(first, "first"), (first, "last"), (second, "last")]}) == 3
    assert noted(second, "last")["updates"] == STEPS
    assert noted(second, "last")["rate"] == pytest.approx(PEAK_RATE * STEPS / 8)
    model = json.loads((second / f"checkpoints/global_step_{STEPS}/actor/huggingface/config.json").read_text())
    assert "rope_theta" in model, "transformers 4 reads only this"


@pytest.mark.sampled("0.6.1", "0.7.1", "0.8.0")
def test_half_an_epoch_is_saved(cpu_cluster):
    folder = CACHE / verl_compat.detect().release
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)

    shuffled_job.train(folder)

    assert len(set((folder / "rows").read_text().split())) == ROWS // 2
    assert (folder / CHECKPOINT / "data.pt").is_file()


@pytest.mark.sampled("0.9.1")
@pytest.mark.parametrize("release", ["0.6.1", "0.7.1"])
def test_this_release_resumes_another(release, cpu_cluster, tmp_path):
    first = saved_by(release)
    before = contents(first)

    shuffled_job.train(tmp_path, first / CHECKPOINT)

    check_halves(first, tmp_path)
    assert contents(first) == before


@pytest.mark.full
def test_an_old_release_resumes_this_one(shared_cluster, tmp_path):
    python, first = python_of("0.6.1"), saved_by(verl_compat.detect().release)
    shared_cluster.stop()

    subprocess.run([python, shuffled_job.__file__, tmp_path, first / CHECKPOINT], check=True, timeout=600)

    check_halves(first, tmp_path)


@pytest.mark.full
def test_a_fully_async_job_resumes_with_the_prompts_that_were_on_their_way(cpu_cluster, tiny_job, tmp_path):
    if not verl_compat.has("fully_async"):
        pytest.skip("this wheel has no fully async trainer")

    class Noting(verl_compat.Trainer):
        def on_train_begin(self):
            update = self.native._fit_update_actor

            def note_and_update(batch):
                with (tmp_path / "rows").open("a") as rows:
                    print(*batch.batch["token_level_scores"].sum(-1).int().tolist(), file=rows)
                return update(batch)

            self.native._fit_update_actor = note_and_update

        def on_step_end(self, step, metrics):
            if step == 2:
                raise InterruptedError

    def row_number(extra_info, **_):
        return float(extra_info["index"])

    config = tiny_job(
        "data.shuffle=true",
        "data.train_batch_size=16",
        "actor_rollout_ref.rollout.n=2",
        "trainer.total_training_steps=4",
        "trainer.save_freq=2",
        "async_training.staleness_threshold=0.5",
    )
    with pytest.raises(InterruptedError):
        verl_compat.run(config, Noting, "fully_async", reward=row_number)
    verl_compat.run(config, Noting, "fully_async", reward=row_number)

    assert Counter(map(int, (tmp_path / "rows").read_text().split())) == dict.fromkeys(range(64), 2)
