import json
import os
from pathlib import Path

import pytest

import verl_compat
from verl_compat import ConfigError
from verl_compat.testing import read_curve
from verl_compat.trainer import launch

pytestmark = pytest.mark.verl

ACTOR = "actor_rollout_ref.actor"
#: Answers of very different lengths, so that a mean of means would be far from the mean over tokens.
ROWS = [
    {
        "messages": [
            {"role": role, "content": text}
            for turn in range(1 + number % 2)
            for role, text in (
                ("user", f"{number}?"),
                ("assistant", "ab"[turn] * 20 if number % 4 == 0 else "xyz"[number % 3]),
            )
        ]
    }
    for number in range(12)
]
#: sft must take none of these from a config that is also for RL.
FOR_RL = [
    "algorithm.adv_estimator=gae",
    "algorithm.use_kl_in_reward=true",
    f"{ACTOR}.use_kl_loss=true",
    f"{ACTOR}.entropy_coeff=0.5",
    f"{ACTOR}.ppo_epochs=2",
    f"{ACTOR}.ppo_mini_batch_size=2",
    f"{ACTOR}.loss_agg_mode=seq-mean-token-sum",
    "actor_rollout_ref.rollout.temperature=0.5",
    "+verl_compat.like=0.6.1",
]
JOB = [*FOR_RL, f"{ACTOR}.ppo_micro_batch_size_per_gpu=1", "trainer.total_training_steps=8"]


