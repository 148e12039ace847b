"""One contract for a reward function on every release."""

import pytest

import verl_compat
from verl_compat import AlgorithmError
from verl_compat.agent_loop.registry import LOOPS

pytestmark = pytest.mark.cluster
# verl's documented signature. Each row of the tiny job gets another kind of answer.
REWARD = """
import sys
import numpy

async def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert (extra_info["num_turns"], extra_info["calls"], extra_info["split"]) == (5, ["a", "b"], "train")
    if extra_info["index"] == 7:
        sys.exit(4)
    answers = [1, True, numpy.float32(0.5), {"score": 2, "tries": 3}, float("nan"), None, {"acc": 1.0}]
    return answers[extra_info["index"]]
"""


class WithFields(verl_compat.AgentLoop):
    async def run(self, sampling_params, **row):
        tokens = {"prompt_ids": [1, 2], "response_ids": [3, 4], "response_mask": [1, 1]}
        return verl_compat.AgentOutput(**tokens, num_turns=5, extra_fields={"calls": ["a", "b"]})


@pytest.fixture
def job(cpu_cluster, tiny_job, tmp_path, monkeypatch):
    monkeypatch.setitem(LOOPS, "fields", WithFields)
    (tmp_path / "mine.py").write_text(REWARD)
    return lambda *overrides: tiny_job(
        "actor_rollout_ref.rollout.agent.default_agent_loop=fields",
        "actor_rollout_ref.rollout.calculate_log_probs=false",
        f"custom_reward_function.path={tmp_path / 'mine.py'}",
        *overrides,
    )


def test_each_kind_of_result(job, tiny_prompts):
    config = job()
    prompts = tiny_prompts(config, 8)

    with verl_compat.Rollout.create(config) as rollout:
        numbers, detailed = (rollout.generate_sequences(prompts[rows]) for rows in (slice(3), slice(3, 4)))
        assert numbers.batch["rm_scores"].sum(-1).tolist() == [1, 1, 0.5]
        assert detailed.batch["rm_scores"].sum() == 2
        assert detailed.non_tensor_batch["tries"].dtype == float
        for row, fault in enumerate(["returned nan", "returned None", "returned {'acc': 1.0}", r"sys.exit\(4\)"], 4):
            with pytest.raises(AlgorithmError, match=rf"compute_score.*{fault} for row {row} .* of letters"):
                rollout.generate_sequences(prompts[row : row + 1])


@pytest.mark.sampled("0.6.1")
def test_an_agent_loops_own_score_of_nan_is_never_trained_on(job, monkeypatch, tmp_path):
    class Scoring(WithFields):
        async def run(self, sampling_params, **row):
            output = await super().run(sampling_params, **row)
            output.reward_score = float("nan") if row["extra_info"]["index"] == 2 else 1.0
            return output

    monkeypatch.setitem(LOOPS, "fields", Scoring)

    with pytest.raises(AlgorithmError, match=r"score of row 2 .* of letters is nan"):
        verl_compat.run(job("trainer.save_freq=1"))
    assert not list(tmp_path.glob("checkpoints/global_step_*"))
