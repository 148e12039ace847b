"""Reads the place in the data from a StatefulDataLoader's state, and writes it as another loader wants it.

The state's shape depends on the sampler, on the number of loader workers and on torchdata's version. The names of
its counters do not, so they are found by name.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor
    from torchdata.stateful_dataloader import StatefulDataLoader

State = dict[str, Any]

#: Our entry in `data.pt`. verl and torchdata do not read it.
NOTES = "verl_compat"
_BATCH_COUNTERS = ("_num_yielded", "_sampler_iter_yielded", "_snapshot_step")
_SAMPLER = ("sampler_state", "sampler_iter_state")
_DATASET = ("dataset_state", "_worker_snapshots", "_last_yielded_worker_id", "_base_seed")
# The user's own objects fill these, with keys that could be taken for torchdata's.
_OPAQUE = {NOTES, *_SAMPLER, *_DATASET}


@dataclass(frozen=True)
class Place:
    """How far the loader had come in its epoch."""

    rows: int
    batches: int
    #: The generator's state from which the epoch was shuffled, if the checkpoint has it.
    order: Tensor | None
    #: The loader had been asked for a batch after its last.
    finished: bool

    def ends_epoch(self, size: int) -> bool:
        """Whether `size` rows leave no whole batch, for the loader that saved this."""
        return self.finished or (self.batches > 0 and 0 <= size - self.rows < self.rows // self.batches)


def read(state: State) -> Place:
    drawn = _find(state, "sampler_iter_state")
    order = drawn.get("generator") if isinstance(drawn, dict) else None
    return Place(
        rows=_find(state, "samples_yielded") or 0,
        batches=_find(state, "_sampler_iter_yielded") or 0,
        order=state.get(NOTES, {}).get("order") if order is None else order,
        finished=bool(state.get("_iterator_finished")),
    )


def has_same_workers(state: State, loader: StatefulDataLoader) -> bool:
    return (_find(state, "_num_workers") or 0) == loader.num_workers


def for_loader(loader: StatefulDataLoader, saved: State, order: Tensor | None) -> State:
    """The place of `saved` in the shape of `loader`. With no `order`, the sampler's own state is kept."""
    place = read(saved)
    loader.load_state_dict({})
    loader.next_iter_state = None
    state = deepcopy(loader.state_dict())
    kept = [*(_SAMPLER if order is None else ()), *(_DATASET if has_same_workers(saved, loader) else ())]
    values = {key: value for key in kept if (value := _find(saved, key)) is not None}
    values |= dict.fromkeys(_BATCH_COUNTERS, place.rows // loader.batch_size)
    values |= {"samples_yielded": place.rows, "_iterator_finished": place.finished}
    if order is not None:
        values["sampler_iter_state"] = {"yielded": place.rows, "generator": order}
    for part in _parts(state):
        part.update({key: value for key, value in values.items() if key in part})
    return state


def _find(state: State, key: str) -> Any:
    return next((part[key] for part in _parts(state) if key in part), None)


def _parts(state: State) -> Iterator[State]:
    yield state
    for key, value in state.items():
        if isinstance(value, dict) and key not in _OPAQUE:
            yield from _parts(value)


class Untrained:
    """The prompts that a fully async job has drawn from its loader, and has not trained on yet."""

    def __init__(self, resumed: State | None = None) -> None:
        #: The loader's state before each draw that is not trained on yet, in the order of drawing.
        self._before: dict[int, State] = {}
        self._draw_of: dict[int, int] = {}
        self._queued: deque[int] = deque()
        self._draws = self._taken = 0
        self._trained_earlier = set((resumed or {}).get(NOTES, {}).get("trained", ()))

    def admit(self, sample: int, before: State) -> bool:
        """Note the next draw. False if the run that saved the checkpoint has trained on it."""
        draw, self._draws = self._draws, self._draws + 1
        if draw in self._trained_earlier:
            return False
        self._before[draw], self._draw_of[sample] = before, draw
        return True

    def queue(self, sample: int) -> None:
        self._queued.append(self._draw_of.pop(sample))

    def take(self, total: int) -> None:
        """`total` samples have left the queue since the start."""
        while self._taken < total and self._queued:
            del self._before[self._queued.popleft()]
            self._taken += 1

    def state(self, now: State) -> State:
        """The loader at its first untrained prompt, and how far after it each trained one comes."""
        first = next(iter(self._before), self._draws)
        state = self._before.get(first, now)
        trained = {*range(first, self._draws), *self._trained_earlier} - self._before.keys()
        return {**state, NOTES: {**state[NOTES], "trained": sorted(draw - first for draw in trained if draw >= first)}}
