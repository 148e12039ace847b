"""Each protection holds, however a job starts. The tests read the job's console, as its user would."""

import json
import os
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from reward_model import write_reward_model
from sandbox_server import sandbox_server
from trained import logged

import verl_compat
from older_jobs import in_older_spelling
from verl_compat.checkpoints import output_folder
from verl_compat.installed.source import Source

PROGRAMS = Path(__file__).with_name("ways")
RUN = ["-m", "verl_compat", "run"]
WAYS = {
    "run": ["with_run.py"],
    "workers": ["with_workers.py"],
    "main_ppo": [*RUN, "-m", "verl.trainer.main_ppo"],
    "run_ppo": [*RUN, "with_run_ppo.py"],
    "own_runner": [*RUN, "with_own_runner.py"],
    "older": [*RUN, "--from", "0.6.1", "with_own_runner.py"],
}

pytestmark = pytest.mark.cluster


def ways(**sampled):
    marks = {way: pytest.mark.sampled(sampled[way]) if way in sampled else pytest.mark.full for way in WAYS}
    return pytest.mark.parametrize("way", [pytest.param(way, marks=mark) for way, mark in marks.items()])


class Job:
    def __init__(self, way, folder):
        from verl_compat.testing import tiny_overrides

        words = [word.replace("compute_score", "score") for word in tiny_overrides(folder)]
        reward = next(word for word in words if "custom_reward_function.path" in word).partition(".path=")[0]
        words += [f"{reward}.path={PROGRAMS}/faults.py", "actor_rollout_ref.model.external_lib=faults"]
        if way == "older":
            words, reward = in_older_spelling(words, "0.6.1"), "custom_reward_function"
        words += [f"+{reward}.reward_kwargs.folder={folder}"]
        words += ["trainer.total_training_steps=2", "trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1"]
        words += ["trainer.test_freq=2", *[f"hydra.run.dir={folder}"] * (way not in ("run", "workers"))]
        self.command, self.folder, self.saves = [sys.executable, *WAYS[way], *words], folder, folder / "checkpoints"

    def start(self, *more):
        with (self.folder / "console").open("w") as console:
            return subprocess.Popen([*self.command, *more], cwd=PROGRAMS, stdout=console, stderr=subprocess.STDOUT)

    def end(self, process, *, fails=False):
        try:
            process.wait(280)
        finally:
            process.kill()
        self.console = (self.folder / "console").read_text()
        assert bool(process.returncode) == fails, self.console[-6000:]
        return self.console

    @contextmanager
    def while_scoring(self, *more):
        """The job waits in its reward until the block ends, and then runs to its end."""
        (wait := self.folder / "wait").touch()
        process = self.start(*more)
        try:
            while process.poll() is None and not (self.folder / "scoring").exists():
                time.sleep(0.1)
            yield
        finally:
            wait.unlink()
            self.end(process)

    def run(self, *more, fails=False):
        return self.end(self.start(*more), fails=fails)


@pytest.fixture
def job(way, cpu_cluster, tmp_path):
    if way == "older" and not Source("0.6.1").can_be_adapted:
        pytest.skip("this verl still has the legacy workers")
    if way == "own_runner" and verl_compat.detect().release == "0.6.0":
        pytest.skip("this verl's TaskRunner is an actor class, which has no subclasses")
    # Ray's workers import `faults` by its name, and this folder is on their path.
    link = Path(os.environ["VERL_COMPAT_CLUSTER"], "plugins", "faults.py")
    link.symlink_to(PROGRAMS / "faults.py")
    yield Job(way, tmp_path)
    link.unlink()


