import ipaddress
import os
import subprocess
import sys
import tempfile

import pytest

from verl_compat import testing
from verl_compat.errors import ConfigError
from verl_compat.testing.cluster import ENVIRONMENT


def test_importing_loads_nothing_heavy():
    code = "import sys, verl_compat.testing; print(*{'verl', 'torch', 'ray', 'pytest'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


@pytest.mark.parametrize("options", [{"gpus": -1}, {"nodes": []}])
def test_an_impossible_layout_is_refused(options):
    with pytest.raises(ConfigError, match="at least one node"), testing.cpu_cluster(**options):
        pass


def test_a_disk_for_a_node_that_is_not_there_is_refused():
    with pytest.raises(ConfigError, match="from 0 to 0"), testing.cpu_cluster(own_disks=[1]):
        pass


@pytest.mark.verl
def test_the_cluster_sets_nothing_that_is_the_jobs_to_set():
    from verl.trainer.constants_ppo import PPO_RAY_RUNTIME_ENV

    assert not ENVIRONMENT.keys() & {"VLLM_USE_V1", *PPO_RAY_RUNTIME_ENV["env_vars"]}


@pytest.mark.cluster
@pytest.mark.full
@pytest.mark.parametrize(
    "cpu_cluster",
    [
        {"nodes": [{"head": 1}, {"far": 1}], "own_disks": [1], **options}
        for options in ({"client": True}, {"fork": False})
    ],
    ids=["forked, through the client", "not forked"],
    indirect=True,
)
def test_a_node_has_its_own_disk_working_folder_and_model_cache(cpu_cluster):
    import psutil
    import ray

    disk = cpu_cluster.disk

    def look(name):
        from huggingface_hub.constants import HF_HUB_CACHE

        (disk / name).touch()
        return sorted(os.listdir(disk)), os.getcwd(), HF_HUB_CACHE

    (disk / "driver").touch()
    head, far = (ray.get(ray.remote(resources={name: 1})(look).remote(name)) for name in ("head", "far"))
    assert head[0] == sorted(os.listdir(disk)) == ["driver", "head"]
    assert far == (["far"], str(disk), str(disk / "hub"))
    assert os.listdir(cpu_cluster.own_disks[1]) == ["far"]
    cpu_cluster.reset()
    assert ray.util.client.ray.is_connected() == cpu_cluster.address.startswith("ray://")
    started = {process.pid for process in psutil.Process().children(recursive=True)}
    hosts = {ipaddress.ip_address(entry.laddr.ip) for entry in psutil.net_connections() if entry.pid in started}
    assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)


@pytest.mark.cluster
@pytest.mark.sampled("0.9.0")
def test_two_nodes_stay_on_loopback_and_leave_nothing(shared_cluster, tiny_job, tiny_prompts):
    import psutil
    import ray
    import torch

    import verl_compat

    shared_cluster.stop()
    os.environ.setdefault("RAY_AUTH_TOKEN", os.urandom(32).hex())
    environment, earlier = dict(os.environ), set(psutil.Process().children(recursive=True))
    with testing.cpu_cluster(nodes=[{"GPU": 1, "first": 1}, {"GPU": 1, "second": 1}]) as cluster:
        node_id = ray.remote(lambda: ray.get_runtime_context().get_node_id())
        assert len({ray.get(node_id.options(resources={name: 1}).remote()) for name in ("first", "second")}) == 2
        with pytest.raises(testing.ClusterError, match="already connected"), testing.cpu_cluster():
            pass
        with pytest.raises(ConfigError, match=r"room for \[1, 1\]"):
            verl_compat.Workers.create(tiny_job("trainer.n_gpus_per_node=2"))

        config = tiny_job("trainer.nnodes=2")
        rollout = verl_compat.init_agent_loop_manager(config)
        assert len(rollout.generate_sequences(tiny_prompts(config, 2))) == 2
        started = set(psutil.Process().children(recursive=True)) - earlier
        sockets = [entry for entry in psutil.net_connections() if entry.pid in {p.pid for p in started}]
        hosts = {ipaddress.ip_address(end.ip) for entry in sockets for end in (entry.laddr, entry.raddr) if end}
        assert hosts
        assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)
        assert os.stat(os.environ["VERL_COMPAT_CLUSTER"]).st_mode & 0o077 == 0
        # The process that would ask the cloud metadata addresses.
        assert (cluster.logs / "raylet.out").exists()
        assert not list(cluster.logs.glob("dashboard.*"))

    _, alive = psutil.wait_procs(started, timeout=5)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []
    assert not cluster.logs.exists()
    assert not ray.is_initialized()
    assert not hasattr(torch.cpu, "mem_get_info")
    assert {key: os.environ.get(key) for key in environment} == environment
    assert "RAY_ADDRESS" not in os.environ.keys() - environment.keys()


@pytest.mark.cluster
@pytest.mark.full
def test_forked_workers_draw_their_own_ids_and_serve_the_job_that_asked(cpu_cluster, tiny_job):
    import ray

    import verl_compat

    draw = ray.remote(max_calls=1)(lambda: ray.ObjectRef.from_random().hex())
    assert ray.get(draw.remote()) != ray.get(draw.remote())
    for mode in ("colocated", "separate"):
        job_id = ray.remote(lambda: ray.get_runtime_context().get_job_id())
        assert ray.get(job_id.remote()) == ray.get_runtime_context().get_job_id()
        metrics = verl_compat.run(tiny_job("trainer.total_training_steps=2"), mode=mode)
        assert metrics["training/rollout_probs_diff_max"] < 1e-3
        cpu_cluster.reset()


@pytest.mark.cluster
@pytest.mark.sampled("0.9.0")
@pytest.mark.parametrize("length", [60, 120])
def test_a_cluster_that_cannot_start_says_why(shared_cluster, monkeypatch, length):
    shared_cluster.stop()
    with tempfile.TemporaryDirectory(prefix="x" * length) as folder:
        monkeypatch.setattr(tempfile, "tempdir", folder)
        with pytest.raises(testing.ClusterError, match="short writable TMPDIR"), testing.cpu_cluster():
            pass
        assert os.listdir(folder) == []
