"""One job with every role, shared by the tests: Workers, Rollout and AgentLoop against plain transformers."""

import asyncio
from types import SimpleNamespace

import pytest

import verl_compat
from verl_compat.errors import VerlCompatError
from verl_compat.testing import tiny_job, tiny_prompts

pytestmark = pytest.mark.cluster

TEMPERATURE = 0.8
# The first response is cut short, so the turn begins with its end token.
TOOL_TURN = "<|im_end|>\n<|im_start|>tool\n42<|im_end|>\n<|im_start|>assistant\n"
SETTINGS = [
    "actor_rollout_ref.actor.use_kl_loss=true",
    "actor_rollout_ref.actor.ppo_mini_batch_size=1",
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=2",
    "actor_rollout_ref.rollout.agent.num_workers=2",
    f"actor_rollout_ref.rollout.temperature={TEMPERATURE}",
    "critic.enable=true",
    "data.max_response_length=40",
]
ENGINE = "trainer.use_legacy_worker_impl=disable"


class ToolUser(verl_compat.AgentLoop):
    async def setup(self):
        self.setups = getattr(self, "setups", 0) + 1

    async def run(self, sampling_params, **row):
        prompt = await self.apply_chat_template(row["raw_prompt"])
        sampling_params.update(max_tokens=1 + row["index"] % 4, ignore_eos=True)
        first = await self.generate(prompt, sampling_params)
        tool = await self.apply_chat_template([{"role": "tool", "content": "42"}], remove_system_prompt=True)
        second = await self.generate(prompt + first.token_ids + tool, sampling_params)
        return verl_compat.AgentOutput(
            prompt_ids=prompt,
            response_ids=first.token_ids + tool + second.token_ids,
            response_mask=[1] * len(first.token_ids) + [0] * len(tool) + [1] * len(second.token_ids),
            response_logprobs=first.log_probs + [0.0] * len(tool) + second.log_probs,
            num_turns=10 * self.setups,
            mm_processor_kwargs={},
        )


@pytest.fixture(
    scope="module",
    params=[
        pytest.param([], id="default"),
        pytest.param([ENGINE], id="engine", marks=pytest.mark.sampled("0.7.0")),
        pytest.param(["trainer.n_gpus_per_node=2"], id="two-ranks", marks=pytest.mark.sampled("0.8.0")),
        pytest.param([ENGINE, "trainer.n_gpus_per_node=2"], id="engine-two-ranks", marks=pytest.mark.full),
    ],
)
def job(request, shared_cluster, tmp_path_factory):
    from verl_compat.agent_loop.registry import LOOPS
    from verl_compat.installed import lookup

    both_kinds = lookup.exists("verl.workers.fsdp_workers") and lookup.exists("verl.workers.engine_workers")
    if ENGINE in request.param and not both_kinds:
        pytest.skip("only 0.7 has a choice of workers")
    cluster = shared_cluster.get(gpus=4)
    folder = tmp_path_factory.mktemp("job")
    config = tiny_job(folder, *SETTINGS, *request.param)
    verl_compat.register_agent_loop("tool_user")(ToolUser)
    try:
        with verl_compat.init_agent_loop_manager(config) as rollout:
            prompts = tiny_prompts(config, 8)
            names = prompts.non_tensor_batch["agent_name"] = prompts.non_tensor_batch["uid"].copy()
            names[:4], names[4:] = ["tool_user", "single_turn_agent"] * 2, ["single_turn_agent", "tool_user"] * 2
            workers = rollout.workers
            workers.save(folder / "start")
            yield SimpleNamespace(**locals(), first=rollout.generate_sequences(prompts))
    finally:
        del LOOPS["tool_user"]
        cluster.reset()


@pytest.fixture
def batch(job):
    """The first batch, from the initial weights."""
    import copy

    return copy.deepcopy(job.first)


@pytest.fixture
def training(job, batch):
    """A batch to train on. The initial weights are put back afterwards."""
    import torch

    batch.union(job.workers.log_probs(batch)).union(job.workers.ref_log_probs(batch))
    batch.batch["advantages"] = torch.ones_like(batch.batch["old_log_probs"])
    yield batch
    job.workers.load(job.folder / "start")
    job.rollout.sync_weights(0)


