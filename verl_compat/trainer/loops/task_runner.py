"""verl's runner for RayPPOTrainer, as a class that can be subclassed."""

from __future__ import annotations

from verl_compat.installed.lookup import first_present, load

_native = load(first_present(["verl.trainer.main_ppo_v0:TaskRunner"]) or "verl.trainer.main_ppo:TaskRunner")

if hasattr(_native, "__ray_actor_class__"):
    # 0.6.0 and 0.9 wrap it with ray.remote. The class inside cannot be pickled by name; this one can.
    class TaskRunner(_native.__ray_actor_class__):  # type: ignore[name-defined]
        """Wires the roles and runs RayPPOTrainer. Start a subclass with ``ray.remote``."""

        def __init__(self) -> None:
            # Ray would pickle verl's own method whole, and its super() would then name a copy of the class.
            super().__init__()

else:
    TaskRunner = _native  # type: ignore[misc]