@ways(older="0.9.1")
def test_a_job_holds_its_folder_saves_for_transformers_4_and_shows_its_last_lines(way, job):
    with job.while_scoring():
        # `Workers` saves where its caller says, and has no output folder.
        if way != "workers":
            with pytest.raises(verl_compat.ConfigError, match="Another job"), output_folder.locked(job.saves, 0):
                pass

    console = job.console
    (saved,) = job.saves.glob("global_step_*/actor/huggingface/config.json")
    assert "rope_theta" in json.loads(saved.read_text())
    if way == "workers":
        assert "SCORED train 7" in console
    else:
        assert logged(console, "training/global_step") == [1, 2]
        assert "Final validation metrics" in console


@ways()
def test_a_finished_job_takes_no_further_step(way, job):
    if way == "workers":
        pytest.skip("the caller's loop counts the steps")
    job.run("trainer.total_training_steps=1")
    assert logged(job.run("trainer.total_training_steps=1"), "training/global_step") == []


@ways()
def test_a_nan_reward_is_refused_with_its_row(job):
    (job.folder / "nan").touch()
    assert "returned nan for row 2 (extra_info.index) of letters" in job.run(fails=True)


@pytest.mark.full
@pytest.mark.parametrize("way", ["run"])
def test_a_fully_async_runner_of_the_programs_own_trains_and_fails_on_a_nan_reward(job):
    if not verl_compat.has("fully_async"):
        pytest.skip("this verl has no fully async trainer")
    job.command[1:2] = [*RUN, "with_own_async_runner.py"]
    settings = ["++rollout.total_rollout_steps=8", "trainer.save_freq=-1"]
    assert logged(job.run(*settings), "critic/score/mean")

    (job.folder / "nan").touch()
    assert "returned nan for row 2 (extra_info.index) of letters" in job.run(*settings, fails=True)


@pytest.mark.full
@pytest.mark.parametrize("way", ["run", "own_runner"])
def test_a_pool_that_finds_no_cpus_ends_the_job(job):
    import ray

    # That leaves one for the task runner.
    taken = ray.util.placement_group([{"CPU": ray.available_resources()["CPU"] - 1}])
    ray.get(taken.ready())
    try:
        assert "ConfigError" in job.run(fails=True)
    finally:
        ray.util.remove_placement_group(taken)


@ways()
def test_a_worker_that_dies_in_a_save_ends_the_job_and_leaves_the_last_checkpoint(way, job):
    (job.folder / "die").touch()
    console = job.run(fails=True)
    assert ("ActorDiedError" if way == "workers" else "The job cannot go on, since its WorkerDict") in console
    assert list(job.saves.glob("global_step_1/actor/model_*.pt"))
    if way == "workers":
        return
    tracker = job.saves / "latest_checkpointed_iteration.txt"
    assert tracker.read_text() == "1"

    tracker.write_text("7")
    assert str(job.saves / "global_step_1") in job.run(fails=True)


@pytest.mark.full
@pytest.mark.parametrize("way", ["main_ppo"])
def test_a_trainer_that_run_does_not_have_trains_on_a_queue_of_its_own(job):
    if "use_v1" not in verl_compat.config.build().config.trainer:
        pytest.skip("this verl has no v1 trainer")
    import ray

    with job.while_scoring("trainer.v1.trainer_mode=colocate_async"):
        actors = ray.util.list_named_actors(all_namespaces=True)
    (namespace,) = (actor["namespace"] for actor in actors if actor["name"] == "TransferQueueController")
    assert namespace != "transfer_queue"
    assert logged(job.console, "training/global_step") == [1, 2]
    (saved,) = job.saves.glob("global_step_*/actor/huggingface/config.json")
    assert "rope_theta" in json.loads(saved.read_text())


