"""Changes how one role's worker trains, in each kind of worker. This runs in the worker."""

from __future__ import annotations

from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import torch
from verl.utils.device import get_device_name

from verl_compat.catalog.maths import INSTALLED, KEY, Rule
from verl_compat.errors import ConfigError
from verl_compat.installed.patching import patch
from verl_compat.maths import correction, losses
from verl_compat.maths.logged import Steps
from verl_compat.maths.losses import MiniBatch, Role
from verl_compat.maths.plan import Totals

if TYPE_CHECKING:
    from tensordict import TensorDict
    from verl.workers.engine.base import BaseEngine

    from verl_compat.installed.protocols import Batch, Original
    from verl_compat.maths.changes import Changes, MicroBatches

_roles: dict[str, Role] = {}
_undo: dict[str, ExitStack] = {}


def install(worker: object, role: str, changes: Changes) -> None:
    """These take the place of the role's earlier changes."""
    _roles.pop(role, None)
    _undo.pop(role, ExitStack()).close()
    undo = _undo[role] = ExitStack()
    trainer: Any = getattr(worker, role, worker)
    engine = getattr(trainer, "engine", None)
    if changes.kl_with_plus:
        undo.push(correction.accept_kl_with_plus.apply())
    if changes.correction is not None:
        undo.push(correction.correct_in_policy_loss.apply(changes.correction))
    if changes.reads_old_log_probs:
        undo.push(_setting(trainer.config, use_rollout_log_probs=True))
    if changes.micro_batches and engine is not None:
        undo.push(split_critics_batch.on(engine, changes.micro_batches, engine))
    if (plan := changes.plan) is None:
        return
    if engine is None and _optimizer(trainer, role) is None:
        raise ConfigError(
            f"{KEY}={plan.maths.name} needs verl's own workers, and the {role} is a {type(worker).__name__}. "
            f"Set +{KEY}={INSTALLED} to keep that worker's own maths."
        )
    state = _roles[role] = Role(plan, engine is not None, changes.loss_settings)
    # These serve both roles, and do nothing outside a marked step.
    for shared in (losses.aggregate_as_chosen, losses.split_as_chosen, losses.weigh_policy_loss):
        shared.apply()
    if engine is not None:
        undo.push(mark_engine_steps.on(engine, state, [True]))
    elif plan.megatron:
        undo.push(mark_megatron_steps.on(trainer, state))
    else:
        undo.push(mark_fsdp_steps.on(trainer, state, trainer, name="update_critic" if role == "critic" else ""))


def take_steps(role: str) -> Steps:
    return _roles[role].take_steps()


def learning_rate(worker: object, role: str) -> float | None:
    trainer = getattr(worker, role, worker)
    groups = getattr(_optimizer(trainer, role), "param_groups", None)
    return float(groups[0]["lr"]) if groups else None


def _optimizer(trainer: object, role: str) -> object:
    return getattr(getattr(trainer, "engine", None), "optimizer", None) or getattr(trainer, f"{role}_optimizer", None)


