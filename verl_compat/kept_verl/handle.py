"""How the installed verl's code reaches its server, which lives inside an actor of the kept verl."""

from __future__ import annotations

from collections.abc import Callable
from types import SimpleNamespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ray import ObjectRef
    from ray.actor import ActorHandle


class Handle:
    """Used as an actor's handle is. The two servers have methods of one name and two meanings, such as `sleep`."""

    def __init__(self, find_actor: Callable[[], ActorHandle]) -> None:
        self._find_actor = find_actor

    def __getattr__(self, method: str) -> SimpleNamespace:
        def remote(*args: object, **options: object) -> ObjectRef:
            # On older Rays a method does not keep its handle alive.
            actor = self._find_actor()
            return actor.call_installed.remote(method, *args, **options)

        return SimpleNamespace(remote=remote)
