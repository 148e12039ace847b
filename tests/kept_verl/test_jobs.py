"""verl's own trainer, from each release that a job can keep, on the installed verl's real vLLM."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from older_jobs import in_older_spelling
from wheels import unpacked

import verl_compat
from verl_compat.kept_verl import fit
from verl_compat.testing import read_curve, tiny_overrides
from verl_compat.testing.parity.comparison import differing_metrics

PROJECT = Path(__file__).with_name("reaching")
MODEL, ROLLOUT = "actor_rollout_ref.model", "actor_rollout_ref.rollout"
SYNC, LORA = f"{ROLLOUT}.mode=sync", f"{MODEL}.lora_rank=8"
TWO_RANKS = "trainer.n_gpus_per_node=2"
TENSOR_PARALLEL = TWO_RANKS, f"{ROLLOUT}.tensor_model_parallel_size=2"
HOOK = "+ray_kwargs.ray_init.runtime_env.worker_process_setup_hook=own_parts."
# bfloat16 alone gives up to 5e-4, and one missed sync about 5e-3.
GAP = 1e-3

pytestmark = [pytest.mark.cluster, pytest.mark.engines]
full = pytest.mark.full


def keeping(*releases):
    """Tests of one release follow each other, and share a cluster."""
    return pytest.mark.parametrize("kept", releases, indirect=True, scope="module")


class Kept:
    def __init__(self, release, folder):
        self.release, self.folder = release, folder

    def run(self, *words):
        command = [sys.executable, "-m", "verl_compat", "run", "--keep", unpacked(self.release), *words]
        path = os.pathsep.join([str(PROJECT), os.environ["PYTHONPATH"]])
        options = {"cwd": self.folder, "env": {**os.environ, "PYTHONPATH": path}, "text": True}
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options)
        print(result.stdout)
        return result

    def start(self, *overrides, **options):
        job = in_older_spelling(tiny_overrides(self.folder, rollout="vllm", **options), self.release)
        variables = {"NOTES": self.folder / "notes", "PYTHONPATH": f"'{PROJECT}{os.pathsep}{os.environ['PYTHONPATH']}'"}
        job += [f"+ray_kwargs.ray_init.runtime_env.env_vars.{name}={value}" for name, value in variables.items()]
        return self.run("-m", "verl.trainer.main_ppo", *job, f"{ROLLOUT}.mode=async", *overrides)

    def train(self, *overrides, **options):
        """Each of three steps must learn, and must have sampled from the trained weights."""
        result = self.start(*overrides, **options)
        assert result.returncode == 0
        steps = [step for step in read_curve(self.folder / "checkpoints") if "actor/grad_norm" in step]
        assert [step["actor/grad_norm"] > 0 for step in steps] == [True] * 3
        assert max(step["training/rollout_probs_diff_max"] for step in steps) < GAP
        return result.stdout

    def notes(self):
        return (self.folder / "notes").read_text().splitlines()


@pytest.fixture(scope="module")
def kept(request):
    if not fit.is_pair(request.param, verl_compat.detect().release):
        pytest.skip("only verl 0.9 serves a kept one")
    return request.param


@pytest.fixture
def job(kept, shared_cluster, tmp_path):
    cluster = shared_cluster.get(gpus=2, keep=str(unpacked(kept)))
    yield Kept(kept, tmp_path)
    cluster.reset()


@keeping(
    pytest.param("0.6.1", marks=pytest.mark.sampled("0.9.1")),
    *(pytest.param(release, marks=full) for release in ("0.6.0", "0.7.0", "0.7.1", "0.8.0")),
)
def test_a_projects_subclass_of_the_server_takes_the_requests(job):
    # Without its cache freed, verl 0.6 would never send the weights.
    job.train(f"{HOOK}own_server", f"{ROLLOUT}.free_cache_engine={job.release != '0.6.1'}")

    assert job.notes() == ["started with AsyncLLM", *["answered with verl.workers.rollout.replica"] * 48]


@keeping(pytest.param("0.6.1", marks=pytest.mark.sampled("0.9.1")), pytest.param("0.6.0", marks=full))
def test_in_sync_mode_each_rank_of_a_replica_gets_the_same_samples(job):
    job.train(SYNC, f"{HOOK}own_rollout", *TENSOR_PARALLEL, f"+{ROLLOUT}.engine_kwargs.vllm.swap_space=4")

    first, second = ([note[2:] for note in job.notes() if note[0] == rank] for rank in "01")
    assert first == second
    assert len(set(first)) == 3


@full
@keeping("0.6.1", "0.6.0", "0.7.0", "0.7.1", "0.8.0")
def test_lora_with_tensor_parallelism(job):
    job.train(LORA, *TENSOR_PARALLEL, f"{ROLLOUT}.max_model_len=128", "actor_rollout_ref.actor.optim.lr=0.02")


@full
@keeping("0.6.1")
def test_lora_in_sync_mode_on_two_replicas_under_fsdp1(job):
    job.train(SYNC, LORA, TWO_RANKS, "actor_rollout_ref.actor.optim.lr=0.02", strategy="fsdp")


@full
@keeping("0.6.1")
def test_the_experts_of_a_mixture_reach_the_server(job, tmp_path):
    from verl_compat.testing.model import write_moe_model

    job.train(SYNC, model=write_moe_model(tmp_path / "moe"))


@full
@keeping("0.6.1")
def test_on_fixed_batches_the_numbers_are_those_of_the_releases_own_stack(job, tmp_path):
    assert job.run(PROJECT / "fixed_batches.py", tmp_path).returncode == 0

    own = json.loads((Path(__file__).parents[1] / "data/parity/0.6.1.json").read_text())
    steps = [json.loads(line) for line in (tmp_path / "record/metrics.jsonl").read_text().splitlines()]
    print([(a["actor/grad_norm"], b["actor/grad_norm"]) for a, b in zip(own, steps)])
    assert list(differing_metrics(own, steps, tolerance=0.02)) == []
    for key in ("actor/grad_norm", "critic/grad_norm"):
        assert steps[0][key] == pytest.approx(own[0][key], rel=1e-5)
