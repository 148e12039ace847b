"""What a Megatron critic needs before it loads its weights. This runs in the worker."""

from __future__ import annotations

import inspect
from typing import Any

_HEAD, _EMBEDDING = "lm_head.weight", "model.embed_tokens.weight"


def install(*, mbridge: bool) -> None:
    if mbridge:
        _load_tied_models()
        _keep_value_head_apart()
    _accept_enable_mtp()


def _load_tied_models() -> None:
    """mbridge reads the policy's head only to skip it, and fails if that head is the embedding."""
    from mbridge.core.safetensor_io import SafeTensorIO

    load = SafeTensorIO.load_some_hf_weight

    def load_some_hf_weight(files: Any, names: list[str]) -> dict[str, Any]:
        tied = _HEAD in names and _HEAD not in files.load_hf_weight_names()
        stored = {name: _EMBEDDING if tied and name == _HEAD else name for name in names}
        weights = load(files, list(dict.fromkeys(stored.values())))
        return {name: weights[source] for name, source in stored.items()}

    SafeTensorIO.load_some_hf_weight = load_some_hf_weight


def _keep_value_head_apart() -> None:
    """For a tied model mbridge would save the value head under the embedding's name, and so lose the embedding."""
    from mbridge.core.bridge import Bridge
    from verl.utils.megatron_utils import unwrap_model

    load = Bridge.load_weights

    def load_weights(bridge: Any, models: list[Any], *args: Any, **options: Any) -> None:
        if any(getattr(getattr(part, "output_layer", None), "out_features", 0) == 1 for part in unwrap_model(models)):
            # A copy, since the actor's bridge has the same dictionary.
            bridge._DIRECT_MAPPING = {**bridge._DIRECT_MAPPING, "output_layer.weight": _HEAD}
        load(bridge, models, *args, **options)

    Bridge.load_weights = load_weights


def _accept_enable_mtp() -> None:
    """0.7.1's value engine passes this argument under a name that the function no longer has."""
    from verl.models.mcore import registry

    forward = getattr(registry, "gptmodel_forward_no_padding", None)
    if forward and "mtp_enable_train" in inspect.signature(forward).parameters:

        def renamed(*args: Any, enable_mtp: bool = False, **options: Any) -> Any:
            return forward(*args, **{"mtp_enable_train": enable_mtp, **options})

        registry.gptmodel_forward_no_padding = renamed
