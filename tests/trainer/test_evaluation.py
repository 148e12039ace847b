from itertools import combinations
from statistics import fmean

import pytest

import verl_compat
from verl_compat import AlgorithmError
from verl_compat.trainer import evaluation
from verl_compat.trainer.evaluation import Evaluation

ROLLOUT = "actor_rollout_ref.rollout"
ROWS = [
    {"prompt": [{"role": "user", "content": f"Say {n}."}], "data_source": "says", "reward_model": {"ground_truth": n}}
    for n in range(5)
]


def result_of(*groups):
    rows = [{"index": index, "score": score} for index, scores in enumerate(groups) for score in scores]
    return Evaluation(rows, 0, len(groups[0]))


@pytest.mark.parametrize("k", [1, 2, 5, 8])
def test_pass_at_k_is_the_mean_over_all_draws_of_k(k):
    groups = [[1] * right + [0.5] * (8 - right) for right in (0, 1, 3, 8)]
    expected = fmean(1 in draw for scores in groups for draw in combinations(scores, k))
    assert result_of(*groups).pass_at(k) == pytest.approx(expected)
    assert result_of(*groups).pass_at(k, threshold=0.5) == 1


@pytest.mark.parametrize("k", [0, 3])
def test_k_must_be_within_n(k):
    with pytest.raises(ValueError, match="n=2"):
        result_of([0, 1]).pass_at(k)


@pytest.mark.verl
@pytest.mark.parametrize(
    ("settings", "n", "temperature"),
    [
        ([], 1, 0),
        ([], 2, 0.7),
        ([f"{ROLLOUT}.val_kwargs.do_sample=true", f"{ROLLOUT}.val_kwargs.temperature=0.3"], 1, 0.3),
        ([f"{ROLLOUT}.val_kwargs.do_sample=true", f"{ROLLOUT}.val_kwargs.temperature=0.3"], 2, 0.3),
    ],
)
def test_several_responses_are_sampled(tiny_job, settings, n, temperature):
    config = evaluation._for_sampling(tiny_job(f"{ROLLOUT}.temperature=0.7", *settings), n, has_checkpoint=False)
    assert config.actor_rollout_ref.rollout.val_kwargs.temperature == temperature


@pytest.mark.verl
@pytest.mark.parametrize(
    ("settings", "arguments", "cause"),
    [
        ([], {"n": 0}, "n is 0"),
        ([f"{ROLLOUT}.temperature=0"], {"n": 2}, "would be the same"),
        ([], {"dataset": []}, "dataset is empty"),
        ([], {"dataset": [ROWS[0], {"prompt": ROWS[0]["prompt"]}]}, "Row 1 of dataset has no column"),
        (["data.max_prompt_length=8"], {}, "Row 0 of dataset has .* tokens"),
        ([], {"checkpoint": "nowhere/global_step_1"}, "global_step_1"),
        (["++actor_rollout_ref.model.lora_adapter_path=adapter"], {}, "lora_adapter_path"),
    ],
)
def test_refusals_come_before_any_server(tiny_job, monkeypatch, settings, arguments, cause):
    monkeypatch.setattr(evaluation, "Rollout", None)
    with pytest.raises(verl_compat.VerlCompatError, match=cause):
        verl_compat.evaluate(tiny_job(*settings), **{"dataset": ROWS, **arguments})


@pytest.mark.cluster
@pytest.mark.sampled("0.9.1")
def test_each_response_has_a_row_with_its_own_score(cpu_cluster, tiny_job, capfd):
    import pandas

    def reward(solution_str, ground_truth, **_):
        return {"score": 0.7 if ground_truth % 2 else 1, "seen": solution_str}

    too_long = {**ROWS[0], "prompt": [{"role": "user", "content": "a" * 99}]}
    config = tiny_job("data.filter_overlong_prompts=true", "data.train_batch_size=64", f"{ROLLOUT}.max_num_seqs=2")
    before = config.copy()

    result = verl_compat.evaluate(config, [too_long, *ROWS], reward=reward, n=3)

    table = pandas.DataFrame(result.rows)
    assert list(table["index"]) == [index for index in range(1, 6) for _ in range(3)]
    for row in result.rows:
        assert f"Say {row['ground_truth']}." in row["prompt"]
        assert row["ground_truth"] == row["index"] - 1
        assert row["score"] == (0.7 if row["ground_truth"] % 2 else 1)
        # NumPy's strings drop it.
        assert row["seen"] == row["response"].rstrip("\0")
    assert table["response"].nunique() > 10
    assert (result.mean, result.pass_at(3)) == pytest.approx((0.88, 0.6))
    assert "15/15" in capfd.readouterr().err
    assert config == before


@pytest.mark.cluster
@pytest.mark.full
def test_a_bad_score_names_its_row_and_frees_the_gpus(cpu_cluster, tiny_job):
    import ray

    with pytest.raises(AlgorithmError, match="row 3"):
        verl_compat.evaluate(tiny_job(), ROWS, reward=lambda ground_truth, **_: None if ground_truth == 3 else 1)
    assert all(group["state"] == "REMOVED" for group in ray.util.placement_group_table().values())


@pytest.mark.cluster
@pytest.mark.full
def test_a_lora_checkpoint_is_scored_and_its_export_is_removed(cpu_cluster, tiny_job, tmp_path):
    lora = ["actor_rollout_ref.model.lora_rank=8", "actor_rollout_ref.model.lora_alpha=32"]
    config = tiny_job(*lora, "trainer.total_training_steps=30", "trainer.save_freq=30")
    chats = [{"messages": [*row["prompt"], {"role": "assistant", "content": "7"}]} for row in ROWS]
    verl_compat.sft(config, chats)
    files = set((tmp_path / "checkpoints").iterdir())

    result = verl_compat.evaluate(config, ROWS, checkpoint=tmp_path / "checkpoints/global_step_30")

    assert [(row["response"], row["response_tokens"]) for row in result.rows] == [("7", 2)] * 5
    assert set((tmp_path / "checkpoints").iterdir()) == files
