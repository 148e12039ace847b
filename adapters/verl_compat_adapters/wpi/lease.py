"""One peer's use of the driver during one sync: its claims, mappings and notices."""

from __future__ import annotations

import asyncio
import logging
import os

from verl_compat.errors import WeightSyncError

from .client import DriverClient, Notices
from .plan import SEGMENTS, Holdings, Plan
from .segment import Segment, map_segment
from .settings import Settings

logger = logging.getLogger(__name__)


class Lease:
    def __init__(self, settings: Settings, plan: Plan, cuda_device: int | None, holdings: Holdings) -> None:
        self.driver = DriverClient(settings)
        self.segments: list[Segment] = []
        self.notices: list[Notices] = []
        self._plan = plan
        self._gpu = plan.place.gpu
        self._cuda_device = cuda_device
        self._holdings = holdings

    @property
    def sharded(self) -> bool:
        return self.segments[0].buffer_id != self._plan.buffer_id(0)

    async def stage(self) -> None:
        if self._plan.stages:
            await asyncio.to_thread(self._stage)

    async def map(self, *, listen: bool = False) -> None:
        await asyncio.to_thread(self._map, listen)

    def __enter__(self) -> Lease:
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: object) -> None:
        failed = failure is not None
        self.segments = []
        stale = self._holdings.stale_claims
        if failed:
            stale.update(claim for gpu in self._plan.gpus for claim in self._plan.claims(gpu))
        else:
            stale -= self._plan.stale_claims
        try:
            # After a failure every peer releases, since the one that staged may be dead.
            if self._plan.stages or failed:
                for claim in self._plan.claims(self._gpu):
                    self.driver.unstage(claim)
        except WeightSyncError as error:
            stale.update(self._plan.claims(self._gpu))
            logger.warning("%s The next sync tries again.", error)
        finally:
            self.driver.close()

    def _stage(self) -> None:
        plan = self._plan
        for index, claim in enumerate(plan.claims(self._gpu)):
            stale = plan.stale_claims if index == 0 else ()
            self.driver.stage(claim, plan.buffer_id(index), plan.segment_bytes, self._gpu, stale)

    def _map(self, listen: bool) -> None:
        size, kept = self._plan.segment_bytes, self._holdings.mappings
        for index in range(SEGMENTS):
            buffer_id, descriptor = self.driver.open_buffer(self._plan.buffer_id(index), self._gpu)
            try:
                self.segments.append(map_segment(buffer_id, descriptor, size, self._cuda_device, index, kept))
            finally:
                os.close(descriptor)
            if listen:
                self.notices.append(self.driver.listen(buffer_id))
