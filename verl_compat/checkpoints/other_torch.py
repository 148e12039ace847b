"""Reads an FSDP checkpoint whichever version of torch has written it. All of this runs in the worker.

verl pickles DTensors, and with them torch's private classes, whose fields change in most versions. So those objects are
read as plain records, and each DTensor is made anew from its local tensor, on the mesh of the living model.
"""

from __future__ import annotations

import pickle
import socket
from functools import partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from verl_compat.errors import ConfigError
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh
    from torch.nn import Module

    from verl_compat.installed.protocols import Original

_PRIVATE = tuple(
    f"torch.distributed.{name}" for name in ("tensor", "_tensor", "device_mesh", "_mesh_layout", "_pycute")
)


def install(_process: object) -> None:
    _load_any_version.apply()


@patch("verl.utils.checkpoint.fsdp_checkpoint_manager:FSDPCheckpointManager.load_checkpoint")
def _load_any_version(load: Any, *args: object, **options: object) -> object:
    """verl unpickles torch's own objects, which another version of torch cannot use."""
    with _read_shards.apply(load.__self__.model):
        return load(*args, **options)


@patch("torch:load", only_there=True)
def _read_shards(model: Module, read: Original, file: object, *args: object, **options: object) -> object:
    """verl's manager offers no other place between the file and the model."""
    if options.get("weights_only") is False:
        meshes = _meshes(model)

        class Unpickler(pickle.Unpickler):
            def find_class(self, module: str, name: str) -> object:
                if module.startswith(_PRIVATE):
                    return type(name, (Record,), {})
                found = super().find_class(module, name)
                return partial(_rebuild, found, meshes, file) if name == "_rebuild_from_type_v2" else found

        options["pickle_module"] = SimpleNamespace(**{**vars(pickle), "Unpickler": Unpickler})
    try:
        return read(file, *args, **options)
    except FileNotFoundError as error:
        raise ConfigError(
            f"{file} is not on {socket.gethostname()}, where its rank runs now. Resume on the nodes that saved it, or "
            "copy the checkpoint to each node."
        ) from error


class Record:
    """What a pickle holds of one object."""

    arguments: tuple[Any, ...]
    fields: dict[str, Any]

    def __new__(cls, *arguments: object) -> Record:
        record = super().__new__(cls)
        record.arguments, record.fields = arguments, {}
        return record

    def __setstate__(self, fields: dict[str, Any]) -> None:
        self.fields = fields


def _meshes(model: Module | None) -> list[DeviceMesh]:
    """FSDP1 has its mesh on the module, and FSDP2 on each weight."""
    modules = list(model.modules()) if model is not None else []
    found = [vars(module).get("_device_mesh") for module in modules]
    found += [getattr(weight, "device_mesh", None) for module in modules for weight in module.parameters(recurse=False)]
    return list({id(mesh): mesh for mesh in found if mesh is not None}.values())


def _rebuild(
    rebuild: Original, meshes: list[DeviceMesh], file: object, make: object, kind: type, args: object, state: Any
) -> object:
    if not issubclass(kind, Record):
        return rebuild(make, kind, args, state)
    from torch.distributed.tensor import DTensor, placement_types
    from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta

    local, spec = state[1]["_local_tensor"], state[1]["_spec"].fields
    placements = tuple(getattr(placement_types, type(each).__name__)(**each.fields) for each in spec["placements"])
    mesh = _living_mesh({name.lstrip("_"): value for name, value in spec["mesh"].fields.items()}, meshes, file)
    # `from_local` would move a shard that is offloaded.
    return DTensor(
        local, DTensorSpec(mesh, placements, TensorMeta(*spec["tensor_meta"].arguments)), requires_grad=False
    )


def _living_mesh(saved: dict[str, Any], meshes: list[DeviceMesh], file: object) -> DeviceMesh:
    names, place = saved["mesh_dim_names"], list(saved["coordinate_on_dim"])
    for mesh in meshes:
        if mesh.mesh_dim_names == names and list(mesh.get_coordinate() or ()) == place:
            return mesh
    raise ConfigError(
        f"{file} holds the shards of place {place} in a mesh of {names}, and this job shares its model out in another "
        "way. Set fsdp_size as it was."
    )
