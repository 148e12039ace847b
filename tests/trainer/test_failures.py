"""What would hang a job ends it instead, with the cause named and the GPUs free."""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

import verl_compat
from verl_compat import ConfigError, VerlCompatError
from verl_compat.cluster import placement

pytestmark = pytest.mark.cluster

LIMIT_SECONDS = 240
SLOW = "+actor_rollout_ref.rollout.engine_kwargs.cpu.token_delay=600"
JOB = Path(__file__).parents[1] / "support/stopped_job.py"


def case(*values, on=()):
    return pytest.param(*values, marks=pytest.mark.sampled(*on) if on else pytest.mark.full)


@pytest.fixture(autouse=True)
def no_hang():
    def give_up(*_):
        # The one exception that gets out of Ray's waits.
        raise KeyboardInterrupt(f"The test hung for {LIMIT_SECONDS} s.")

    earlier = signal.signal(signal.SIGALRM, give_up)
    signal.alarm(LIMIT_SECONDS)
    yield
    signal.alarm(0)
    signal.signal(signal.SIGALRM, earlier)


def skip_without(mode):
    if mode == "fully_async" and not verl_compat.has("fully_async"):
        pytest.skip("this wheel has no fully async trainer")


def free_gpus():
    import ray

    return ray.available_resources().get("GPU", 0)


def kill_one(kind):
    """Send SIGKILL to an actor of this test's cluster, as a node that runs out of memory would."""
    from ray._private import state

    living = state.actors(actor_state_name="ALIVE").values()
    os.kill(next(actor["Pid"] for actor in living if kind in actor["ActorClassName"]), signal.SIGKILL)


@pytest.mark.parametrize(
    ("mode", "victim"),
    [
        case("colocated", "AgentLoopWorker", on=["0.9.1"]),
        case("colocated", "CpuServer"),
        case("colocated", "Reward"),
        case("colocated", "WorkerDict"),
        case("separate", "AgentLoopWorker"),
        case("fully_async", "AgentLoopWorker"),
        case("fully_async", "WorkerDict", on=["0.8.0"]),
    ],
)
def test_a_killed_actor_ends_the_job(mode, victim, cpu_cluster, tiny_job, recorder, events):
    import ray

    skip_without(mode)
    killer = kill_one

    class Killing(recorder):
        def on_sample_begin(self):
            threading.Timer(2, killer, [victim]).start()

    with pytest.raises(VerlCompatError, match=rf"its \w*{victim}\w* \(pid \d+ .* has died") as caught:
        verl_compat.run(tiny_job(SLOW), Killing, mode)

    assert isinstance(caught.value, ray.exceptions.RayActorError)
    order = events.take()[0]
    assert order.count(("exception", "fit", "ActorLost")) == 1
    assert order.count(("lock",)) == order.count(("unlock",))
    assert free_gpus() == 4


@pytest.mark.full
def test_the_users_own_actors_may_die(cpu_cluster, tiny_job):
    class Sandboxing(verl_compat.Trainer):
        def on_step_begin(self, step):
            import ray

            sandbox = ray.remote(type("SandboxServer", (), {})).remote()
            ray.get(sandbox.__ray_ready__.remote())
            ray.kill(sandbox)
            time.sleep(4)

    assert verl_compat.run(tiny_job("trainer.total_training_steps=1"), Sandboxing)["training/global_step"] == 1


@pytest.mark.full
def test_a_killed_agent_loop_worker_fails_a_rollouts_batch(cpu_cluster, tiny_job, tiny_prompts):
    import ray

    config = tiny_job(SLOW)
    with verl_compat.Rollout.create(config) as rollout:
        ray.get([worker.__ray_ready__.remote() for worker in rollout.native.agent_loop_workers])
        threading.Timer(2, kill_one, ["AgentLoopWorker"]).start()
        with pytest.raises(ray.exceptions.RayActorError, match="AgentLoopWorker"):
            rollout.generate_sequences(tiny_prompts(config, 4))


