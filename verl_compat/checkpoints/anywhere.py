"""Finds a job's files on whichever disk has them: that of this process, or that of a node of the cluster.

A path names one folder, whose files may be spread over the disks. Of several copies of a file, the newest counts.
"""

from __future__ import annotations

import glob
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from verl_compat.cluster import pools
from verl_compat.errors import VerlCompatError

if TYPE_CHECKING:
    from omegaconf import DictConfig

Result = TypeVar("Result")
#: A node's id, or `HERE`.
Disk = str
HERE = ""


@contextmanager
def joined(config: DictConfig) -> Iterator[None]:
    """Reach the nodes of the running cluster that the job is going to join, if there is one.

    The connection ends with the block, since verl's launcher sets up the workers' environment only if it makes its own.
    """
    from omegaconf import OmegaConf

    options = OmegaConf.select(config, "ray_kwargs.ray_init")
    if options is None or is_connected() or not _has_cluster(options.get("address")):
        yield
        return
    pools.connect(config)
    try:
        yield
    finally:
        sys.modules["ray"].shutdown()


def is_connected() -> bool:
    return "ray" in sys.modules and sys.modules["ray"].is_initialized()


def disks() -> list[Disk]:
    if not is_connected():
        return [HERE]
    import ray

    # A driver may run in another container than its node.
    is_worker = ray._private.worker.global_worker.mode == ray.WORKER_MODE
    own = ray.get_runtime_context().get_node_id() if is_worker else None
    return [HERE, *(node["NodeID"] for node in ray.nodes() if node["Alive"] and node["NodeID"] != own)]


def gpus() -> dict[Disk, float]:
    """Of each node that has any."""
    nodes = sys.modules["ray"].nodes() if is_connected() else []
    counts = {node["NodeID"]: sum(node["Resources"].get(name, 0) for name in ("GPU", "NPU")) for node in nodes}
    return {node["NodeID"]: count for node in nodes if node["Alive"] and (count := counts[node["NodeID"]])}


def each(step: Callable[..., Result], *given: object) -> list[Result]:
    """On all disks at once."""
    return on(disks(), step, *given)


def in_turn(step: Callable[..., Result], *given: object) -> list[Result]:
    """For a step that changes files, since the disks may all be the same one."""
    return [on([disk], step, *given)[0] for disk in disks()]


def on(where: Sequence[Disk], step: Callable[..., Result], *given: object) -> list[Result]:
    if not set(where) - {HERE}:
        return [step(*given) for _ in where]
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    task: Any = ray.remote(num_cpus=0)(lambda step, given: step(*given))
    calls = {
        disk: task.options(scheduling_strategy=NodeAffinitySchedulingStrategy(disk, soft=False)).remote(step, given)
        for disk in where
        if disk != HERE
    }
    try:
        return [step(*given) if disk == HERE else ray.get(calls[disk]) for disk in where]
    except ray.exceptions.RayTaskError as error:
        raise (error.cause if isinstance(error.cause, VerlCompatError) else error) from None


def find(folder: Path, pattern: str) -> dict[Path, Disk]:
    """`folder.glob(pattern)`, with the disk that has the newest copy of each."""
    newest: dict[str, tuple[int, Disk]] = {}
    for disk, times in zip(where := disks(), on(where, _times, folder, pattern), strict=True):
        newest |= {name: (time, disk) for name, time in times.items() if name not in newest or time > newest[name][0]}
    return {folder / name: disk for name, (_, disk) in newest.items()}


def disk_of(path: Path) -> Disk | None:
    return find(path.parent, glob.escape(path.name)).get(path)


def exists(path: Path) -> bool:
    return os.path.exists(path) or disk_of(path) is not None


def read(path: Path, how: Callable[[Path], Any] = Path.read_bytes) -> Any:
    """None if no disk has the file."""
    return None if (disk := disk_of(path)) is None else on([disk], how, path)[0]


def read_all(files: Mapping[Path, Disk], how: Callable[[Path], object]) -> None:
    """With one call to each disk."""
    for disk in set(files.values()):
        on([disk], lambda paths: [how(path) is None for path in paths], [path for path in files if files[path] == disk])


def bring_here(path: Path) -> None:
    """For a small file that verl reads only from the disk of its own process."""
    if not (disk := disk_of(path)):
        return
    ((content, time),) = on([disk], lambda file: (file.read_bytes(), file.stat().st_mtime_ns), path)
    if not (path.is_file() and path.read_bytes() == content):
        path.parent.mkdir(parents=True, exist_ok=True)
        (draft := path.with_name(f".{path.name}.{os.getpid()}")).write_bytes(content)
        os.utime(draft, ns=(time, time))
        draft.replace(path)


def _has_cluster(address: str | None) -> bool:
    """As `ray.init` decides it."""
    from ray._private.utils import read_ray_address

    return (address or os.environ.get("RAY_ADDRESS") or read_ray_address() or "local") != "local"


def _times(folder: Path, pattern: str) -> dict[str, int]:
    times = {}
    # The job's user may have no right to this path on a node that the job does not use.
    with suppress(PermissionError):
        for path in folder.glob(pattern):
            with suppress(FileNotFoundError):
                times[str(path.relative_to(folder))] = path.stat().st_mtime_ns
    return times
