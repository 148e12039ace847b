"""Chooses the ways through a script, one reading after another, until each branch has been taken."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

_MOST_READINGS = 48
_PATIENCE = 3


class Branches:
    def __init__(self) -> None:
        self._taken: Counter[tuple[Hashable, int]] = Counter()
        #: The branches that have been taken, and all those inside them too.
        self._done: set[tuple[Hashable, int]] = set()
        self._ends: set[tuple[Hashable, int]] = set()
        self._is_complete = True

    def read_all(self, read: Callable[[], object]) -> None:
        idle = 0
        for _ in range(_MOST_READINGS):
            before, self._is_complete = len(self._taken), True
            read()
            idle = idle + 1 if len(self._taken) == before else 0
            if self._is_complete or idle == _PATIENCE:
                break

    def take(self, place: Hashable, count: int, possible: Sequence[int], enter: Callable[[int], bool]) -> None:
        """Enters one of the ``count`` branches at ``place``. Earlier choices have left only those ``possible``.

        ``enter`` says whether the branch ends the script, and so hides all that follows.
        """
        branch = min(((place, n) for n in possible), key=lambda b: (b in self._ends, b in self._done, self._taken[b]))
        self._taken[branch] += 1
        outside, self._is_complete = self._is_complete, True
        ends = enter(branch[1])
        if self._is_complete:
            self._done.add(branch)
            self._ends |= {branch} if ends else set()
        self._is_complete = outside and not ends and all((place, n) in self._done for n in range(count))
