"""Marks each optimizer step of a worker for `losses`, in each kind of worker. This runs in the worker."""

from __future__ import annotations

from typing import Any
from unittest import mock

import torch
from verl.utils.device import get_device_name

from verl_compat.errors import ConfigError
from verl_compat.native.like import losses
from verl_compat.native.like.aggregation import Totals
from verl_compat.native.like.losses import MiniBatch, Role
from verl_compat.native.like.settings import Training


def install(worker: Any, plan: Training, loss_mode: str) -> None:
    losses.replace_aggregation()
    if plan.role == "actor":
        losses.replace_policy_loss(loss_mode)
    if role := losses.ROLES.get(plan.role):
        role.plan = plan
        return
    trainer = getattr(worker, plan.role, worker)
    if (engine := getattr(trainer, "engine", None)) is not None:
        _in_engine(engine, role := Role(plan, True, engine.optimizer))
    elif (optimizer := getattr(trainer, f"{plan.role}_optimizer", None)) is not None:
        (_in_legacy_megatron if plan.megatron else _in_legacy_fsdp)(trainer, role := Role(plan, False, optimizer))
    else:
        raise ConfigError(f"verl_compat.like needs verl's own workers, and the {plan.role} is a {type(worker)}.")
    losses.ROLES[plan.role] = role


def _in_engine(engine: Any, role: Role) -> None:
    from verl.utils.tensordict_utils import assign_non_tensor, get_non_tensor_data

    train, is_first = engine.train_batch, True

    def train_batch(data: Any, loss_function: Any) -> Any:
        nonlocal is_first
        assign_non_tensor(data, **role.plan.splitting)
        is_last = get_non_tensor_data(data, "update_lr_scheduler", False)
        mini_batch, is_first = MiniBatch(role, len(data), is_first and is_last), is_last

        def loss_with_totals(*, data: Any, **rest: Any) -> Any:
            ranks = data["dp_size"]
            mini_batch.totals = Totals(mini_batch.replies, data["batch_num_tokens"] / ranks, ranks)
            return loss_function(data=data, **rest)

        with losses.training(mini_batch):
            return train(data, loss_function=loss_with_totals)

    engine.train_batch = train_batch


def _in_legacy_fsdp(trainer: Any, role: Role) -> None:
    """Its update is one loop over epochs and mini-batches, so it is called for one mini-batch at a time."""
    method = "update_policy" if role.plan.role == "actor" else "update_critic"
    update, forward = getattr(trainer, method), trainer._forward_micro_batch

    def update_in_steps(data: Any) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        order = _mini_batch_rows(trainer, len(data), role.plan.shuffle_seed)
        for rows in order:
            part = data.select_idxs(rows)
            mini_batch = MiniBatch(role, trainer.config.ppo_mini_batch_size, len(order) == 1, _totals(part, role))

            def forward_and_keep(inputs: Any, *args: Any, now: MiniBatch = mini_batch, **options: Any) -> Any:
                now.old_log_probs = inputs.get("old_log_probs")
                return forward(inputs, *args, **options)

            with (
                losses.training(mini_batch),
                mock.patch.dict(vars(trainer.config), ppo_epochs=1),
                mock.patch.object(trainer, "_forward_micro_batch", forward_and_keep),
            ):
                for name, values in update(data=part).items():
                    metrics[name] = metrics[name] + values if name in metrics else values
        return metrics

    setattr(trainer, method, update_in_steps)


def _mini_batch_rows(trainer: Any, replies: int, seed: int | None) -> list[list[int]]:
    rank = torch.distributed.get_rank() // trainer.ulysses_sequence_parallel_size
    generator = torch.Generator().manual_seed((seed or 0) + rank)
    # A loader, as in the engine workers, since it draws from the generator in a way of its own.
    loader = torch.utils.data.DataLoader(
        range(replies), trainer.config.ppo_mini_batch_size, shuffle=seed is not None, generator=generator
    )
    return [rows.tolist() for _ in range(trainer.config.ppo_epochs) for rows in loader]


def _in_legacy_megatron(trainer: Any, role: Role) -> None:
    forward_backward = trainer.forward_backward_batch

    def forward_backward_batch(data: Any, forward_only: bool = False, **options: Any) -> Any:
        if forward_only:
            return forward_backward(data, forward_only=True, **options)
        with losses.training(MiniBatch(role, len(data), False, _totals(data, role))):
            return forward_backward(data, **options)

    trainer.forward_backward_batch = forward_backward_batch


def _totals(data: Any, role: Role) -> Totals | None:
    if not role.plan.over_whole_batch:
        return None
    tensors = data.batch
    # Megatron's critic is given no response mask.
    mask = tensors.get("response_mask", tensors["attention_mask"][:, -tensors["responses"].shape[1] :])
    tokens = mask.sum().to(get_device_name())
    torch.distributed.all_reduce(tokens)
    # Ranks that share their replies count them alike, so the mean over all ranks is the one over the groups.
    ranks = torch.distributed.get_world_size()
    return Totals(len(data), tokens.item() / ranks, ranks)
