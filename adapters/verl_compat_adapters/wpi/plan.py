"""Who takes part in one sync, and what its buffers are called."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, NamedTuple

from verl_compat import WeightSyncError

if TYPE_CHECKING:
    from ray.actor import ActorHandle


# The buffer is two segments, each a WPI buffer of its own: one is packed while the other is read. Drivers
# disagree on where a transfer from a non-zero offset lands, so two halves of one WPI buffer would not do.
SEGMENTS = 2
SENDER = 0


class Place(NamedTuple):
    """Peers in one place share their segments. The driver copies them to the other places."""

    node: str
    gpu: int


@dataclass(frozen=True)
class Invitation:
    """What the sender offers for one sync."""

    number: int
    buffer_id: str
    claim_id: str
    address: str
    secret: str = field(repr=False)


@dataclass(frozen=True)
class Peer:
    """What ``prepare`` reports about a worker."""

    version: str
    place: Place
    ray_node: str | None
    segment_bytes: int
    zero_copy: bool
    invitation: Invitation | None


@dataclass(frozen=True)
class Plan:
    """What one peer needs to know. The sender has rank 0, and a reader knows of the sender and itself."""

    invitation: Invitation
    rank: int
    peers: Mapping[int, Peer]
    # One peer of each place goes first: a driver that is asked by several at once may allocate twice.
    stages_first: bool
    relay: ActorHandle | None

    @property
    def segment_bytes(self) -> int:
        return self.peers[SENDER].segment_bytes

    @property
    def place(self) -> Place:
        return self.peers[self.rank].place

    @property
    def readers(self) -> range:
        """In the sender's plan only."""
        return range(SENDER + 1, len(self.peers))

    @property
    def targets(self) -> list[Place]:
        """The places that the driver copies to. A reader knows only whether its own is one."""
        return sorted({peer.place for peer in self.peers.values()} - {self.peers[SENDER].place})

    def buffer_id(self, segment: int) -> str:
        return f"{self.invitation.buffer_id}-{segment}"

    def name(self, rank: int) -> str:
        node, gpu = self.peers[rank].place
        who = "the sender" if rank == SENDER else f"rollout worker {rank - 1}"
        return f"{who} (node {node}, GPU {gpu})"


def make_plans(sender: Peer, readers: Sequence[Peer], relay: ActorHandle | None) -> list[Plan]:
    """The plan of each rank."""
    assert sender.invitation is not None
    peers = dict(enumerate([sender, *readers]))
    plan = Plan(sender.invitation, SENDER, peers, True, relay)
    plans, staged = [plan], {sender.place}
    for rank, reader in zip(plan.readers, readers, strict=True):
        if reader.version != sender.version:
            raise WeightSyncError(
                f"The sender has verl_compat {sender.version} and {plan.name(rank)} has {reader.version}. "
                "Install the same version on every node."
            )
        if reader.segment_bytes != sender.segment_bytes:
            ours, theirs = (peer.segment_bytes * SEGMENTS >> 20 for peer in (sender, reader))
            raise WeightSyncError(
                f"The sender's buffer is {ours} MiB and that of {plan.name(rank)} is {theirs} MiB. "
                "Give both the same update_weights_bucket_megabytes."
            )
        is_first = reader.place not in staged
        plans.append(replace(plan, rank=rank, peers={SENDER: sender, rank: reader}, stages_first=is_first))
        staged.add(reader.place)
    return plans