def servers(job, method, **arguments):
    import ray

    return ray.get([getattr(server, method).remote(**arguments) for server in job.cluster.servers()])


def checksum(job):
    (shared,) = {status["checksum"] for status in servers(job, "status")}
    return shared


def gap(job, batch):
    trainer = job.workers.log_probs(batch).batch["old_log_probs"]
    difference = trainer.exp() - batch.batch["rollout_log_probs"].exp()
    return (difference * batch.batch["response_mask"]).abs().max().item()


def plain_log_probs(job, batch):
    """Row by row, with no padding and nothing of verl's."""
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(job.config.actor_rollout_ref.model.path).float()
    expected = torch.zeros(batch.batch["responses"].shape)
    for row, (tokens, present) in enumerate(zip(batch.batch["input_ids"], batch.batch["attention_mask"], strict=True)):
        tokens, length = tokens[present.bool()], int(present[-expected.shape[1] :].sum())
        with torch.no_grad():
            logits = model(tokens[None]).logits[0, -length - 1 : -1] / TEMPERATURE
        expected[row, :length] = logits.log_softmax(-1).gather(1, tokens[-length:, None])[:, 0]
    return expected


def test_a_batch_has_the_same_keys_everywhere(job, batch):
    assert set(batch.batch.keys()) == {
        *("prompts", "responses", "response_mask", "input_ids", "attention_mask", "position_ids"),
        *("rollout_log_probs", "rm_scores"),
    }
    assert list(batch.non_tensor_batch["uid"]) == list(job.prompts.non_tensor_batch["uid"])
    assert batch.batch["rm_scores"].sum() > 0
    assert len(job.rollout.addresses) == job.config.trainer.n_gpus_per_node
    assert type(job.rollout.native).__name__ == "AgentLoopManager"


def test_tool_tokens_are_masked_and_setup_ran_once(job, batch):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(job.config.actor_rollout_ref.model.path)
    masked = batch.batch["attention_mask"][:, -40:].bool() & ~batch.batch["response_mask"].bool()
    texts = [tokenizer.decode(tokens[mask]) for tokens, mask in zip(batch.batch["responses"], masked, strict=True)]
    uses_tool = [name == "tool_user" for name in job.names]
    assert texts == [TOOL_TURN if used else "" for used in uses_tool]
    assert list(batch.non_tensor_batch["__num_turns__"]) == [10 if used else 2 for used in uses_tool]
    assert batch.batch["response_mask"][uses_tool].sum(-1).tolist() == [2, 6, 4, 8]


def test_log_probs_match_plain_transformers(job, batch):
    import torch

    # Seven rows divide among neither ranks nor micro-batches.
    batch = batch[:7]
    expected = plain_log_probs(job, batch)
    keys = set(batch.batch.keys()), set(batch.meta_info)
    actor, ref = job.workers.log_probs(batch), job.workers.ref_log_probs(batch)
    assert (set(batch.batch.keys()), set(batch.meta_info)) == keys
    assert set(actor.batch.keys()) == {"old_log_probs", "entropys"}
    assert set(ref.batch.keys()) == {"ref_log_prob"}
    # One step of bfloat16, in which the workers compute, is 0.03 at these values.
    torch.testing.assert_close(actor.batch["old_log_probs"], expected, atol=0.04, rtol=0)
    torch.testing.assert_close(ref.batch["ref_log_prob"], expected, atol=0.04, rtol=0)
    mask = batch.batch["response_mask"]
    torch.testing.assert_close(batch.batch["rollout_log_probs"] * mask, expected * mask, atol=0.02, rtol=0)


