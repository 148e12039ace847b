"""Real jobs, with the settings and the rows that verl would get wrong in silence."""

import json
import os

import pytest
from omegaconf import OmegaConf

import verl_compat
from verl_compat.testing import job

pytestmark = pytest.mark.cluster

ONE_STEP = "trainer.total_training_steps=1"
TEXT = "a" * 50 + "b" * 50
ROW = {"prompt": [{"role": "user", "content": TEXT}], "data_source": "mine", "reward_model": {"ground_truth": "7"}}


def skip_without(mode):
    if mode == "fully_async" and not verl_compat.has("fully_async"):
        pytest.skip("this wheel has no fully async trainer")


class CutInTheMiddle(verl_compat.Trainer):
    def on_batch(self, step, batch):
        tokenizer = self.native.tokenizer
        text = tokenizer.apply_chat_template(ROW["prompt"], add_generation_prompt=True, tokenize=False)
        whole = tokenizer.encode(text, add_special_tokens=False)
        assert len(whole) > 64
        self.log({"cut": sum(prompt == whole[:32] + whole[-32:] for prompt in batch.batch["prompts"].tolist())})


@pytest.mark.sampled("0.6.1")
def test_verl_own_defaults_train(cpu_cluster, tiny_job):
    # What is left of the tiny job makes it small, or is needed on a CPU.
    kept = ("batch_size", "_length", "num_workers", "parallel_size", "n_gpus", "logger", "steps", "torch_compile")
    defaults, config = verl_compat.config.build().config, tiny_job(ONE_STEP, "critic.ppo_mini_batch_size=4")
    for key in job.SETTINGS:
        if not any(part in key for part in kept):
            OmegaConf.update(config, key, OmegaConf.select(defaults, key))
    for model in ("actor_rollout_ref.model", "critic.model"):
        for key in (f"{model}.use_remove_padding", f"{model}.enable_gradient_checkpointing"):
            if (value := OmegaConf.select(defaults, key)) is not None:
                OmegaConf.update(config, key, value)

    metrics = verl_compat.run(config)

    assert metrics["actor/grad_norm"] > 0 and metrics["critic/grad_norm"] > 0


@pytest.mark.sampled("0.9.1")
def test_truncation_greedy_validation_the_built_in_score_and_the_file_logger(cpu_cluster, tiny_job, tmp_path):
    def reward(solution_str, **_):
        from verl.utils.reward_score import math_dapo

        # Untrained, the model's likeliest next token is always the last one again: the prompt's line break.
        return {"score": math_dapo.compute_score(r"\boxed{7}", "7")["score"], "acc": solution_str == "\n" * 8}

    class Logging(CutInTheMiddle):
        def on_init_workers_begin(self):
            os.environ["VERL_FILE_LOGGER_PATH"] = str(tmp_path / "log.jsonl")

    settings = ["data.truncation=middle", "trainer.logger=[file]", "trainer.val_before_train=true"]
    config = tiny_job(ONE_STEP, *settings, "actor_rollout_ref.rollout.val_kwargs.temperature=5")

    metrics = verl_compat.run(config, Logging, reward=reward, train_dataset=[ROW] * 4)

    assert (metrics["cut"], metrics["critic/score/min"]) == (16, 1)
    validation = json.loads((tmp_path / "log.jsonl").read_text().splitlines()[0])["data"]
    assert validation["val-core/letters/acc/mean@1"] == 1


@pytest.mark.sampled("0.8.0")
def test_fully_async_runs_the_rows_own_loop(cpu_cluster, tiny_job, monkeypatch):
    skip_without("fully_async")

    class Own(verl_compat.AgentLoop):
        async def run(self, sampling_params, **row):
            prompt = await self.apply_chat_template(row["raw_prompt"])
            response = await self.generate(prompt, sampling_params)
            return verl_compat.AgentOutput(
                prompt_ids=prompt,
                response_ids=response.token_ids,
                response_mask=[1] * len(response.token_ids),
                response_logprobs=response.log_probs,
                num_turns=7,
            )

    monkeypatch.setitem(verl_compat.agent_loop.registry.LOOPS, "own", Own)
    rows = [{**ROW, "agent_name": "own"}] * 4

    metrics = verl_compat.run(
        tiny_job(ONE_STEP, "data.truncation=middle"), CutInTheMiddle, "fully_async", train_dataset=rows
    )

    assert (metrics["num_turns/mean"], metrics["cut"]) == (7, 16)


@pytest.mark.full
@pytest.mark.parametrize("mode", ["colocated", "fully_async"])
def test_an_overlong_prompt_is_refused_before_the_workers(cpu_cluster, tiny_job, mode):
    skip_without(mode)

    class NoWorkers(verl_compat.Trainer):
        def on_init_workers_end(self):
            raise AssertionError("The workers have started.")

    with pytest.raises(verl_compat.ConfigError, match=r"Row 0 of train_dataset has \d+ tokens"):
        verl_compat.run(tiny_job(), NoWorkers, mode, train_dataset=[ROW] * 4)


@pytest.mark.full
def test_an_overlong_prompt_that_is_made_late_is_never_trained_on(cpu_cluster, tiny_job):
    import torch

    # On 0.6 verl's own dataset raises the error.
    with pytest.raises(Exception, match=r"Row \d \(extra_info.index\) of mine is too long|larger than max_length"):
        verl_compat.run(tiny_job(), train_dataset=torch.utils.data.Subset([ROW] * 4, range(4)))


@pytest.mark.full
@pytest.mark.parametrize("mode", ["colocated", "separate", "fully_async"])
def test_val_only_never_trains(cpu_cluster, tiny_job, mode):
    skip_without(mode)
    metrics = verl_compat.run(tiny_job("trainer.val_only=true"), mode=mode)
    assert metrics and all(name.startswith(("val-", "rollouter/", "timing_s/")) for name in metrics)


@pytest.mark.full
def test_the_optimal_token_baseline_trains(cpu_cluster, tiny_job):
    if verl_compat.has("legacy_workers"):
        pytest.skip("it is refused before 0.8.0")
    assert verl_compat.run(tiny_job(ONE_STEP, "algorithm.adv_estimator=optimal_token_baseline"))["actor/grad_norm"] > 0
