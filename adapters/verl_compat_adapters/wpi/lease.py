"""One worker's buffers at its node's driver. They last from sync to sync, since a driver never gives back the
threads and descriptors that a staging takes."""

from __future__ import annotations

import asyncio
import logging
import os
import secrets
import tempfile
import threading
import weakref
from contextlib import ExitStack, suppress
from pathlib import Path

from . import claims
from .client import DriverClient, Notices, Router
from .plan import SEGMENTS, SENDER, Plan
from .settings import Settings, is_time_sliced
from .tensors import Segment, map_segment

logger = logging.getLogger(__name__)


class Lease:
    """Use ``with lease.during(plan)`` for each sync. A failed one ends the lease, as dropping it does."""

    def __init__(self, settings: Settings, plan: Plan, cuda_device: int | None) -> None:
        self.driver = DriverClient(settings)
        self.router = Router(settings, self.driver)
        self.segments: list[Segment] = []
        self.notices: list[Notices] = []
        self._settings = settings
        self._plan = plan
        self._cuda_device = cuda_device
        self._claims: claims.ClaimFile | None = None
        self._staging = threading.Lock()
        self._held = ExitStack()
        self._held.callback(self.driver.close)
        self._let_go = weakref.finalize(self, self._held.close)
        self._let_go.atexit = False

    @property
    def sharded(self) -> bool:
        return self.segments[0].buffer_id != self._plan.buffer_id(0)

    def serves(self, plan: Plan) -> bool:
        """False once the job has moved to other buffers, or the driver has restarted."""
        is_same = (plan.buffer_id(0), plan.place) == (self._plan.buffer_id(0), self._plan.place)
        return is_same and not any(notices.hung_up for notices in self.notices)

    def during(self, plan: Plan) -> Lease:
        self._plan = plan
        return self

    async def stage(self) -> None:
        if self._claims is None:
            await asyncio.to_thread(self._stage)

    async def map(self) -> None:
        await self.stage()
        if not self.segments:
            await asyncio.to_thread(self._map)
        self._note_transfers(bool(self._plan.targets))

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        if failure is not None:
            self.segments = []
            self.driver.start_nothing_new()
            threading.Thread(target=self._end_after_transfers, name="wpi-release", daemon=True).start()
            return
        self._note_transfers(False)
        # A time-sliced trainer yields between syncs, and a GPU snapshot cannot hold imported memory.
        if self._plan.rank == SENDER and (self.segments[0].bytes.is_cuda or is_time_sliced()):
            self.segments = []

    def _end_after_transfers(self) -> None:
        with self._staging:
            self.driver.wait_for_transfer()
            if self._plan.rank != SENDER and self._plan.targets:
                for notices in self.notices:
                    notices.wait_for_transfer()
            self._let_go()

    def _note_transfers(self, possible: bool) -> None:
        assert self._claims is not None
        self._claims.in_transfer = possible

    def _stage(self) -> None:
        plan, token = self._plan, secrets.token_hex(4)
        # A driver counts a repeated claim twice and releases it once, so each worker has its own.
        ours = [f"{plan.invitation.claim_id}-{token}-{index}" for index in range(SEGMENTS)]
        with self._staging:
            self.driver.greet()
            self._reclaim()
            with suppress(OSError):
                self._write_down(ours, self._settings.folder)
            try:
                for index, claim in enumerate(ours):
                    self.driver.stage(claim, plan.buffer_id(index), plan.segment_bytes, plan.place.gpu)
            finally:
                if self._claims is None:
                    self._write_down_late(ours)

    def _reclaim(self) -> None:
        """Frees what was staged by workers that were killed together with their janitors."""
        for left in claims.abandoned(self._settings.folder):
            logger.info("Releasing the claims in %s, whose worker is gone", left.path)
            if left.in_transfer:
                left.close()
                claims.hand_to_janitor(left.path, self._settings, self.driver.endpoint)
            else:
                left.release(self.driver.unstage)

    def _write_down(self, ours: list[str], folder: Path) -> None:
        self._claims = claims.ClaimFile.create(folder, ours)
        self._held.callback(self._claims.close)
        claims.hand_to_janitor(self._claims.path, self._settings, self.driver.endpoint)

    def _write_down_late(self, ours: list[str]) -> None:
        """The real driver opens its folder to other users only at its first staging."""
        try:
            self._write_down(ours, self._settings.folder)
        except OSError as error:
            logger.warning(
                "Cannot write in %s (%s). If this container is killed, its buffers stay until the driver restarts.",
                self._settings.folder,
                error.strerror,
            )
            self._write_down(ours, Path(tempfile.gettempdir()))

    def _map(self) -> None:
        segments = []
        for index in range(SEGMENTS):
            buffer_id, descriptor = self.driver.open_buffer(self._plan.buffer_id(index), self._plan.place.gpu)
            try:
                segments.append(map_segment(buffer_id, descriptor, self._plan.segment_bytes, self._cuda_device))
            finally:
                os.close(descriptor)
            # Every worker listens, since the end of that connection shows that the driver has restarted.
            if len(self.notices) == index:
                self.notices.append(self.driver.listen(buffer_id))
        self.segments = segments
