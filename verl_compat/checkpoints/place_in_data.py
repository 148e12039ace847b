"""Keeps a job's place in its training data from a checkpoint to the next run, on whichever release that is."""

from __future__ import annotations

import hashlib
import io
import json
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch
from torch.utils.data import RandomSampler, SequentialSampler
from torchdata.stateful_dataloader import sampler as stateful

from verl_compat.checkpoints import anywhere, loader_state, resuming
from verl_compat.checkpoints.loader_state import NOTES, State
from verl_compat.errors import ConfigError, VerlCompatWarning
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from torch.utils.data import Sampler
    from torchdata.stateful_dataloader import StatefulDataLoader

    from verl_compat.installed.protocols import Original, VerlTrainer

_DIGESTED_ROWS = 8


class _NotingSampler(RandomSampler):
    """torch's sampler, which verl 0.6 shuffles with, has no state that says which order an epoch has."""

    order: torch.Tensor | None = None

    def __iter__(self) -> Iterator[int]:
        self.order = self.generator.get_state()
        yield from super().__iter__()


def check_before_workers(trainer: VerlTrainer) -> None:
    """Call this between building verl's trainer and starting its workers."""
    if getattr(trainer, "train_dataloader", None) is not None:
        check(trainer.train_dataloader, trainer.config)
    elif hasattr(trainer, "_init_dataloader"):
        _check_new_loader.on(trainer, trainer)


@patch("verl.trainer.ppo.v1.trainer_base:PPOTrainer._init_dataloader")
def _check_new_loader(trainer: VerlTrainer, make_loaders: Original) -> None:
    """The v1 trainer builds its loader and its workers in one method, and the data must be checked between the two."""
    make_loaders()
    check(trainer.train_dataloader, trainer.config)


def check(loader: StatefulDataLoader, config: DictConfig) -> None:
    """Refuse a checkpoint whose place means nothing in this data."""
    if (file := resuming.data_file(config)) is None or (saved := _saved_state(config)) is None:
        return
    change = _change(loader, saved)
    if not _ends_epoch(saved):
        digests = {saved.get(NOTES, {}).get("digest"), _digest(loader.dataset, config)} - {None}
        if change or len(digests) > 1:
            raise ConfigError(
                f"{file} holds a place in the middle of an epoch, but {change or 'the data has other prompts now'}. "
                f"Resume with the same data and data.shuffle. {resuming.how_to_restart_data(file)}"
            )
    elif change:
        message = f"{file} was saved at the end of an epoch, and {change}. The next epoch reads all of the new data."
        warnings.warn(message, VerlCompatWarning, stacklevel=1)


def resume(trainer: VerlTrainer, load_checkpoint: Callable[[], None], *, counts_epochs: bool) -> State | None:
    """`load_checkpoint` is verl's own. `counts_epochs` says that the trainer's loop runs once for each epoch.

    Returns the loader's state from which the job goes on, if there is one.
    """
    loader, config = trainer.train_dataloader, trainer.config
    _add_notes(loader, config)
    resuming.bring_here(config)
    load_checkpoint()
    # From 0.8.0 verl leaves the state out when the step looks like the end of an epoch, and repeats the first order.
    saved = loader.next_iter_state or (_saved_state(config) if trainer.global_steps else None)
    trainer.global_steps = resuming.noted_step(config) or trainer.global_steps
    if saved is None:
        return None
    if _change(loader, saved) or (resuming.checkpoint(config) and not resuming.data_file(config)):
        loader.next_iter_state = None
        return None
    _restore(loader, saved, trainer.global_steps)
    place = loader_state.read(saved)
    if counts_epochs and not place.finished and place.rows + loader.batch_size > len(loader.sampler):
        # The loader would resume empty, and verl would count that as a whole epoch.
        next(iter(loader), None)
    return saved


