"""Interrupts verl's loop when the driver asks, or when the loop would wait for ever."""

from __future__ import annotations

import logging
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from verl_compat.cluster import shipping, shutdown
from verl_compat.errors import ConfigError

if TYPE_CHECKING:
    from omegaconf import DictConfig

POLL_SECONDS = 0.5
#: Ray is asked about the actors on every so many polls.
POLLS_PER_CHECK = 4
#: How long a save may go on after the job was told to stop, and the key that changes it. Kubernetes waits 30 s.
SAVE_SECONDS, SAVE_SECONDS_KEY = 25, "verl_compat.save_seconds"
#: An interrupt can be swallowed, or lead to a clean-up that waits as well.
REPEAT_SECONDS = 10
_DAY = 86_400
# A real signal, since nothing else wakes an event loop or a lock. Ray blocks SIGINT in its workers,
# and this one does no harm if it comes late.
_SIGNAL = signal.SIGURG

logger = logging.getLogger(__name__)


class Watch:
    """For the process of a trainer. `watching` needs its main thread."""

    def __init__(self, stop_key: str | None) -> None:
        self._stop_key = stop_key
        self._over = threading.Event()
        self._fault: Exception | None = None
        self._due: float | None = None
        self._held_for = 0.0

    @contextmanager
    def watching(self) -> Iterator[None]:
        """A stop leaves the block as KeyboardInterrupt, and a fault as the error that names it."""
        from ray.exceptions import RayActorError

        from verl_compat.cluster import health

        self._health = health.Health()
        signal.signal(_SIGNAL, self._interrupt)
        threading.Thread(target=self._watch, daemon=True).start()
        try:
            try:
                yield
            finally:
                self._over.set()
        except KeyboardInterrupt:
            if self._fault is None:
                raise
            raise self._fault from None
        except RayActorError as error:
            # The same error, whether verl's loop or this watch has met the death first.
            if (death := self._fault or self._health.death()) is None:
                raise
            raise death from error

    @contextmanager
    def uninterrupted(self, seconds: float = SAVE_SECONDS) -> Iterator[None]:
        """An interrupt waits for this block, for `seconds` at most."""
        self._held_for = seconds
        try:
            yield
        finally:
            self._held_for = 0.0
        self._interrupt()

    def _watch(self) -> None:
        polls = 0
        while not self._over.wait(POLL_SECONDS):
            polls += 1
            if self._due is None and self._must_end(check_actors=polls % POLLS_PER_CHECK == 0):
                self._due = time.monotonic()
            elif self._due is not None:
                signal.pthread_kill(threading.main_thread().ident or 0, _SIGNAL)

    def _must_end(self, check_actors: bool) -> bool:
        try:
            if self._stop_key and shipping.read(self._stop_key):
                return True
            if check_actors:
                self._fault = self._health.death() or self._health.starvation()
        except Exception:
            logger.debug("Ray did not answer. The next poll asks again.", exc_info=True)
        return self._fault is not None

    def _interrupt(self, *_: object) -> None:
        if self._due is None or self._over.is_set():
            return
        if time.monotonic() >= self._due + self._held_for:
            self._due = time.monotonic() + REPEAT_SECONDS
            # Ray's own waits let no other exception through.
            raise KeyboardInterrupt


def parse_save_seconds(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= _DAY:
        raise ConfigError(f"{SAVE_SECONDS_KEY} is {value!r}. Give a number of seconds, from 0 to {_DAY}.")
    return value


def save_seconds(config: DictConfig) -> float:
    from omegaconf import OmegaConf

    value = OmegaConf.select(config, SAVE_SECONDS_KEY)
    return SAVE_SECONDS if value is None else parse_save_seconds(value)


def watch(stop_key: str | None = None) -> Watch:
    """For the process of a trainer. Inside its `watching()`, a dead actor or the driver's stop ends the job."""
    shutdown.restore_sigterm()
    return Watch(stop_key)