@patch("verl.workers.engine.base:BaseEngine.train_batch")
def split_critics_batch(
    asked: MicroBatches, engine: BaseEngine, train: Original, data: TensorDict, loss_function: Original
) -> object:
    """The engine critic does not read its micro-batch settings, and always makes dynamic ones."""
    from verl.utils.tensordict_utils import assign_non_tensor

    if asked.tokens:
        assign_non_tensor(data, use_dynamic_bsz=True, max_token_len_per_gpu=asked.tokens)
    else:
        most = asked.rows_per_rank or max(asked.rows // engine.get_data_parallel_size(), 1)
        # The engine takes only whole micro-batches.
        rows = max(size for size in range(1, most + 1) if len(data) % size == 0)
        assign_non_tensor(data, use_dynamic_bsz=False, micro_batch_size_per_gpu=rows)
    return train(data, loss_function=loss_function)


@patch("verl.workers.engine.base:BaseEngine.train_batch")
def mark_engine_steps(
    role: Role, is_first: list[bool], train: Original, data: TensorDict, loss_function: Any
) -> object:
    """A loss must know which optimizer step it belongs to, and the size of that step's mini-batch."""
    from verl.utils.tensordict_utils import get_non_tensor_data

    is_last = get_non_tensor_data(data, "update_lr_scheduler", False)
    mini_batch, is_first[0] = MiniBatch(role, len(data), is_first[0] and is_last), is_last

    def loss_with_totals(*, data: TensorDict, **rest: object) -> object:
        ranks = data["dp_size"]
        # A project may divide by another number than that of the rows.
        responses = get_non_tensor_data(data, "global_batch_size", mini_batch.responses * ranks) / ranks
        mini_batch.totals = Totals(responses, data["batch_num_tokens"] / ranks, ranks)
        loss, metrics = loss_function(data=data, **rest)
        if Rule.SUMMED_VALUE_LOSS in role.plan.maths.rules and "critic/vf_loss" in metrics:
            # These maths log the mean of the micro-batches. From 0.9.0 verl sums the metric, unless it is a number.
            metrics["critic/vf_loss"] = loss.item()
        return loss, metrics

    with losses.training(mini_batch, data):
        return train(data, loss_function=loss_with_totals)


@patch("verl.workers.actor.dp_actor:DataParallelPPOActor.update_policy")
def mark_fsdp_steps(role: Role, trainer: Any, update: Original, data: Batch) -> dict[str, list[float]]:
    """A loss must know its mini-batch. A legacy FSDP update loops over them all, so it is called for one at a time."""
    metrics: dict[str, list[float]] = {}
    order = _mini_batch_rows(trainer, len(data), role.plan.shuffle_seed)
    for rows in order:
        part = data if rows == list(range(len(data))) else data.select_idxs(rows)
        mini_batch = MiniBatch(role, trainer.config.ppo_mini_batch_size, len(order) == 1, _totals(part, role))
        with (
            losses.training(mini_batch, part.batch),
            _setting(trainer.config, ppo_epochs=1),
            _keep_old_log_probs.on(trainer, mini_batch),
        ):
            for name, values in update(data=part).items():
                metrics[name] = metrics[name] + values if name in metrics else values
    return metrics


@patch("verl.workers.actor.dp_actor:DataParallelPPOActor._forward_micro_batch")
def _keep_old_log_probs(
    mini_batch: MiniBatch, forward: Original, inputs: dict[str, torch.Tensor], *args: object, **options: object
) -> object:
    """An update that has one mini-batch ignores `old_log_probs`, and each of ours has one."""
    mini_batch.old_log_probs = inputs.get("old_log_probs")
    return forward(inputs, *args, **options)


def _mini_batch_rows(trainer: Any, responses: int, seed: int | None) -> list[list[int]]:
    rank = torch.distributed.get_rank() // trainer.ulysses_sequence_parallel_size
    generator = torch.Generator().manual_seed((seed or 0) + rank)
    # A loader, as in the engine workers, since it draws from the generator in a way of its own.
    loader = torch.utils.data.DataLoader(
        range(responses), trainer.config.ppo_mini_batch_size, shuffle=seed is not None, generator=generator
    )
    return [rows.tolist() for _ in range(trainer.config.ppo_epochs) for rows in loader]


@patch("verl.workers.actor.megatron_actor:MegatronPPOActor.forward_backward_batch")
def mark_megatron_steps(
    role: Role, run: Original, data: Batch, forward_only: bool = False, **options: object
) -> object:
    """A loss in a legacy Megatron actor or critic must know its optimizer step, and the size of that mini-batch."""
    if forward_only:
        return run(data, forward_only=True, **options)
    with losses.training(MiniBatch(role, len(data), False, _totals(data, role)), data.batch):
        return run(data, **options)


def _totals(data: Batch, role: Role) -> Totals | None:
    if not role.plan.over_whole_batch:
        return None
    tensors = data.batch
    # Megatron's critic is given no response mask.
    mask = tensors.get("response_mask", tensors["attention_mask"][:, -tensors["responses"].shape[1] :])
    tokens = mask.sum().to(get_device_name())
    torch.distributed.all_reduce(tokens)
    # Ranks that share their responses count them alike, so the mean over all ranks is the one over the groups.
    ranks = torch.distributed.get_world_size()
    return Totals(len(data), tokens.item() / ranks, ranks)


def _setting(config: object, **values: object) -> ExitStack:
    """Sets fields of a frozen config, and returns the undo."""
    undo = ExitStack()
    undo.callback(vars(config).update, {name: getattr(config, name, None) for name in values})
    vars(config).update(values)
    return undo
