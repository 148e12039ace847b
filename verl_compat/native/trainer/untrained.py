"""Which of the prompts that the fully async rollouter has drawn have not reached the trainer.

Its loader runs more than a hundred prompts ahead, and their replies finish in any order.
"""

from __future__ import annotations

from collections import deque

from verl_compat.native.trainer.loader_state import NOTES, State


class Untrained:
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