@pytest.mark.sampled("0.9.1")
@pytest.mark.parametrize("way", ["own_runner"])
def test_a_trainer_of_the_programs_own_gets_other_maths(job):
    if verl_compat.has("legacy_workers"):
        pytest.skip("this verl logs the rate and the losses as 0.6.1 does")
    warm_up = "actor_rollout_ref.actor.optim.lr_warmup_steps=1"
    console = job.run("+verl_compat.like=0.6.1", warm_up, "algorithm.adv_estimator=gae", "trainer.save_freq=-1")
    # The engine workers log the next step's rate, and a total loss that the legacy workers do not have.
    assert logged(console, "actor/lr") == [0, 0.01]
    assert len(logged(console, "actor/pg_loss")) == len(logged(console, "critic/vf_loss")) == 2
    assert logged(console, "actor/loss") == logged(console, "critic/loss") == []
    # Only 0.6.1 logs the work of the responses, which is far more than their lengths.
    assert min(logged(console, "global_seqlen/min")) > 6 * 4096


@pytest.mark.full
@pytest.mark.parametrize("way", ["main_ppo", "own_runner"])
def test_a_reward_model_on_its_own_gpus_is_awake(way, job):
    if verl_compat.detect().release < "0.8.0":
        pytest.skip("this wheel cannot serve a reward model, or its agent loops wake it")
    write_reward_model(job.folder / "model", job.folder / "judge")
    pool = ["enable=true", "enable_resource_pool=true", "nnodes=1", "n_gpus_per_node=1"]
    server = ["rollout.name=cpu", "rollout.tensor_model_parallel_size=1", f"model_path={job.folder / 'judge'}"]
    job.command = [word for word in job.command if "custom_reward_function" not in word]

    console = job.run(*(f"reward.reward_model.{word}" for word in (*pool, *server)), "trainer.save_freq=-1")

    assert logged(console, "critic/score/mean") == pytest.approx([2.5, 2.5], abs=0.02)


@pytest.fixture
def sandbox():
    with sandbox_server() as url_and_requests:
        yield url_and_requests


@pytest.mark.full
@pytest.mark.parametrize("function", ["verls", "own"])
@pytest.mark.parametrize("way", WAYS)
def test_the_models_code_runs_only_in_the_sandbox(way, job, sandbox, function, request):
    import pyarrow.parquet

    url, requests = sandbox
    link = Path(os.environ["VERL_COMPAT_CLUSTER"], "plugins", "coder.py")
    link.symlink_to(PROGRAMS / "coder.py")
    request.addfinalizer(link.unlink)
    code = f"open({str(job.folder / 'ran here')!r}, 'w')"
    for file in job.folder.glob("*.parquet"):
        rows = pyarrow.parquet.read_table(file).to_pylist()
        for row in rows:
            row.update(data_source="apps", agent_name="coder")
            row["reward_model"]["ground_truth"] = '{"inputs": [""], "outputs": ["7"]}'
            row["extra_info"]["code"] = f"```python\n{code}\n```"
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file)
    (job.folder / "loops.yaml").write_text("- {name: coder, _target_: coder.Loop}")
    key = next(word for word in job.command if "custom_reward_function.path" in word).partition("=")[0]
    section = "reward" if key.startswith("reward.") else "reward_model"
    job.command = [word for word in job.command if ".reward_kwargs." not in word and not word.startswith(key)]
    words = [
        f"{section}.sandbox_fusion.url={url}",
        f"{section}.sandbox_fusion.memory_limit_mb=77",
        f"actor_rollout_ref.rollout.agent.agent_loop_config_path={job.folder}/loops.yaml",
        *("data.max_response_length=200", "trainer.total_training_steps=1", "trainer.save_freq=-1"),
        *[f"{key}={link}"] * (function == "own"),
    ]
    has_own_manager = function == "own" and verl_compat.has("llm_server") and way not in ("older", "workers")
    if has_own_manager:
        words += [f"reward.reward_manager.{w}" for w in ("source=importlib", "name=Manager", f"module.path={link}")]

    console = job.run(*words)

    assert not (job.folder / "ran here").exists()
    assert {(code in asked["code"], asked["memory_limit_MB"]) for asked in requests} == {(True, 77)}
    assert way == "workers" or logged(console, "critic/score/mean") == [1]
    if has_own_manager:
        assert {file.stem for file in job.folder.glob("*.seen")} == {"train.None", "val.True"}
