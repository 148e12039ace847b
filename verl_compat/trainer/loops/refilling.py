"""Dynamic sampling: prompts in any number, and refills for the trainers whose `fit` samples once in each step."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING
from uuid import uuid4

import numpy as np
import torch
from tensordict import TensorDict
from torchdata.stateful_dataloader import StatefulDataLoader
from verl import DataProto

from verl_compat.checkpoints import place_in_data
from verl_compat.workers.batches import shallow_copy

if TYPE_CHECKING:
    from verl.trainer.ppo.ray_trainer import RayPPOTrainer

    from verl_compat.installed.protocols import Batch
    from verl_compat.trainer.session import Session


Columns = dict[str, torch.Tensor | np.ndarray]


def resume(trainer: RayPPOTrainer, session: Session, load: Callable[[], None], *, counts_epochs: bool) -> None:
    """As `place_in_data.resume`. A job that filters groups gets an `EndlessLoader`."""
    if (group_filter := session.algorithm.group_filter) is None:
        place_in_data.resume(trainer, load, counts_epochs=counts_epochs)
        return
    batches = trainer.train_dataloader
    # One prompt at a time, so that its state is the place after the last one that was sampled.
    rows = StatefulDataLoader(
        batches.dataset, sampler=batches.sampler, num_workers=batches.num_workers, collate_fn=list
    )
    trainer.train_dataloader = rows
    place_in_data.resume(trainer, load, counts_epochs=False)
    trainer.train_dataloader = EndlessLoader(rows, batches, group_filter.whole_round)


class EndlessLoader:
    """Stands for the data loader. An epoch of `fit` keeps its number of steps, however many prompts each takes."""

    def __init__(self, rows: StatefulDataLoader, batches: StatefulDataLoader, first_round: int) -> None:
        self._loader, self._steps, self._collate = rows, len(batches), batches.collate_fn
        self._rows, self._first_round = self._for_ever(), first_round

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Columns]:
        return (self.take() for _ in range(self._steps))

    def take(self, prompts: int | None = None) -> Columns:
        """By default, a step's first round."""
        return self._collate(list(itertools.islice(self._rows, prompts or self._first_round)))

    def _for_ever(self) -> Iterator[dict[str, object]]:
        while True:
            for (row,) in self._loader:
                # A tensor from a loader's worker keeps a file open for as long as it lives.
                yield {name: value.clone() if torch.is_tensor(value) else value for name, value in row.items()}


def sample_full_batch(
    trainer: RayPPOTrainer, session: Session, step: DataProto, requests: DataProto, generate: Callable[[Batch], Batch]
) -> Batch:
    """The kept groups' responses. `step` holds the prompts that `fit` will join them with, and is changed to match."""
    samples = trainer.config.actor_rollout_ref.rollout.n
    rounds: list[tuple[Batch, Batch]] = []

    def sample(count: int) -> Batch:
        prompts: DataProto = shallow_copy(step)
        repeated = requests
        if rounds:
            prompts = DataProto.from_single_dict(trainer.train_dataloader.take(count))
            prompts.non_tensor_batch["uid"] = np.array([str(uuid4()) for _ in range(len(prompts))], dtype=object)
            repeated = trainer._get_gen_batch(prompts).repeat(samples, interleave=True)
            repeated.meta_info = dict(requests.meta_info)
        responses = generate(repeated)
        rounds.append((prompts, responses))
        scored = shallow_copy(responses)
        scored.non_tensor_batch.update(prompts.repeat(samples, interleave=True).non_tensor_batch)
        return scored

    kept = session.fill(sample, len(trainer.train_dataloader))
    masks = [np.array([uid in kept for uid in prompts.non_tensor_batch["uid"]]) for prompts, _ in rounds]
    chosen = _join([prompts for prompts, _ in rounds], masks)
    step.batch, step.non_tensor_batch = chosen.batch, chosen.non_tensor_batch
    return _join([responses for _, responses in rounds], [mask.repeat(samples) for mask in masks])


def _join(batches: list[Batch], masks: list[np.ndarray]) -> Batch:
    """DataProto.concat wants the same columns and `meta_info` in each, and agent loops add what they like."""
    parts = [
        batch.select_idxs(mask.nonzero()[0].tolist()) for batch, mask in zip(batches, masks, strict=True) if mask.any()
    ]
    names = dict.fromkeys(name for part in parts for name in part.non_tensor_batch)
    columns = {
        name: np.concatenate([part.non_tensor_batch.get(name, np.full(len(part), None)) for part in parts])
        for name in names
    }
    if (tensors := parts[0].batch) is not None:
        # By key, since up to 0.6.1 the prompts have no tensor left, and torch cannot join such batches.
        joined = {key: torch.cat([part.batch[key] for part in parts]) for key in tensors.sorted_keys}
        tensors = TensorDict(joined, batch_size=[sum(map(len, parts))])
    return DataProto(tensors, columns, batches[-1].meta_info)
