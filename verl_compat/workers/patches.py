"""What verl's training workers need changed. All of this runs in the worker."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from verl_compat.installed import traits
from verl_compat.installed.patching import patch

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module
    from verl.experimental.separation.engine_workers import DetachActorWorker
    from verl.workers.engine_workers import ActorRolloutRefWorker

    from verl_compat.installed.protocols import Original

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def prepare_megatron(_process: object, *, mbridge: bool) -> None:
    """Before the worker builds its models."""
    from verl.models.mcore import registry

    if mbridge:
        from mbridge.core.bridge import Bridge

        _keep_value_head_apart.apply()
        _accept_untying.apply()
        if "distributed_filesystem" not in inspect.signature(Bridge.save_weights).parameters:
            _accept_distributed_filesystem.apply()
    forward = getattr(registry, "gptmodel_forward_no_padding", None)
    if forward and "mtp_enable_train" in inspect.signature(forward).parameters:
        _accept_enable_mtp.apply()


@patch("mbridge.core.bridge:Bridge.load_weights")
def _keep_value_head_apart(load: Any, models: list[Module], *args: object, **options: object) -> object:
    """With tied embeddings mbridge cannot load a critic, and would save its head under the embedding's name."""
    import torch.distributed
    from verl.utils.megatron_utils import unwrap_model

    bridge, parts = load.__self__, unwrap_model(models)
    has_head = any(getattr(getattr(part, "output_layer", None), "out_features", 0) == 1 for part in parts)
    # Only the last stage has the head, and the first writes the file.
    stages = [False] * bridge.mpu.pp_size
    torch.distributed.all_gather_object(stages, has_head, group=bridge.mpu.pp_group)
    if not any(stages):
        return load(models, *args, **options)
    for part in parts if len(stages) > 1 else ():
        # Or Megatron would add up the gradients of the embedding and the head.
        part.share_embeddings_and_output_weights = False
    # A copy, since the actor's bridge has the same dictionary.
    bridge._DIRECT_MAPPING = {**bridge._DIRECT_MAPPING, "output_layer.weight": _HEAD}
    with _read_tied_head.apply():
        return load(models, *args, **options)


@patch("mbridge.core.safetensor_io:SafeTensorIO.load_some_hf_weight")
def _read_tied_head(read: Any, names: list[str]) -> dict[str, Tensor]:
    """For a critic, mbridge reads the policy's head only to skip it. A model with tied embeddings stores none."""
    tied = _HEAD in names and _HEAD not in read.__self__.load_hf_weight_names()
    stored = {name: _EMBEDDING if tied and name == _HEAD else name for name in names}
    weights = read(list(dict.fromkeys(stored.values())))
    return {name: weights[source] for name, source in stored.items()}


@patch("mbridge.core.bridge:Bridge.save_weights")
def _accept_distributed_filesystem(
    save: Any, *args: object, distributed_filesystem: bool = False, **options: object
) -> object:
    """verl 0.7.0 always passes this argument, which only speeds a save up, and which the released mbridge lacks."""
    bridge = save.__self__
    # Saving file by file follows the loaded model's index, which a small model or a value head is not in.
    if distributed_filesystem and bridge._DIRECT_MAPPING.get("output_layer.weight") not in bridge.safetensor_io.index:
        options["memory_efficient"] = False
    return save(*args, **options)


@patch("mbridge.core.bridge:Bridge.set_extra_args")
def _accept_untying(set_extra_args: Any, /, **settings: object) -> None:
    """verl 0.9.0 passes a setting for the critic that Megatron does not have. The model's own config says the same."""
    if not hasattr(set_extra_args.__self__.config, "share_embeddings_and_output_weights"):
        settings.pop("share_embeddings_and_output_weights", None)
    set_extra_args(**settings)


@patch("verl.models.mcore.registry:gptmodel_forward_no_padding")
def _accept_enable_mtp(forward: Original, *args: object, enable_mtp: bool = False, **options: object) -> object:
    """The value engine of verl 0.7.1 passes this argument under a name that the function no longer has."""
    return forward(*args, **{"mtp_enable_train": enable_mtp, **options})


@patch("verl.workers.engine.fsdp.transformer_impl:FSDPEngine._gradient_sync_context", when=traits.DEFERS_GRADIENT_SYNC)
def sync_each_micro_batch(context: Any, *, is_last_micro_batch: bool) -> object:
    """0.9.0 always defers the sync. With `use_orig_params`, FSDP1 then fails on tied weights that are not sharded."""
    settings = context.__self__.engine_config
    must_sync = settings.strategy == "fsdp" and settings.use_orig_params
    return context(is_last_micro_batch=is_last_micro_batch or must_sync)


def copy_snapshots(worker: DetachActorWorker) -> None:
    """For the FSDP actor of the fully async trainer."""
    # verl's `clear_cpu_model` deletes from here.
    worker.cpu_saved_models = {}
    _save_copy.on(worker, worker)
    _restore_copy.on(worker, worker)


@patch("verl.experimental.separation.engine_workers:DetachActorWorker.save_model_to_cpu")
def _save_copy(worker: DetachActorWorker, _save: Original, key: int) -> None:
    """verl's snapshot shares its memory with weights that are offloaded, so restoring one rolls the actor back."""
    worker.cpu_saved_models[key] = [shard.to("cpu", copy=True) for shard in _shards(worker.actor.engine.module)]


@patch("verl.experimental.separation.engine_workers:DetachActorWorker.restore_model_from_cpu")
def _restore_copy(worker: DetachActorWorker, _restore: Original, key: int) -> None:
    """Our snapshots have another form than verl's."""
    if key in worker.cpu_saved_models:
        for shard, copy in zip(_shards(worker.actor.engine.module), worker.cpu_saved_models[key], strict=True):
            shard.copy_(copy)


def _shards(model: Module) -> Iterator[Tensor]:
    from torch.distributed.fsdp import FSDPModule
    from torch.distributed.tensor import DTensor
    from verl.utils.device import get_torch_device

    for module in model.modules():
        if isinstance(module, FSDPModule):
            # A forward pass can leave the gathered copy in the shard's place.
            module.reshard()
    # verl offloads without blocking, so a shard on the host may not have arrived yet.
    get_torch_device().synchronize()
    for parameter in model.parameters():
        data = parameter.detach()
        yield data.to_local() if isinstance(data, DTensor) else data


def forget_server(worker: ActorRolloutRefWorker) -> None:
    """A worker keeps its first server's address, and believes that the server has the base model of its LoRA."""
    adapter = vars(worker.rollout)
    # vLLM's adapter has the first, and SGLang's the second.
    adapter.update({name: None for name in ("server_handle", "_engine") if name in adapter})
    if hasattr(worker, "base_sync_done") and not getattr(worker, "sends_merged_lora", False):
        worker.base_sync_done = "dummy" not in worker.config.rollout.load_format
