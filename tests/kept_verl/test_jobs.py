"""verl's own trainer, from each release that a job can keep, on the installed verl's real vLLM."""

import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from reward_model import assert_raw_scores, write_random_reward_model

import verl_compat
from older_jobs import for_kept
from verl_compat.kept_verl import fit
from verl_compat.testing import read_curve, tiny_overrides
from verl_compat.testing.parity.comparison import differing_metrics
from wheels import unpacked

PROJECT = Path(__file__).with_name("reaching")
MODEL, ROLLOUT = "actor_rollout_ref.model", "actor_rollout_ref.rollout"
SYNC, LORA = f"{ROLLOUT}.mode=sync", f"{MODEL}.lora_rank=8"
TWO_RANKS, PACKED = "trainer.n_gpus_per_node=2", f"{MODEL}.use_remove_padding=True"
TENSOR_PARALLEL = TWO_RANKS, f"{ROLLOUT}.tensor_model_parallel_size=2"
HOOK = "+ray_kwargs.ray_init.runtime_env.worker_process_setup_hook=own_parts."
# bfloat16 alone gives up to 5e-4, and one missed sync about 5e-3.
GAP = 1e-3
#: The log-probs of each row in one micro-batch, and by itself.
COMPARE = """
import sys, torch, verl, verl_compat
from verl_compat.testing import tiny_job

config = tiny_job(sys.argv[1], "actor_rollout_ref.hybrid_engine=false", model=f"{sys.argv[1]}/linear")
ids = torch.randint(200, (4, 16), generator=torch.Generator().manual_seed(0))
rows = {"input_ids": ids, "attention_mask": ids * 0 + 1, "position_ids": torch.arange(16).repeat(4, 1)}
rows |= {"prompts": ids[:, :8], "responses": ids[:, 8:], "response_mask": ids[:, 8:] * 0 + 1}
batch = verl.DataProto.from_dict(rows)
with verl_compat.Workers.create(config) as workers:
    parts = [batch, *batch.chunk(4)]
    together, *alone = (workers.log_probs(part).batch["old_log_probs"] for part in parts)
print("GAP", (together - torch.cat(alone)).abs().max().item())
"""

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
        result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=300, **options)
        print(result.stdout)
        return result

    def start(self, *overrides, **options):
        job = for_kept(tiny_overrides(self.folder, rollout="vllm", **options), self.release)
        variables = {"NOTES": self.folder / "notes", "PYTHONPATH": f"'{PROJECT}{os.pathsep}{os.environ['PYTHONPATH']}'"}
        job += [f"+ray_kwargs.ray_init.runtime_env.env_vars.{name}={value}" for name, value in variables.items()]
        return self.run("-m", "verl.trainer.main_ppo", *job, f"{ROLLOUT}.mode=async", PACKED, *overrides)

    def train(self, *overrides, **options):
        self.check(self.start(*overrides, **options))

    def train_in_python(self, call):
        """Only the kept job can make a config with the kept verl's own keys."""
        imports = "import verl_compat\nfrom verl.trainer.main_ppo import run_ppo\nfrom verl_compat.testing import *"
        (self.folder / "job.py").write_text(f"{imports}\nfolder = {str(self.folder)!r}\n{call}")
        self.check(self.run("job.py"))

    def check(self, result):
        """Each of three steps must learn, and must have sampled from the trained weights."""
        assert result.returncode == 0
        steps = [step for step in read_curve(self.folder / "checkpoints") if "actor/grad_norm" in step]
        assert [step["actor/grad_norm"] > 0 for step in steps] == [True] * 3
        assert max(step["training/rollout_probs_diff_max"] for step in steps) < GAP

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
    assert list(differing_metrics(own, steps, tolerance=0.02)) == []
    # Another CPU rounds otherwise. benchmarks/kept_verl.py runs both stacks on one, and shows every digit.
    for key in ("actor/grad_norm", "critic/grad_norm"):
        assert steps[0][key] == pytest.approx(own[0][key], rel=2e-3)


@full
@keeping("0.6.1")
def test_a_model_that_is_newer_than_the_kept_verl_trains_unpacked(job, tmp_path):
    import torch
    from transformers import AutoTokenizer, Qwen3NextConfig, Qwen3NextForCausalLM

    tiny_overrides(tmp_path)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "model")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
    linear = {f"linear_{key}": 4 for key in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
    layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
    ends = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "head_dim": 8}
    torch.manual_seed(0)
    model = Qwen3NextForCausalLM(Qwen3NextConfig(**sizes, **linear, **layers, **ends, initializer_range=0.2))
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "linear")
    (tmp_path / "compare.py").write_text(COMPARE)

    result = job.run("compare.py", tmp_path)

    assert "does not know models of type qwen3_next" in result.stdout
    assert float(result.stdout.rpartition("GAP")[2].split()[0]) < 0.05


@full
@keeping("0.8.0")
def test_servers_on_their_own_gpus(job):
    job.train_in_python("verl_compat.run(tiny_job(folder, rollout='vllm'), mode='separate')")


@full
@keeping("0.8.0")
def test_a_reward_model_has_a_server_too(job, tmp_path):
    tiny_overrides(tmp_path)
    write_random_reward_model(tmp_path / "model", tmp_path / "judge")
    pool = ["enable=true", "enable_resource_pool=true", "nnodes=1", "n_gpus_per_node=1"]
    server = ["rollout.name=vllm", "rollout.tensor_model_parallel_size=1", "rollout.max_num_seqs=16"]
    settings = [f"reward.reward_model.{word}" for word in (*pool, *server, f"model_path={tmp_path / 'judge'}")]

    job.train("reward.custom_reward_function.path=null", *settings)

    assert_raw_scores(read_curve(tmp_path / "checkpoints"))


@full
@keeping("0.6.1", "0.7.1", "0.8.0")
def test_megatron_trains_and_saves(job, tmp_path):
    if job.release == "0.6.1" and version("megatron-core") >= "0.16":
        pytest.skip("this verl is refused beside this megatron-core; put 0.14.0 on PYTHONPATH")

    job.train_in_python("run_ppo(tiny_job(folder, 'trainer.save_freq=3', rollout='vllm', strategy='megatron'))")

    assert (tmp_path / "checkpoints/latest_checkpointed_iteration.txt").read_text() == "3"