@pytest.mark.parametrize(
    ("mode", "moment", "sent"),
    [
        case("colocated", "rollout", signal.SIGINT),
        case("colocated", "rollout", signal.SIGTERM),
        case("colocated", "save", signal.SIGTERM, on=["0.6.0"]),
        case("separate", "rollout", signal.SIGINT),
        case("fully_async", "rollout", signal.SIGTERM),
        case("own_loop", "rollout", signal.SIGINT),
        case("own_loop", "rollout", signal.SIGTERM),
    ],
)
def test_a_real_signal_ends_the_job_in_good_order(mode, moment, sent, cpu_cluster, tmp_path):
    skip_without(mode)
    with (tmp_path / "errors").open("w") as errors:
        job = subprocess.Popen([sys.executable, JOB, tmp_path, mode, moment], stderr=errors)
    try:
        while not (tmp_path / "ready").exists():
            assert job.poll() is None, (tmp_path / "errors").read_text()
            time.sleep(0.1)
        time.sleep(1)
        job.send_signal(sent)
        (tmp_path / "signalled").touch()
        job.wait()
    finally:
        job.kill()

    said = (tmp_path / "errors").read_text()
    assert job.returncode not in (0, -signal.SIGABRT), said
    assert (tmp_path / "exception").read_text() == ("closed" if mode == "own_loop" else "KeyboardInterrupt")
    assert mode == "own_loop" or ("after SIGTERM" if sent == signal.SIGTERM else "after Ctrl-C") in said
    assert not (tmp_path / "locked").exists()
    assert free_gpus() == 4
    if moment == "save":
        saved = tmp_path / "checkpoints"
        assert (saved / "latest_checkpointed_iteration.txt").read_text() == "2"
        assert [path.parent.name for path in saved.glob("*/actor")] == ["global_step_2"]
        assert (saved / "global_step_2/data.pt").is_file()


@pytest.mark.full
def test_a_save_that_fails_leaves_the_last_checkpoint(cpu_cluster, tiny_job):
    class FullDisk(verl_compat.Trainer):
        def on_step_begin(self, step):
            def fail():
                raise OSError("No space left")

            if step == 2:
                self.native.train_dataloader.state_dict = fail

    config = tiny_job("trainer.save_freq=1", "trainer.max_actor_ckpt_to_keep=1", "trainer.total_training_steps=2")
    with pytest.raises(OSError, match="No space left"):
        verl_compat.run(config, FullDisk)

    assert verl_compat.run(config)["training/global_step"] == 2


@pytest.mark.parametrize("cpu_cluster", [{"nodes": [{"GPU": 1}] * 3}], indirect=True, ids=["three_small_nodes"])
class TestSmallNodes:
    @pytest.mark.sampled("0.7.0")
    def test_two_gpus_on_one_node_are_refused(self, cpu_cluster, tiny_job):
        training = tiny_job("trainer.n_gpus_per_node=2", "+rollout.n_gpus_per_node=1")
        serving = tiny_job("trainer.n_gpus_per_node=2", "actor_rollout_ref.rollout.tensor_model_parallel_size=2")
        starts = [
            lambda: verl_compat.run(training),
            lambda: verl_compat.run(training, mode="separate"),
            lambda: verl_compat.Workers.create(training),
            lambda: verl_compat.init_agent_loop_manager(training),
            lambda: verl_compat.Rollout.create(serving),
        ]
        for start in starts:
            with pytest.raises(ConfigError, match=r"needs 1 x 2 GPUs.*room for \[1, 1, 1\]"):
                start()

    @pytest.mark.full
    def test_a_job_waits_while_an_autoscaler_adds_nodes(self, cpu_cluster, tiny_job, caplog, monkeypatch):
        """The test plays the autoscaler: it writes that one's report, and starts a real node once Ray has a request."""
        import ray
        from ray.experimental import internal_kv

        from verl_compat.testing.nodes import added_node

        def report(**fields):
            status = {"autoscaler_report": {"active_nodes": {"small": 3}, **fields}}
            internal_kv._internal_kv_put("__autoscaling_status", json.dumps(status))

        def grow():
            while not any(group["state"] == "PENDING" for group in ray.util.placement_group_table().values()):
                time.sleep(0.1)
            time.sleep(2 * placement.PATIENCE_SECONDS)
            with added_node({"GPU": 2}, cpu_cluster.address, cpu_cluster.logs.parents[1]):
                done.wait()

        monkeypatch.setattr(placement, "PATIENCE_SECONDS", 2)
        config = tiny_job("trainer.n_gpus_per_node=2", "trainer.total_training_steps=1")
        done, autoscaler = threading.Event(), threading.Thread(target=grow, daemon=True)
        try:
            report()
            with pytest.raises(ConfigError, match="needs 1 x 2 GPUs"):
                verl_compat.run(config)
            report(pending_launches={"large": 1})
            autoscaler.start()
            assert verl_compat.run(config)["training/global_step"] == 1
        finally:
            done.set()
            internal_kv._internal_kv_del("__autoscaling_status")
        autoscaler.join()

        assert "Waiting for Ray's autoscaler to add nodes: global_pool needs 1 x 2 GPUs" in caplog.text


@pytest.mark.full
@pytest.mark.parametrize("cpu_cluster", [{"nodes": [{"GPU": 1, "CPU": 1}]}], indirect=True, ids=["one_cpu"])
def test_too_few_cpus_end_the_job(cpu_cluster, tiny_job):
    with pytest.raises(ConfigError, match=r"All 1 CPUs .* are taken|No node had room for global_pool .*CPU"):
        verl_compat.run(tiny_job())