def test_weights_follow_the_trainer_at_a_sync_and_only_then(job, training):
    start = checksum(job)
    assert gap(job, training) < 1e-3
    metrics = job.workers.update_actor(training)
    assert set(metrics) == {
        *("actor/pg_loss", "actor/pg_clipfrac", "actor/pg_clipfrac_lower", "actor/ppo_kl", "actor/grad_norm"),
        *("actor/kl_loss", "actor/kl_coef", "actor/lr", "perf/mfu/actor"),
    }
    assert {type(value) for value in metrics.values()} == {float}
    assert metrics["actor/grad_norm"] > 0
    # With advantages of 1 the loss is minus the mean ratio: not a share of it, and not a sum over two steps.
    assert metrics["actor/pg_loss"] == pytest.approx(-1, abs=0.1)

    assert gap(job, job.rollout.generate_sequences(job.prompts)) > 2e-3
    assert checksum(job) == start
    job.rollout.sync_weights(1)
    trained = checksum(job)
    assert trained != start
    assert gap(job, job.rollout.generate_sequences(job.prompts)) < 1e-3

    job.workers.save(job.folder / "trained", step=1)
    for name, expected in (("start", start), ("trained", trained)):
        job.workers.load(job.folder / name)
        job.rollout.sync_weights(1)
        assert checksum(job) == expected


def test_the_critic_learns(job, training):
    import torch

    mask = training.batch["response_mask"]
    training.union(job.workers.values(training))
    before = training.batch["values"]
    assert before.dtype == torch.float32
    assert not before[mask == 0].any()
    training.batch["returns"] = before + 1
    metrics = job.workers.update_critic(training)
    assert set(metrics) == {
        *("critic/vf_loss", "critic/vf_clipfrac", "critic/vpred_mean", "critic/grad_norm", "critic/lr"),
        "perf/mfu/critic",
    }
    assert 0.25 < metrics["critic/vf_loss"] < 0.6
    assert job.workers.values(training).batch["values"].sum() > before.sum()


def test_sleep_and_wake_can_be_repeated(job):
    def state():
        (shared,) = {(status["asleep"], status["updates"]) for status in servers(job, "status")}
        return shared

    asleep, updates = state()
    assert not asleep
    job.rollout.wake()
    assert state() == (False, updates)
    job.rollout.sleep()
    job.rollout.sleep()
    assert state() == (True, updates)
    job.rollout.wake()
    assert state() == (False, updates + 1)
    job.rollout.sleep()
    assert len(job.rollout.generate_sequences(job.prompts[:1])) == 1
    assert state() == (False, updates + 2)


def test_no_method_depends_on_its_caller(job):
    prompts = job.prompts[:2]

    def plain_wrapper():
        return job.rollout.agenerate_sequences(prompts)

    async def main():
        blocked = job.rollout.generate_sequences(prompts)
        in_flight = asyncio.gather(plain_wrapper(), job.rollout.agenerate_sequences(prompts))
        await asyncio.sleep(0.01)
        # A sync that cut in would find the servers busy, or leave a request to meet a sleeping one.
        assert job.rollout.sync_weights(0) is None
        response = await job.rollout.client.generate("one", prompt_ids=[1, 2], sampling_params={"temperature": 0})
        return [blocked, *await in_flight], response

    batches, response = asyncio.run(main())
    assert [len(batch) for batch in batches] == [2, 2, 2]
    assert response.token_ids
    assert "priority" not in prompts.non_tensor_batch


def test_bad_batches_are_refused_and_the_workers_live_on(job, batch, tmp_path):
    with pytest.raises(ValueError, match="lacks old_log_probs, advantages, ref_log_prob"):
        job.workers.update_actor(batch)
    batch.batch["values"] = batch.batch["returns"] = batch.batch["rm_scores"]
    with pytest.raises(ValueError, match="7 rows, and must have a multiple of 4"):
        job.workers.update_critic(batch[:7])
    with pytest.raises(ValueError, match="empty"):
        job.rollout.generate_sequences(job.prompts[:0])
    with pytest.raises(FileNotFoundError, match="No checkpoint"):
        job.workers.load(tmp_path)
    with pytest.raises(VerlCompatError, match="no critic"):
        verl_compat.Workers(job.config, actor=job.workers.actor).values(batch)
    assert gap(job, batch) < 1e-3