def plain_loop(config, steps):
    """Each step's loss and gradient norm, and the loss on all rows at the end, from transformers and torch alone."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    path, optim = config.actor_rollout_ref.model.path, config.actor_rollout_ref.actor.optim
    model, tokenizer = AutoModelForCausalLM.from_pretrained(path), AutoTokenizer.from_pretrained(path)
    optimizer = torch.optim.AdamW(model.parameters(), lr=optim.lr, weight_decay=optim.weight_decay)

    def encode(row):
        tokens, labels = [], []
        for message in row["messages"]:
            parts = f"<|im_start|>{message['role']}\n", f"{message['content']}<|im_end|>", "\n"
            for part, is_trained in zip(parts, (False, message["role"] == "assistant", False), strict=True):
                tokens += (added := tokenizer.encode(part))
                labels += added if is_trained else [-100] * len(added)
        return torch.tensor(tokens), torch.tensor(labels)

    def loss_of(rows):
        tokens, labels = zip(*map(encode, rows), strict=True)
        pad = torch.nn.utils.rnn.pad_sequence
        return model(pad(tokens, True), labels=pad(labels, True, -100)).loss

    losses, norms = [], []
    for step in range(steps):
        (loss := loss_of(ROWS[step % 3 * 4 :][:4])).backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
        losses.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return losses, norms, loss_of(ROWS[:7]).item()


def column(config, key):
    return [line[key] for line in read_curve(config.trainer.default_local_dir) if key in line]


def check_against_plain_loop(config, record_property):
    losses, norms, last = plain_loop(config, 8)
    found = [*column(config, "train/loss"), column(config, "val/loss")[-1]]
    record_property("losses", json.dumps({"sft": found, "plain": [*losses, last]}))
    assert losses[-1] < 0.8 * losses[0]
    assert found == pytest.approx([*losses, last], rel=0.01)
    assert column(config, "train/grad_norm") == pytest.approx(norms, rel=0.05)


@pytest.mark.cluster
@pytest.mark.sampled("0.9.1")
def test_it_trains_as_transformers_does_with_hooks_and_saves(cpu_cluster, tiny_job, recorder, events, record_property):
    config = tiny_job(*JOB, "trainer.val_before_train=true", "trainer.test_freq=5", "trainer.save_freq=5")
    before = config.copy()

    last = verl_compat.sft(config, ROWS, recorder, val_dataset=ROWS[:7])

    check_against_plain_loop(config, record_property)
    order, metrics = events.take()
    assert config == before
    assert last == metrics[-1]
    validation = [("validate_begin",), ("validate_end", False)]
    expected = [("lock",), ("init_workers_begin",), ("init_workers_end",), ("train_begin",), *validation]
    for step in range(1, 9):
        due = [*validation, ("save_checkpoint", step == 8)] * (step in (5, 8))
        expected += [("unlock",), ("lock",), ("step_begin", step), *due, ("step_end", step)]
    assert order == [*expected, ("train_end",), ("unlock",)]
    folder = Path(config.trainer.default_local_dir)
    assert sorted(os.listdir(folder)) == ["global_step_8", "latest_checkpointed_iteration.txt", "metrics.jsonl"]
    with pytest.raises(ConfigError, match=r"saved by sft.* export"):
        verl_compat.run(tiny_job())


@pytest.mark.cluster
@pytest.mark.full
@pytest.mark.parametrize(
    ("strategy", "settings"),
    [
        pytest.param("fsdp", ["trainer.n_gpus_per_node=2"], id="fsdp-2"),
        pytest.param("fsdp2", ["trainer.n_gpus_per_node=2", f"{ACTOR}.use_dynamic_bsz=true"], id="fsdp2-2-dynamic"),
        pytest.param("megatron", ["trainer.n_gpus_per_node=2"], id="megatron-2", marks=pytest.mark.engines),
    ],
)
def test_strategies_and_ranks_give_the_same_losses(cpu_cluster, tiny_job, strategy, settings, record_property):
    config = tiny_job(*JOB, *settings, "trainer.save_freq=8", strategy=strategy)
    verl_compat.sft(config, ROWS, val_dataset=ROWS[:7])
    check_against_plain_loop(config, record_property)


@pytest.mark.cluster
@pytest.mark.full
def test_a_resume_repeats_and_loses_nothing(cpu_cluster, tiny_job, changed):
    class Interrupted(verl_compat.Trainer):
        def on_batch(self, step, batch):
            self.log({"rows": sum(int(row) * 12**place for place, row in enumerate(batch.non_tensor_batch["index"]))})

        def on_step_end(self, step, metrics):
            if step == self.config.trainer.get("fail_at"):
                raise RuntimeError("preempted")
            if step == 7:
                self.stop()

    schedule = f"{ACTOR}.optim.lr_warmup_steps=6"
    config = tiny_job(*JOB, schedule, "data.shuffle=true", "trainer.save_freq=2", "trainer.max_actor_ckpt_to_keep=1")
    with pytest.raises(RuntimeError, match="preempted"):
        verl_compat.sft(changed(config, trainer__fail_at=5), ROWS, Interrupted)
    fifth = read_curve(config.trainer.default_local_dir)[-1]
    with pytest.raises(ConfigError, match="other prompts"):
        verl_compat.sft(config, ROWS[::-1], Interrupted)

    verl_compat.sft(config, ROWS, Interrupted)

    folder = Path(config.trainer.default_local_dir)
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5, 6, 7]
    for key in ("rows", "train/loss", "train/lr", "train/grad_norm"):
        assert lines[4][key] == pytest.approx(fifth[key])
    epochs = [
        [line["rows"] // 12**place % 12 for line in part for place in range(4)] for part in (lines[:3], lines[3:6])
    ]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(12))
    assert epochs[0] != epochs[1]
    assert [actor.parent.name for actor in sorted(folder.glob("*/actor"))] == ["global_step_4", "global_step_7"]


class TestBeforeTheJob:
    @pytest.fixture(autouse=True)
    def never_starts(self, monkeypatch):
        monkeypatch.setattr(launch, "start", lambda config, *_: config)

    def test_a_config_needs_nothing_about_the_rollout(self, tiny_job):
        from verl_compat.config import build

        model = tiny_job().actor_rollout_ref.model.path
        settings = ["data.train_batch_size=6", f"{ACTOR}.ppo_micro_batch_size_per_gpu=4", "trainer.total_epochs=5"]
        config = build({"actor_rollout_ref.model.path": model}, [*settings, "trainer.n_gpus_per_node=1"]).config

        settled = verl_compat.sft(config, ROWS)

        assert settled.trainer.total_training_steps == 10
        assert settled.actor_rollout_ref.actor.ppo_micro_batch_size_per_gpu == 3

    @pytest.mark.parametrize(
        ("settings", "cause"),
        [
            (["data.train_batch_size=16"], "has 12 rows"),
            (["trainer.n_gpus_per_node=3"], "data-parallel ranks"),
            (["trainer.total_epochs=0"], "total_epochs is 0"),
            (["data.max_prompt_length=20"], "Row 0 of train_dataset has 43 tokens"),
            ([f"{ACTOR}.ppo_micro_batch_size_per_gpu=null"], "use_dynamic_bsz"),
            ([f"{ACTOR}.use_dynamic_bsz=true", f"{ACTOR}.ppo_max_token_len_per_gpu=9"], "longest row"),
            (["trainer.val_only=true"], "no val_dataset"),
        ],
    )
    def test_refusals(self, tiny_job, settings, cause):
        with pytest.raises(ConfigError, match=cause):
            verl_compat.sft(tiny_job(*settings), ROWS)

    def test_the_checkpoint_of_an_rl_job_is_not_resumed(self, tiny_job):
        config = tiny_job()
        (folder := Path(config.trainer.default_local_dir, "global_step_1", "actor")).mkdir(parents=True)
        (folder.parents[1] / "latest_checkpointed_iteration.txt").write_text("1")
        (folder.parent / "verl_compat.json").write_text('{"format": 3, "maths": "stable"}')
        with pytest.raises(ConfigError, match="saved by an RL job"):
            verl_compat.sft(config, ROWS)
