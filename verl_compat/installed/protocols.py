"""The parts of verl's and Ray's objects that we touch. They are the same on every release that has them."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from enum import Enum
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

if TYPE_CHECKING:
    from omegaconf import DictConfig
    from ray.actor import ActorHandle

#: verl's own function, as a patch gets it.
Original: TypeAlias = Callable[..., Any]


class Batch(Protocol):
    """verl's `DataProto`."""

    #: A TensorDict, with one row for each response.
    batch: Any
    non_tensor_batch: dict[str, Any]
    meta_info: dict[str, Any]

    def __len__(self) -> int: ...
    def __getitem__(self, rows: slice) -> Batch: ...
    def select_idxs(self, rows: Iterable[int]) -> Batch: ...
    def union(self, other: Batch) -> Batch: ...
    def reorder(self, rows: object) -> None: ...
    def to_tensordict(self) -> Any: ...


class WorkerGroup(Protocol):
    """verl's `RayWorkerGroup`. It also has each method that its worker class registers."""

    workers: list[ActorHandle]
    world_size: int
    _dispatch_info: dict[str, list[int]]

    def _query_dispatch_info(self, mesh: str) -> list[int]: ...
    def spawn(self, prefix_set: Iterable[str]) -> dict[str, WorkerGroup]: ...
    def init_model(self) -> object: ...
    def save_checkpoint(self, local_path: str, hdfs_path: str | None, global_step: int) -> object: ...
    def load_checkpoint(self, local_path: str, *, del_local_after_load: bool) -> object: ...

    # Legacy workers take and give a `Batch`, and engine workers a TensorDict.
    compute_log_prob: Original
    compute_ref_log_prob: Original
    compute_values: Original
    infer_batch: Original
    update_actor: Original
    update_critic: Original
    train_mini_batch: Original


class Replica(Protocol):
    """verl's `RolloutReplica`: one inference server, on one or more GPUs."""

    servers: list[ActorHandle]
    workers: list[ActorHandle]
    server_address: str
    server_handle: ActorHandle
    replica_rank: int
    rollout_mode: Enum


class VerlTrainer(Protocol):
    """What `RayPPOTrainer`, the v1 trainer and projects' copies of them share."""

    config: DictConfig
    global_steps: int
    total_training_steps: int
    train_dataloader: Any
    actor_rollout_wg: WorkerGroup

    def _save_checkpoint(self) -> object: ...
    def _load_checkpoint(self) -> object: ...
