"""Sends code to Ray's workers: to run in an actor, as bytes in Ray's store, or as files on every node."""

from __future__ import annotations

import sys
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from verl_compat.errors import ConfigError

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle

    from verl_compat.installed.protocols import WorkerGroup

_NAMESPACE = "verl_compat"


def pickled(value: object, *held: object, whole: Collection[str] = ()) -> bytes:
    """A class, instance or function: by name if workers can import its module, and otherwise whole.

    The same goes for the objects in `held`, which `value` contains. What it uses of the modules `whole` goes whole.
    """
    from ray import cloudpickle

    parts = [part for each in (value, *held) for part in (each, getattr(each, "func", None), *_classes(each))]
    names = {getattr(part, "__module__", "builtins") for part in parts}
    names = {name for name in names & sys.modules.keys() if not _importable(name)}.union(whole)
    modules = [sys.modules[name] for name in names - cloudpickle.cloudpickle.list_registry_pickle_by_value()]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(value)
    except Exception as error:
        raise ConfigError(
            f"{getattr(value, '__name__', value)!s:.200} cannot be sent to Ray's workers: {error}. "
            "Create that object where it is used, or move the code into a module that the workers can import."
        ) from error
    finally:
        for module in modules:
            cloudpickle.unregister_pickle_by_value(module)


def modules_only_here() -> list[str]:
    """The program's own loaded modules that some node cannot import."""
    import ray

    own = [name for name, module in sys.modules.copy().items() if _is_own(name, module)]
    packages = {name.partition(".")[0] for name in own}

    def missing() -> set[str]:
        return {name for name in packages if name not in sys.modules and find_spec(name) is None}

    lacking = set().union(*ray.get(start_on_every_node(missing)))
    return [name for name in own if name.partition(".")[0] in lacking]


def _is_own(name: str, module: object) -> bool:
    """Whether the module is a Python file that no wheel has installed."""
    names = getattr(module, "__dict__", {})
    path = Path(names.get("__file__") or "")
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(path.parts)
    return path.suffix == ".py" and names.get("__name__") == name and not is_installed


def _classes(value: object) -> tuple[type, ...]:
    return (value if isinstance(value, type) else type(value)).__mro__


def _importable(name: str) -> bool:
    """False for a script, and for a module that was loaded from a path, as pytest loads tests."""
    if name == "__main__":
        return False
    if (file := getattr(sys.modules[name], "__file__", None)) is None:
        return True
    found = (finder.find_spec(name.partition(".")[0], None) for finder in sys.meta_path)
    if (spec := next(filter(None, found), None)) is None:
        return False
    roots = spec.submodule_search_locations or [spec.origin or ""]
    return spec.origin == "frozen" or any(Path(file).is_relative_to(root) for root in roots)


@contextmanager
def slot() -> Iterator[str]:
    """A fresh key in Ray's cluster-wide store, emptied on exit."""
    import ray
    from ray.experimental import internal_kv

    key = uuid.uuid4().hex
    try:
        yield key
    finally:
        if ray.is_initialized():
            internal_kv._internal_kv_del(key, namespace=_NAMESPACE)


def write(key: str, data: bytes) -> None:
    from ray.experimental import internal_kv

    internal_kv._internal_kv_put(key, data, namespace=_NAMESPACE)


def read(key: str) -> bytes | None:
    from ray.experimental import internal_kv

    return internal_kv._internal_kv_get(key, namespace=_NAMESPACE)


def new_folder() -> str:
    """A path inside Ray's session folder, which is the same on each node and goes when the cluster does."""
    import ray

    def session_folder() -> str:
        return ray._private.worker._global_node.get_session_dir_path()

    return f"{ray.get(ray.remote(num_cpus=0)(session_folder).remote())}/verl_compat_{uuid.uuid4().hex}"


def write_on_every_node(folder: str, files: Mapping[str, bytes]) -> None:
    import ray

    def write() -> None:
        # Ray opens its session folder to every user.
        Path(folder).mkdir(0o700, parents=True, exist_ok=True)
        for name, content in files.items():
            Path(folder, name).write_bytes(content)

    ray.get(start_on_every_node(write))


def start_on_every_node(code: Callable[[], object]) -> list[Any]:
    """A function runs as a task, and a class as an actor."""
    import ray
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

    remote = ray.remote(num_cpus=0)(code)
    nodes = [NodeAffinitySchedulingStrategy(node["NodeID"], soft=False) for node in ray.nodes() if node["Alive"]]
    return [remote.options(scheduling_strategy=node).remote() for node in nodes]


def run_in(
    actors: WorkerGroup | Iterable[ActorHandle],
    function: Callable[..., object] | str,
    /,
    *args: object,
    role: str | None = None,
    **options: object,
) -> list[Any]:
    """Calls `function(actor, *args, **options)` in each actor's process, and returns the results in order.

    Give `function` as "module:function" if only the actor can import the module. Several roles share each process of
    a worker group: with `role`, which is `actor` or `critic`, the function gets that role's worker.
    """
    import ray

    return ray.get(start_in(actors, function, *args, role=role, **options))


def start_in(
    actors: WorkerGroup | Iterable[ActorHandle],
    function: Callable[..., object] | str,
    /,
    *args: object,
    role: str | None = None,
    **options: object,
) -> list[ObjectRef]:
    """`run_in`, without waiting for the results."""
    call = partial(_call, function, args, options, role)
    return [actor.__ray_call__.remote(call) for actor in (actors if isinstance(actors, Iterable) else actors.workers)]


def _call(
    function: Callable[..., object] | str,
    args: tuple[object, ...],
    options: dict[str, object],
    role: str | None,
    process: object,
) -> object:
    worker = _worker_for(role, process) if role else process
    if worker is None:
        return None
    return (resolve_name(function) if isinstance(function, str) else function)(worker, *args, **options)


def _worker_for(role: str, process: object) -> object:
    workers = getattr(process, "worker_dict", None) or getattr(process, "fused_worker_dict", None) or {"": process}
    if role == "critic":
        # On 0.6.0, `str(Role.Critic)` is "Role.Critic".
        return workers.get("critic") or workers.get("Role.Critic") or next(iter(workers.values()))
    return next((worker for worker in workers.values() if getattr(worker, "_is_actor", False)), None)
