"""The settings that both namespaces hold."""

from typing import NamedTuple

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
CORRECTION = "algorithm.rollout_correction"


class Shared(NamedTuple):
    #: Under `rllm.`
    rllm: str
    #: What rllm's own YAML gives it.
    default: object
    #: Its names in verl. Releases and backends have different ones, and each that the config has is used.
    verl: tuple[str, ...]


def _same_name(rllm: str, verl: str, **defaults: object) -> list[Shared]:
    return [Shared(f"{rllm}.{name}", default, (f"{verl}.{name}",)) for name, default in defaults.items()]


SHARED = (
    *_same_name("data", "data", train_batch_size=64, max_prompt_length=2048, max_response_length=30720),
    *_same_name("trainer", "trainer", project_name="rllm-training", experiment_name="default", logger=["console"]),
    *_same_name("trainer", "trainer", total_epochs=10, save_freq=20, test_freq=5),
    *_same_name("trainer", "trainer", val_before_train=False, val_only=False),
    Shared("trainer.total_batches", -1, ("trainer.total_training_steps",)),
    Shared("rollout.n", 8, (f"{ROLLOUT}.n",)),
    Shared("rollout.n_val", 1, (f"{ROLLOUT}.val_kwargs.n",)),
    Shared("rollout.train.max_tokens", "${rllm.data.max_response_length}", (f"{ROLLOUT}.response_length",)),
    *_same_name("rollout.train", ROLLOUT, temperature=1.0, top_p=1.0, top_k=None),
    *_same_name("rollout.val", f"{ROLLOUT}.val_kwargs", temperature=1.0, top_p=1.0, top_k=None),
    *_same_name("algorithm", "algorithm", adv_estimator="grpo", norm_adv_by_std_in_grpo=True),
    Shared("algorithm.loss_fn", None, (f"{ACTOR}.policy_loss.loss_mode",)),
    Shared("algorithm.loss_agg_mode", None, (f"{ACTOR}.loss_agg_mode",)),
    Shared("algorithm.kl_beta", 0.0, (f"{ACTOR}.kl_loss_coef",)),
    Shared("algorithm.eps_clip", 0.2, (f"{ACTOR}.clip_ratio_low", f"{ACTOR}.clip_ratio")),
    Shared("algorithm.eps_clip_high", None, (f"{ACTOR}.clip_ratio_high",)),
    Shared("algorithm.warmup_steps", -1, (f"{ACTOR}.optim.lr_warmup_steps",)),
    Shared("algorithm.warmup_steps_ratio", 0.0, (f"{ACTOR}.optim.lr_warmup_steps_ratio",)),
    Shared(
        "algorithm.lr_schedule",
        "constant",
        tuple(f"{ACTOR}.optim.{name}" for name in ("lr_scheduler_type", "lr_decay_style", "decay_type")),
    ),
    Shared(
        "algorithm.router_replay",
        "disabled",
        tuple(f"{ACTOR}{engine}.router_replay.mode" for engine in (".megatron", ".veomni", "")),
    ),
    Shared(f"{CORRECTION}.bypass_mode", False, (f"{CORRECTION}.bypass_mode",)),
    Shared(f"{CORRECTION}.tis_mode", None, (f"{CORRECTION}.rollout_is",)),
    Shared(f"{CORRECTION}.tis_cap", 2.0, (f"{CORRECTION}.rollout_is_threshold",)),
)
