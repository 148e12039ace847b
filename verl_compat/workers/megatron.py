"""What a Megatron worker needs before it builds its models. This runs in the worker."""

from __future__ import annotations

import inspect
from functools import wraps
from typing import Any
from unittest import mock

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def install(*, mbridge: bool) -> None:
    if mbridge:
        _keep_value_head_apart()
        _accept_distributed_filesystem()
        _accept_untying()
    _accept_enable_mtp()


def _keep_value_head_apart() -> None:
    """With tied embeddings mbridge cannot load a critic, and would save its head under the embedding's name."""
    from mbridge.core.bridge import Bridge
    from mbridge.core.safetensor_io import SafeTensorIO
    from verl.utils.megatron_utils import unwrap_model

    load, read = Bridge.load_weights, SafeTensorIO.load_some_hf_weight

    def read_tied(files: Any, names: list[str]) -> dict[str, Any]:
        # mbridge reads the policy's head only to skip it.
        tied = _HEAD in names and _HEAD not in files.load_hf_weight_names()
        stored = {name: _EMBEDDING if tied and name == _HEAD else name for name in names}
        weights = read(files, list(dict.fromkeys(stored.values())))
        return {name: weights[source] for name, source in stored.items()}

    def load_weights(bridge: Any, models: list[Any], *args: Any, **options: Any) -> None:
        heads = (getattr(part, "output_layer", None) for part in unwrap_model(models))
        if not any(getattr(head, "out_features", 0) == 1 for head in heads):
            return load(bridge, models, *args, **options)
        # A copy, since the actor's bridge has the same dictionary.
        bridge._DIRECT_MAPPING = {**bridge._DIRECT_MAPPING, "output_layer.weight": _HEAD}
        with mock.patch.object(SafeTensorIO, "load_some_hf_weight", read_tied):
            return load(bridge, models, *args, **options)

    Bridge.load_weights = load_weights


def _accept_distributed_filesystem() -> None:
    """0.7.0 always passes this argument, which only speeds a save up, and which the released mbridge lacks."""
    from mbridge.core.bridge import Bridge

    save = Bridge.save_weights
    if "distributed_filesystem" not in inspect.signature(save).parameters:

        @wraps(save)
        def save_weights(bridge: Any, *args: Any, distributed_filesystem: bool = False, **options: Any) -> Any:
            # Saving file by file follows the loaded model's index, which a small model or a value head is not in.
            head = bridge._DIRECT_MAPPING.get("output_layer.weight")
            if distributed_filesystem and head not in bridge.safetensor_io.index:
                options["memory_efficient"] = False
            return save(bridge, *args, **options)

        Bridge.save_weights = save_weights


def _accept_untying() -> None:
    """0.9.0 passes this for a critic, and Megatron has no such setting. The model's own config says the same."""
    from mbridge.core.bridge import Bridge

    set_extra_args = Bridge.set_extra_args

    def without_it(bridge: Any, **settings: Any) -> None:
        if not hasattr(bridge.config, "share_embeddings_and_output_weights"):
            settings.pop("share_embeddings_and_output_weights", None)
        set_extra_args(bridge, **settings)

    Bridge.set_extra_args = without_it


def _accept_enable_mtp() -> None:
    """0.7.1's value engine passes this argument under a name that the function no longer has."""
    from verl.models.mcore import registry

    forward = getattr(registry, "gptmodel_forward_no_padding", None)
    if forward and "mtp_enable_train" in inspect.signature(forward).parameters:

        def renamed(*args: Any, enable_mtp: bool = False, **options: Any) -> Any:
            return forward(*args, **{"mtp_enable_train": enable_mtp, **options})

        registry.gptmodel_forward_no_padding = renamed
