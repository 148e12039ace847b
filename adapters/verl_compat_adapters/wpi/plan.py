"""Who takes part in one sync, and what its buffers are called."""

from __future__ import annotations

import mmap
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from verl_compat.errors import WeightSyncError

# The buffer is two segments, each a WPI buffer of its own: one is packed while the other is read. Drivers
# disagree on where a transfer from a non-zero offset lands, so two halves of one WPI buffer would not do.
SEGMENTS = 2
SENDER = 0

# Host mappings by segment and file. Touching a new mapping's pages costs more than a sync's copies, so they
# are kept for as long as the driver hands out the same file. GPU memory is given back after every sync.
HostMappings = dict[int, tuple[tuple[int, int], mmap.mmap]]


class Place(NamedTuple):
    """Peers in one place share their segments. The driver copies them to the other places."""

    node: str
    gpu: int


@dataclass
class Holdings:
    """What a worker keeps from one sync to the next."""

    mappings: HostMappings = field(default_factory=dict)
    # Claims never expire, and a killed peer leaves its own behind. The next sync gives these back.
    stale_claims: set[str] = field(default_factory=set)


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
    stale_claims: frozenset[str]
    invitation: Invitation | None


@dataclass(frozen=True)
class Plan:
    """A peer's rank is its index in ``peers``: the sender, then the readers."""

    invitation: Invitation
    peers: tuple[Peer, ...]
    stale_claims: frozenset[str]
    relay: Any = None

    @property
    def segment_bytes(self) -> int:
        return self.peers[SENDER].segment_bytes

    @property
    def readers(self) -> range:
        return range(SENDER + 1, len(self.peers))

    @property
    def targets(self) -> list[Place]:
        return sorted({peer.place for peer in self.peers} - {self.peers[SENDER].place})

    def stages(self, rank: int) -> bool:
        """One peer stages for each place: a driver that is asked by several at once may allocate twice."""
        return [peer.place for peer in self.peers].index(self.peers[rank].place) == rank

    def buffer_id(self, segment: int) -> str:
        return f"{self.invitation.buffer_id}-{segment}"

    def claims(self, gpu: int) -> list[str]:
        """One for each segment. A driver counts a repeated claim twice and releases it once."""
        return [f"{self.invitation.claim_id}-{self.invitation.number}-{gpu}-{n}" for n in range(SEGMENTS)]

    def name(self, rank: int) -> str:
        node, gpu = self.peers[rank].place
        who = "the sender" if rank == SENDER else f"rollout worker {rank - 1}"
        return f"{who} (node {node}, GPU {gpu})"


def make_plan(trainers: Sequence[Peer], readers: Sequence[Peer]) -> tuple[Plan, int]:
    """The plan, and the index of the trainer that sends."""
    offers = [(index, peer.invitation) for index, peer in enumerate(trainers) if peer.invitation]
    if len(offers) != 1:
        raise WeightSyncError(f"One trainer rank must be built with is_master=True, and {len(offers)} were.")
    index, invitation = offers[0]
    sender = trainers[index]
    stale_claims = frozenset().union(*(peer.stale_claims for peer in (sender, *readers)))
    plan = Plan(invitation, (sender, *readers), stale_claims)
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
    return plan, index


def rounds(targets: Sequence[Place], gpus_per_node: int) -> list[list[Place]]:
    """Groups the targets into Propagate calls, each with at most ``gpus_per_node`` on any one node."""
    calls: dict[int, list[Place]] = {}
    seen: dict[str, int] = {}
    for target in targets:
        seen[target.node] = seen.get(target.node, -1) + 1
        calls.setdefault(seen[target.node] // gpus_per_node, []).append(target)
    return list(calls.values())
