"""`run` from the outside: beside verl's own entry point, and when things go wrong."""

import _thread
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import verl_compat
from verl_compat.agent_loop import registry as agent_loops
from verl_compat.cluster import shutdown

pytestmark = pytest.mark.cluster

LOSSES = ["actor/pg_loss", "actor/kl_loss", "actor/grad_norm", "actor/entropy", "critic/score/mean"]
REPEATABLE = [
    "trainer.total_training_steps=2",
    "actor_rollout_ref.actor.use_kl_loss=true",
    "data.shuffle=true",
    "++data.seed=7",
    # The v1 trainer orders a batch by random ids, and rounding in bfloat16 depends on a row's neighbours.
    "actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu=1",
    "actor_rollout_ref.ref.log_prob_micro_batch_size_per_gpu=1",
    "actor_rollout_ref.rollout.log_prob_micro_batch_size_per_gpu=1",
]


def skip_without(mode):
    if mode == "fully_async" and not verl_compat.has("fully_async"):
        pytest.skip("this wheel has no fully async trainer")


@pytest.mark.full
def test_losses_equal_those_of_the_stock_entry_point(cpu_cluster, tiny_job, capfd):
    from verl.trainer import main_ppo

    def losses(train):
        """From the console logger, since the file logger of 0.6.0 fails on NumPy's integers."""
        train(tiny_job(*REPEATABLE, "+verl_compat.like=installed"))
        if train is main_ppo.main:
            shutdown.flush()
        cpu_cluster.reset()
        text = capfd.readouterr().out
        return [float(value) for key in LOSSES for value in re.findall(rf" - {key}:(?:np\.\w+\()?([-+.e\d]+)", text)]

    stock = losses(main_ppo.main)

    assert len(stock) == 2 * len(LOSSES)
    assert losses(verl_compat.run) == pytest.approx(stock, rel=1e-4, abs=1e-6)


@pytest.mark.parametrize(
    "mode",
    [
        pytest.param("colocated", marks=pytest.mark.sampled("0.9.0")),
        pytest.param("separate", marks=pytest.mark.full),
        pytest.param("fully_async", marks=pytest.mark.sampled("0.8.0")),
    ],
)
def test_a_failing_reward_reaches_the_caller(mode, cpu_cluster, tiny_job, recorder, events):
    skip_without(mode)

    def reward(extra_info, **_):
        if extra_info["index"] == 1:
            raise ZeroDivisionError("no score")
        return 0.0

    with pytest.raises(Exception, match="no score"):
        verl_compat.run(tiny_job(), recorder, mode, reward=reward)

    order = [event[:2] for event in events.take()[0]]
    assert order.count(("exception", "fit")) == 1
    assert order.count(("lock",)) == order.count(("unlock",))
    assert ("train_end",) not in order


@pytest.mark.parametrize(
    ("mode", "interrupt", "raised"),
    [
        pytest.param("colocated", signal.SIGINT, KeyboardInterrupt, marks=pytest.mark.sampled("0.7.0")),
        pytest.param("fully_async", signal.SIGTERM, SystemExit, marks=pytest.mark.full),
    ],
)
def test_an_interrupt_gives_back_the_lock(mode, interrupt, raised, cpu_cluster, tiny_job, recorder, events):
    skip_without(mode)
    over = threading.Event()

    def interrupt_while_sampling():
        while not over.wait(0.1):
            if events.file.exists() and "sample_begin" in events.file.read_text():
                return _thread.interrupt_main(interrupt)

    threading.Thread(target=interrupt_while_sampling).start()
    try:
        with pytest.raises(raised):
            verl_compat.run(tiny_job("+actor_rollout_ref.rollout.engine_kwargs.cpu.token_delay=5"), recorder, mode)
    finally:
        over.set()

    order = events.take()[0]
    assert order.count(("exception", "fit", "KeyboardInterrupt")) == 1
    assert order.count(("lock",)) == order.count(("unlock",))


@pytest.mark.sampled("0.8.0")
def test_a_named_trainer_and_an_agent_loop_from_the_same_script(cpu_cluster, tiny_job, monkeypatch):
    monkeypatch.setattr(agent_loops, "LOOPS", {})

    @verl_compat.register_agent_loop("two_tokens")
    class TwoTokens(verl_compat.AgentLoop):
        async def run(self, sampling_params, **row):
            prompt = await self.apply_chat_template(row["raw_prompt"])
            response = await self.generate(prompt, {**sampling_params, "ignore_eos": True})
            return verl_compat.AgentOutput(
                prompt_ids=prompt,
                response_ids=response.token_ids[:2],
                response_mask=[1, 1],
                response_logprobs=response.log_probs[:2],
            )

    @verl_compat.register_trainer("stopping")
    class Stopping(verl_compat.Trainer):
        def on_step_end(self, step, metrics):
            raise LookupError(f"step {step} had {metrics['response_length/max']:g} tokens")

    config = tiny_job(
        "+async_training.trainer_name=stopping",
        "actor_rollout_ref.rollout.agent.default_agent_loop=two_tokens",
    )
    with pytest.raises(LookupError, match="step 1 had 2 tokens"):
        verl_compat.run(config)


@pytest.mark.full
def test_the_example_learns(shared_cluster):
    shared_cluster.stop()
    example = Path(__file__).parents[2] / "examples/train.py"

    output = subprocess.run([sys.executable, example, "--steps", "10"], capture_output=True, text=True, check=True)

    rewards = [float(reward) for reward in re.findall(r"step +\d+  reward (\S+)", output.stdout)]
    assert len(rewards) == 10
    assert min(rewards[-2:]) > max(rewards[:2]) + 0.1