def _restore(loader: StatefulDataLoader, saved: State, step: int) -> None:
    sampler, place = loader.batch_sampler.sampler, loader_state.read(saved)
    if not _shuffles(sampler):
        as_it_is = not _is_verl(sampler) and loader_state.has_same_workers(saved, loader)
        loader.load_state_dict(saved if as_it_is else loader_state.for_loader(loader, saved, None))
        return
    order = place.order
    if order is None:
        epoch_steps = len(sampler) // max(place.rows // max(place.batches, 1), 1)
        order = _order_on_06(sampler, epoch=max(step - place.batches, 0) // epoch_steps)
    loader.load_state_dict(loader_state.for_loader(loader, saved, order))
    sampler.generator.set_state(order)


def _order_on_06(sampler: Sampler, epoch: int) -> torch.Tensor:
    """verl 0.6 saves no order, but it follows from the seed: torch's sampler draws from one generator."""
    generator = torch.Generator().manual_seed(sampler.generator.initial_seed())
    for _ in range(epoch):
        list(RandomSampler(range(len(sampler)), generator=generator))
    return generator.get_state()


def _add_notes(loader: StatefulDataLoader, config: DictConfig) -> None:
    """Have the loader's state say which data and which order it counts in."""
    sampler = loader.batch_sampler.sampler
    if type(sampler) is RandomSampler and _shuffles(sampler):
        sampler = loader.batch_sampler.sampler = _NotingSampler(sampler.data_source, generator=sampler.generator)
        if hasattr(loader.batch_sampler, "sampler_iter"):
            # Before 0.11, torchdata has begun the first epoch by now.
            loader.batch_sampler.sampler_iter = iter(sampler)
    _state_with_notes.on(loader, loader, _digest(loader.dataset, config))


@patch("torchdata.stateful_dataloader:StatefulDataLoader.state_dict")
def _state_with_notes(loader: StatefulDataLoader, digest: str | None, state_dict: Original) -> State:
    """The train loader's state names neither its data nor, on verl 0.6, its order."""
    notes = {"size": len(loader.dataset), "digest": digest}
    if isinstance(sampler := loader.batch_sampler.sampler, _NotingSampler):
        notes["order"] = sampler.order
    return {**state_dict(), NOTES: notes}


def _change(loader: StatefulDataLoader, saved: State) -> str | None:
    """What makes the saved place useless for this loader."""
    sampler, size = loader.batch_sampler.sampler, len(loader.dataset)
    place, notes = loader_state.read(saved), saved.get(NOTES)
    if notes and notes["size"] != size:
        return f"the training data had {notes['size']} rows then, and has {size} now"
    if not _is_verl(sampler):
        return None
    if place.rows > size:
        return f"{place.rows} rows had been read, and the training data has only {size} now"
    if place.order is not None and not _shuffles(sampler):
        return "the data was shuffled then, and is not now"
    if notes and place.order is None and _shuffles(sampler):
        return "the data is shuffled now, and was not then"
    return None


def _ends_epoch(saved: State) -> bool:
    return NOTES in saved and loader_state.read(saved).ends_epoch(saved[NOTES]["size"])


def _shuffles(sampler: Sampler) -> bool:
    """Whether each epoch is one permutation from the sampler's generator, as with `data.shuffle`."""
    if type(sampler) not in (RandomSampler, _NotingSampler, stateful.RandomSampler):
        return False
    return sampler.generator is not None and not sampler.replacement and len(sampler) == len(sampler.data_source)


def _is_verl(sampler: Sampler) -> bool:
    return type(sampler) is SequentialSampler or _shuffles(sampler)


def _digest(dataset: object, config: DictConfig) -> str | None:
    """Of a few prompts as the files have them. Each release makes something else of a row."""
    if isinstance(own := getattr(dataset, "verl_compat_digest", None), str):
        return own
    rows: Any = getattr(dataset, "dataframe", None)
    if not (hasattr(rows, "column_names") and len(rows)):
        return None
    prompts = [rows[len(rows) * part // _DIGESTED_ROWS].get(config.data.prompt_key) for part in range(_DIGESTED_ROWS)]
    return hashlib.sha256(json.dumps(prompts, sort_keys=True, default=lambda _: None).encode()).hexdigest()[:16]


def _saved_state(config: DictConfig) -> State | None:
    file = resuming.data_file(config)
    if file is None or (content := anywhere.read(file)) is None:
        return None
    return torch.load(io.BytesIO(content), weights_only=False) or None
