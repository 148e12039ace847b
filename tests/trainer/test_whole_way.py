"""SFT, evaluation, RL and export together."""

import re
import runpy
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest

import verl_compat
from verl_compat.testing import model_folder, read_curve

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.cluster, pytest.mark.full]


def test_the_example_learns_in_both_stages_and_publishes_a_model(shared_cluster, tmp_path, record_property):
    from transformers import AutoModelForCausalLM

    shared_cluster.stop()
    example = ROOT / "examples/sft_to_export.py"

    printed = subprocess.run([sys.executable, example, tmp_path], stdout=subprocess.PIPE, text=True, check=True).stdout

    after_sft, after_rl = map(float, re.findall(r"mean score (\S+),", printed))
    record_property("scores", [after_sft, after_rl])
    assert 0 < after_sft < after_rl
    assert read_curve(tmp_path / "rl/checkpoints")[-1]["tools/calls"] > 0
    _, loading = AutoModelForCausalLM.from_pretrained(tmp_path / "published", output_loading_info=True)
    assert not any(loading.values())


@pytest.mark.engines
def test_a_published_model_scores_higher_after_sft(cpu_cluster, tiny_job, tmp_path, record_property):
    try:
        model = model_folder("HuggingFaceTB/SmolLM2-135M-Instruct")
    except verl_compat.ConfigError as error:
        pytest.skip(str(error))
    sums = [
        ([{"role": "user", "content": f"What is {a} + {b}?"}], str(a + b)) for a, b in product(range(1, 10), repeat=2)
    ]
    held_out = [{"prompt": q, "data_source": "sums", "reward_model": {"ground_truth": a}} for q, a in sums[::4]]
    chats = [{"messages": [*q, {"role": "assistant", "content": a}]} for n, (q, a) in enumerate(sums) if n % 4]
    actor = "actor_rollout_ref.actor"
    settings = [
        "trainer.total_training_steps=10",
        "trainer.save_freq=10",
        "data.shuffle=true",
        f"{actor}.optim.lr=3e-5",
        *runpy.run_path(str(ROOT / "benchmarks/number_type.py"))["fastest"](),
    ]
    config = tiny_job(*settings, f"{actor}.checkpoint.save_contents=[model]", rollout="vllm", model=model)

    def is_the_sum_alone(solution_str, ground_truth, **_):
        return solution_str.strip(" .\n") == ground_truth

    before = verl_compat.evaluate(config, held_out, reward=is_the_sum_alone)
    verl_compat.sft(config, chats)
    checkpoint = tmp_path / "checkpoints/global_step_10"
    after = verl_compat.evaluate(config, held_out, reward=is_the_sum_alone, checkpoint=checkpoint)

    record_property("scores", [before.mean, after.mean, before.rows[1], after.rows[1]])
    assert after.mean > before.mean + 0.3
