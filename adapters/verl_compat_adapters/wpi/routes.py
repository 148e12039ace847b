"""Groups a sync's targets into Propagate calls that this node's driver can serve."""

from __future__ import annotations

import logging
from collections import Counter

from verl_compat.errors import WeightSyncError

from .client import DriverClient
from .plan import Place, Plan, rounds
from .schema import Capability
from .settings import Settings

logger = logging.getLogger(__name__)


class Router:
    def __init__(self, settings: Settings, driver: DriverClient) -> None:
        self._settings, self._driver = settings, driver
        self._has_rank_per_gpu: bool | None = None

    def rounds(self, plan: Plan, buffer_id: str) -> list[list[Place]]:
        """Each call costs the driver a communicator. May block, to ask the driver."""
        targets, wanted = plan.targets, self._settings.gpus_per_propagate
        at_home = [target for target in targets if target.node == plan.place.node]
        if at_home and not self._settings.same_node_transfers and not self._serves_any_targets(plan, buffer_id):
            raise WeightSyncError(
                f"A rollout worker has GPU {at_home[0].gpu} of the sender's node {plan.place.node}, and the WPI driver "
                "there is of a revision that may deadlock when it sends to itself. Put the rollout on other nodes, "
                "or set engine_kwargs.wpi.same_node_transfers=true if you know that this driver can."
            )
        most = max(Counter(target.node for target in targets).values(), default=1)
        per_node = min(wanted or most, most)
        if per_node > 1 and not self._serves_any_targets(plan, buffer_id):
            per_node = 1
        return rounds(targets, per_node)

    def _serves_any_targets(self, plan: Plan, buffer_id: str) -> bool:
        capabilities = self._driver.capabilities
        if Capability.ANY_TARGETS in capabilities:
            return True
        if self._has_rank_per_gpu is None:
            # Every upstream revision gives this one answer, so only their behaviour tells them apart.
            # A driver with another answer is none that we know, and is asked for the least.
            is_upstream = capabilities == {Capability.ON_THE_FLY_RESHAPING}
            node = max((target.node for target in plan.targets), key=lambda node: node != plan.place.node)
            self._has_rank_per_gpu = is_upstream and self._driver.calls_each_assignment(buffer_id, node)
            if not self._has_rank_per_gpu and self._settings.gpus_per_propagate > 1:
                logger.warning(
                    "engine_kwargs.wpi.gpus_per_propagate=%d is lowered to 1: the WPI driver at %s does not show "
                    "that one call can fill several GPUs of a node.",
                    self._settings.gpus_per_propagate,
                    self._driver.endpoint,
                )
        return self._has_rank_per_gpu
